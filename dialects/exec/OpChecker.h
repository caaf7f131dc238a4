// A helper for op verifiers that reports actual and expected values.

#ifndef MESHWRIGHT_DIALECTS_EXEC_OPCHECKER_H
#define MESHWRIGHT_DIALECTS_EXEC_OPCHECKER_H

#include "dialects/exec/Exec.h"

namespace meshwright::exec {

/// Chains checks on an op, and emits an error for the first failed check.
class OpChecker {
public:
  explicit OpChecker(mlir::Operation *op) : op(op) {}
  operator mlir::LogicalResult() const { return mlir::success(isValid); }

  template <typename... Parts>
  OpChecker &require(bool condition, const Parts &...message) {
    if (isValid && !condition)
      (op->emitOpError() << ... << message);
    isValid = isValid && condition;
    return *this;
  }

  template <typename T>
  OpChecker &requireEqual(const llvm::Twine &name, const T &actual,
                          const std::type_identity_t<T> &expected) {
    return require(actual == expected, name, " is ", actual, "; expected ",
                   expected);
  }

  OpChecker &requireMultiple(const llvm::Twine &name, int64_t actual,
                             int64_t divisor) {
    return require(divisor > 0 && actual % divisor == 0, name, " is ", actual,
                   "; expected a multiple of ", divisor);
  }

  OpChecker &requireSameElementType(const llvm::Twine &name, mlir::Value value,
                                    mlir::Value other) {
    return requireEqual("the element type of " + name, getScalarType(value),
                        getScalarType(other));
  }

  OpChecker &requireElementCount(const llvm::Twine &name, mlir::Value value,
                                 int64_t expected) {
    return requireEqual("the element count of " + name, getElementCount(value),
                        expected);
  }

  /// Requires `bufferAccess` to map each element of `view` into `storage`.
  OpChecker &requireView(const llvm::Twine &name, mlir::Value view,
                         BufferAccessAttr bufferAccess, mlir::Value storage) {
    return requireSameElementType(name, view, storage)
        .requireElementCount(name, view, getIndexMap(bufferAccess).size())
        .requireInBounds(name, bufferAccess, storage);
  }

  /// Requires `bufferAccess` to be within the bounds of `storage` for every
  /// rank and micro-batch.
  OpChecker &requireInBounds(const llvm::Twine &name,
                             BufferAccessAttr bufferAccess,
                             mlir::Value storage) {
    if (getIndexMap(bufferAccess).size() == 0)
      return *this;
    RankDependentInt start = getStartOffset(bufferAccess);
    int64_t end = start.getMaxValue() + getIndexMap(bufferAccess).getSpan();
    return require(start.getMinValue() >= 0, name, " starts at element ",
                   start.getMinValue(), "; expected an in-bounds access")
        .require(end <= getElementCount(storage), name,
                 " accesses up to element ", end, " of ",
                 getElementCount(storage), "; expected an in-bounds access");
  }

private:
  mlir::Operation *op;
  bool isValid = true;
};

} // namespace meshwright::exec

#endif // MESHWRIGHT_DIALECTS_EXEC_OPCHECKER_H
