// An op builder that appends `exec` primitives to a block and eliminates common
// subexpressions as it does so.

#ifndef MESHWRIGHT_DIALECTS_EXEC_BUILDER_H
#define MESHWRIGHT_DIALECTS_EXEC_BUILDER_H

#include "dialects/exec/Array.h"
#include "dialects/exec/Target.h"

#include "mlir/IR/Builders.h"

namespace meshwright::exec {

/// An operand of `exec.insert_slices`: element i of `array` is written to index
/// `shift + indexMap(i)` of the result.
struct InsertedSlice {
  Array array;
  StridedIndexMap indexMap;
  RankDependentInt shift;
};

/// Hashes and compares pure ops by name, operands, properties and result types.
struct OpEquivalenceInfo : llvm::DenseMapInfo<mlir::Operation *> {
  static unsigned getHashValue(const mlir::Operation *op);
  static bool isEqual(const mlir::Operation *a, const mlir::Operation *b);
};

class Builder : public mlir::ImplicitLocOpBuilder {
public:
  Builder(mlir::Location location, Target target)
      : ImplicitLocOpBuilder(location, location.getContext()), target(target) {}

  const Target &getTarget() const { return target; }

  /// Returns an array filled with `value`. For an integer `type`, `value` is
  /// rounded toward zero and saturated.
  Array createConstant(ArrayRef<int64_t> shape, mlir::Type type, double value);
  /// Returns the array whose flat element i is `shift + indexMap(i)`.
  Array createIndices(ArrayRef<int64_t> shape, mlir::Type type,
                      const StridedIndexMap &indexMap,
                      const RankDependentInt &shift = {});
  /// Returns the i64 array [0, 1, ..., size - 1].
  Array createIota(int64_t size) {
    return createIndices(size, getI64Type(), StridedIndexMap::getDense(size));
  }
  /// Returns `number` as an i64 scalar that is passed as a kernel argument.
  Array createScalarArgument(const RankDependentInt &number) {
    return createIndices({}, getI64Type(), StridedIndexMap{}, number);
  }
  /// Returns an array with the disjoint `slices` inserted. Its other elements
  /// are zero if `zeroesGaps`, and else undefined.
  Array insertSlices(ArrayRef<int64_t> shape, mlir::Type type,
                     ArrayRef<InsertedSlice> slices, bool zeroesGaps = true);
  /// Creates a persistent buffer of `size` elements at the start of the block.
  mlir::Value createBuffer(int64_t size, mlir::Type type,
                           bool isOnHost = false);
  /// Creates a persistent device buffer that other programs do not share.
  mlir::Value createLocalBuffer(int64_t size, mlir::Type type);
  Array readBuffer(mlir::Value buffer);
  /// Reads a buffer of one element as an array of rank 0.
  Array readScalar(mlir::Value buffer) {
    return reshape(readBuffer(buffer), {});
  }
  void writeBuffer(const Array &source, mlir::Value buffer,
                   const RankDependentInt &offset = {});

  /// Creates an `Op` with one result, bypassing the cache.
  template <typename Op, typename... Args>
  Array createUniqueArray(ArrayRef<int64_t> shape, mlir::Type type,
                          Args &&...args) {
    return {this,
            Op::create(*this, getFlatType(shape, type),
                       std::forward<Args>(args)...),
            Shape(shape)};
  }

  /// Returns a cached equivalent of the `Op`, or creates and caches it.
  template <typename Op, typename... Args>
  Array getOrCreateArray(ArrayRef<int64_t> shape, mlir::Type type,
                         Args &&...args) {
    Array array =
        createUniqueArray<Op>(shape, type, std::forward<Args>(args)...);
    array.value = deduplicateOp(array.value.getDefiningOp())->getResult(0);
    return array;
  }

  /// Runs `body`, then removes the ops that it created from the cache.
  void runInCacheScope(llvm::function_ref<void()> body);
  /// Prevents the reuse of all ops created so far.
  void clearCache();

  /// If the cache has an op equivalent to the new `op`, erases `op` and returns
  /// the cached op. Otherwise caches and returns `op`.
  mlir::Operation *deduplicateOp(mlir::Operation *op);

  /// Returns the flat tensor `value` as a one-dimensional array.
  Array wrapTensor(mlir::Value value) {
    return {this, value, {getElementCount(value)}};
  }

  static mlir::Type getFlatType(ArrayRef<int64_t> shape, mlir::Type type) {
    return mlir::RankedTensorType::get(llvm::product_of(shape), type);
  }

private:
  Target target;
  llvm::DenseSet<mlir::Operation *, OpEquivalenceInfo> opCache;
  SmallVector<mlir::Operation *> cachedOpsInOrder;
};

} // namespace meshwright::exec

#endif // MESHWRIGHT_DIALECTS_EXEC_BUILDER_H
