// The interface through which the lowering of an `nn` op accesses the local
// shards, global indices and random bits of one rank.

#ifndef MESHWRIGHT_DIALECTS_NN_EMITTER_H
#define MESHWRIGHT_DIALECTS_NN_EMITTER_H

#include "dialects/exec/Fp8.h"

namespace meshwright::nn {

using exec::Array;
using Arrays = SmallVector<Array, 3>;

/// One dimension of a tensor.
struct TensorDim {
  mlir::Value tensor;
  int64_t dim = 0;
};

class Emitter {
public:
  virtual ~Emitter() = default;

  virtual exec::Builder &getBuilder() = 0;

  /// Returns the local shard of `value`, which must already be lowered.
  virtual Array getLocalArray(mlir::Value value) = 0;
  virtual Shape getLocalShape(mlir::Value value) = 0;

  /// Returns the row-major global index of each local element of the array
  /// whose dimensions are `dims`.
  virtual Array emitGlobalIndices(ArrayRef<TensorDim> dims,
                                  mlir::Type type) = 0;

  /// Maps the global `indices` along `dim` to indices in the local shard. An
  /// index outside the shard maps to -1.
  virtual Array emitLocalIndices(TensorDim dim, const Array &indices) = 0;

  /// Returns the result of `randomFunction` for each of `positions`. The bits
  /// depend only on the seed, the step, `stream` and the position.
  virtual Array emitRandomBits(exec::Function randomFunction,
                               const Array &positions, uint64_t stream) = 0;

  /// Fails the step with index check `checkId` if `isValid` has a false
  /// element.
  virtual void emitIndexCheck(const Array &isValid, int64_t checkId) = 0;

  /// Returns the slot of an element of a layer's `fp8_slots`. `getLocalArray`
  /// may return an operand that is already quantized with it.
  virtual exec::Fp8Slot getFp8Slot(int64_t index) {
    llvm_unreachable("only a training step has FP8 layers");
  }

  /// During `lowerGradient`: whether the gradient of an operand is used. An op
  /// needs this only if one library call computes several gradients.
  virtual bool isGradientRequested(int32_t operandIndex) { return true; }

  Array emitGlobalIndices(ArrayRef<TensorDim> dims) {
    return emitGlobalIndices(dims, getBuilder().getI64Type());
  }
  /// Returns the row-major global index of each local element of `tensor`.
  Array emitGlobalIndices(mlir::Value tensor);

  Array emitZerosLike(mlir::Value tensor);

  /// Returns a mask whose elements are false with probability `probability`.
  Array emitDropoutKeepMask(const Array &positions, double probability,
                            uint64_t stream);
  /// Zeroes each element of `x` with probability `probability`, and scales the
  /// others by `1 / (1 - probability)`.
  Array emitDropout(const Array &x, const Array &positions, double probability,
                    uint64_t stream);
};

} // namespace meshwright::nn

#endif // MESHWRIGHT_DIALECTS_NN_EMITTER_H
