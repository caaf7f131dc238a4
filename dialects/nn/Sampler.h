// Builds nn ops from their operands and attributes, and supplies the random
// choices with which `TensorOp::sample` generates valid ops for the fuzzer.

#ifndef MESHWRIGHT_DIALECTS_NN_SAMPLER_H
#define MESHWRIGHT_DIALECTS_NN_SAMPLER_H

#include "dialects/dist/Mesh.h"

#include "mlir/IR/Builders.h"

#include <functional>

namespace meshwright::nn {

/// The description of an op whose result types are still to be inferred.
struct OpSpec {
  SmallVector<mlir::Value> operands;
  SmallVector<mlir::NamedAttribute> attributes;
  /// The results' element type. Null means that of the last operand.
  mlir::Type elementType;
  /// The result shape, if the operands and attributes do not determine it.
  Shape shape;
  /// Fills the only block of the op's region, if it has one.
  std::function<void(mlir::ImplicitLocOpBuilder &)> buildRegion;
};

/// Creates the op `name`, and infers its result shapes from its sharding rule.
mlir::Operation *createOp(mlir::OpBuilder &builder, mlir::Location location,
                          llvm::StringRef name, const OpSpec &spec);

/// Creates an `Op` from `spec`, and returns its first result.
template <typename Op>
mlir::Value createValue(mlir::ImplicitLocOpBuilder &builder,
                        const OpSpec &spec) {
  return createOp(builder, builder.getLoc(), Op::getOperationName(), spec)
      ->getResult(0);
}

/// A source of random operands and attributes.
class Sampler : public mlir::Builder {
public:
  using Builder::Builder;
  virtual ~Sampler() = default;

  /// Returns an integer from `min` to `max`, inclusive.
  virtual int64_t sampleInteger(int64_t min, int64_t max) = 0;
  /// Returns an f32 tensor of rank `minRank` or more, usually an existing
  /// value.
  virtual mlir::Value sampleTensor(int64_t minRank = 0) = 0;
  virtual mlir::Value sampleFloats(ArrayRef<int64_t> shape) = 0;
  virtual mlir::Value sampleIndices(ArrayRef<int64_t> shape, int64_t limit) = 0;
  /// Returns indices below `limit`, even if their users allow more.
  virtual mlir::Value sampleBoundedIndices(const Shape &shape,
                                           int64_t limit) = 0;
  virtual mlir::Value sampleMask(ArrayRef<int64_t> shape) = 0;
  /// Return attention masks: i32 bounds from 0 to `keyLength` of the shape
  /// [batchSize, 1, length, 2], and the mask of packed sequences.
  virtual mlir::Value sampleKeyRanges(int64_t batchSize, int64_t length,
                                      int64_t keyLength) = 0;
  virtual mlir::Value sampleSequenceMask(int64_t batchSize, int64_t length) = 0;
  /// Returns a function of `x` that is positive and bounded away from zero.
  virtual mlir::Value mapToPositive(mlir::Value x) = 0;
  /// Returns a function of `x` whose range is within [-1, 1].
  virtual mlir::Value mapToBounded(mlir::Value x) = 0;

  bool sampleBool() { return sampleInteger(0, 1) == 1; }
  int64_t sampleExtent() { return sampleInteger(1, 6); }
  int64_t sampleDim(mlir::Value x);
  /// Returns a shape that broadcasts to `shape`.
  Shape sampleBroadcastableShape(ArrayRef<int64_t> shape);
  /// Returns an f32 tensor that broadcasts to the shape of `x`.
  mlir::Value sampleBroadcastableTensor(mlir::Value x);
  mlir::NamedAttribute sampleBoolAttr(llvm::StringRef name);
};

} // namespace meshwright::nn

#endif // MESHWRIGHT_DIALECTS_NN_SAMPLER_H
