// NumPy-like arrays whose operations append `exec` primitives to a block. The
// lowerings and gradients of `nn` ops are written with them. In all functions,
// a negative dimension counts from the last one.

#ifndef MESHWRIGHT_DIALECTS_EXEC_ARRAY_H
#define MESHWRIGHT_DIALECTS_EXEC_ARRAY_H

#include "dialects/exec/Exec.h"

namespace meshwright::exec {

class Builder;

/// A flat tensor `value` and its logical `shape`. The default is a null array.
struct Array {
  Builder *builder = nullptr;
  mlir::Value value;
  Shape shape;

  explicit operator bool() const { return static_cast<bool>(value); }
  int64_t size() const { return exec::getElementCount(value); }
  int64_t getRank() const { return static_cast<int64_t>(shape.size()); }

  int64_t getDimSize(int64_t dim) const {
    return shape[dim < 0 ? dim + getRank() : dim];
  }
  mlir::Type getElementType() const { return getScalarType(value); }
  bool isFloat() const { return getElementType().isFloat(); }
};

/// An array or a scalar literal. A literal takes the element type of the other
/// operands.
struct ArrayOrScalar {
  ArrayOrScalar(Array array) : array(std::move(array)) {}
  ArrayOrScalar(double literal) : literal(literal) {}

  Array array;
  double literal = 0;
};

/// Applies `function` element-wise. Broadcasts `operands` to a common shape and
/// upcasts half-precision operands to f32.
Array map(Function function, ArrayRef<ArrayOrScalar> operands);
Array convert(const Array &x, mlir::Type type);
/// Converts `x` to f32 if it has a narrower floating-point type; otherwise
/// returns `x`.
Array upcastToF32(const Array &x);

inline Array operator+(const ArrayOrScalar &a, const ArrayOrScalar &b) {
  return map(Function::Add, {a, b});
}
inline Array operator-(const ArrayOrScalar &a, const ArrayOrScalar &b) {
  return map(Function::Subtract, {a, b});
}
inline Array operator*(const ArrayOrScalar &a, const ArrayOrScalar &b) {
  return map(Function::Multiply, {a, b});
}
inline Array operator/(const ArrayOrScalar &a, const ArrayOrScalar &b) {
  return map(Function::Divide, {a, b});
}
inline Array operator<(const ArrayOrScalar &a, const ArrayOrScalar &b) {
  return map(Function::Less, {a, b});
}
inline Array operator>(const ArrayOrScalar &a, const ArrayOrScalar &b) {
  return map(Function::Less, {b, a});
}
inline Array operator<=(const ArrayOrScalar &a, const ArrayOrScalar &b) {
  return map(Function::LessEqual, {a, b});
}
inline Array operator>=(const ArrayOrScalar &a, const ArrayOrScalar &b) {
  return map(Function::LessEqual, {b, a});
}
inline Array operator&(const ArrayOrScalar &a, const ArrayOrScalar &b) {
  return map(Function::And, {a, b});
}
inline Array operator|(const ArrayOrScalar &a, const ArrayOrScalar &b) {
  return map(Function::Or, {a, b});
}
inline Array operator-(const Array &x) { return map(Function::Negate, {x}); }
inline Array operator~(const Array &x) { return map(Function::Not, {x}); }
inline Array equal(const ArrayOrScalar &a, const ArrayOrScalar &b) {
  return map(Function::Equal, {a, b});
}
inline Array maximum(const ArrayOrScalar &a, const ArrayOrScalar &b) {
  return map(Function::Max, {a, b});
}
inline Array minimum(const ArrayOrScalar &a, const ArrayOrScalar &b) {
  return map(Function::Min, {a, b});
}
inline Array abs(const Array &x) { return map(Function::Abs, {x}); }
inline Array sqrt(const Array &x) { return map(Function::Sqrt, {x}); }
inline Array exp(const Array &x) { return map(Function::Exp, {x}); }
inline Array log(const Array &x) { return map(Function::Log, {x}); }
inline Array sin(const Array &x) { return map(Function::Sin, {x}); }
inline Array cos(const Array &x) { return map(Function::Cos, {x}); }
inline Array tanh(const Array &x) { return map(Function::Tanh, {x}); }
inline Array erf(const Array &x) { return map(Function::Erf, {x}); }
inline Array sigmoid(const Array &x) { return map(Function::Sigmoid, {x}); }
inline Array select(const Array &condition, const ArrayOrScalar &trueValue,
                    const ArrayOrScalar &falseValue) {
  return map(Function::Select, {condition, trueValue, falseValue});
}
/// Returns `a * b + c` with one rounding. No other expression is contracted, so
/// a value is bitwise identical in every kernel that computes it.
inline Array fma(const ArrayOrScalar &a, const ArrayOrScalar &b,
                 const ArrayOrScalar &c) {
  return map(Function::Fma, {a, b, c});
}

Array reshape(const Array &x, ArrayRef<int64_t> shape);
Array flatten(const Array &x);
/// Returns an identity view of `x` with a new SSA value, so that ops on the
/// result are not deduplicated with ops on `x`.
Array createAlias(const Array &x);
/// Returns the array whose flat element i is `x[shift + indexMap(i)]`.
Array view(const Array &x, const StridedIndexMap &indexMap,
           ArrayRef<int64_t> shape, const RankDependentInt &shift = {});
Array broadcast(const Array &x, ArrayRef<int64_t> shape);
Array transpose(const Array &x, ArrayRef<int64_t> permutation);
/// Swaps the last two dimensions.
Array transpose(const Array &x);
/// Returns whether `x` is a view whose innermost stride exceeds 1.
bool isTransposed(const Array &x);
Array slice(const Array &x, int64_t dim, int64_t begin, int64_t end);
Array concat(ArrayRef<Array> arrays, int64_t dim);
/// Pads dimension `dim` with zeros to `paddedSize`, with `x` at index `begin`.
Array pad(const Array &x, int64_t dim, int64_t begin, int64_t paddedSize);

/// Reduces `x` over `dims`, which have size 1 in the result.
Array reduce(const Array &x, ArrayRef<int64_t> dims, ReductionKind reduction);
inline Array sum(const Array &x, ArrayRef<int64_t> dims) {
  return reduce(x, dims, ReductionKind::Sum);
}
/// Sums `x` over the dimensions that a broadcast from `shape` expands.
Array sumTo(const Array &x, ArrayRef<int64_t> shape);

/// The FP8 operands and attribute of `exec.matmul`.
struct MatmulScales {
  /// Empty, or for FP8 operands the f32 scalars by which each is multiplied.
  SmallVector<mlir::Value, 2> values;
  bool needsPreciseSums = false;
};

/// Multiplies `a` [..., m, k] by `b` [..., k, n] and adds the optional `bias`
/// [n]. The batch dimensions are broadcast.
Array matmul(const Array &a, const Array &b, mlir::Type resultType,
             const Array &bias = {}, const MatmulScales &scales = {});

/// Sums the rows of the matrix `x`. If matmuls read a padded copy of `x`, the
/// sum reads the same copy.
Array sumRows(const Array &x);

/// Multiplies the matrices `a` and `b`, unless the builder has cached that
/// product.
Array getOrCreateMatmul(const Array &a, const Array &b);
/// Returns the matrix `x` in which the product of its first k columns and `b`
/// [k, n] replaces the next n columns. Overwrites the memory of `x`.
Array appendProduct(const Array &x, const Array &b);

/// Returns `accumulator + a @ b`, overwriting the memory of
/// `accumulator`. `a` and `b` must have equal batch dimensions.
Array addMatmul(const Array &accumulator, const Array &a, const Array &b,
                const MatmulScales &scales = {});
/// Returns `x` in f32. If `x` is a matmul result that was rounded to half
/// precision, creates the same matmul with an f32 result.
Array getF32MatmulResult(const Array &x);

/// Returns the rows of the matrix `table` at `rowIndices`.
Array gather(const Array &table, const Array &rowIndices);
/// Returns `table` with row i of `source` added to row `rowIndices[i]`.
Array scatter(const Array &table, const Array &rowIndices, const Array &source);
/// Like `scatter`, but takes the maximum of integers. `table` is a constant.
Array scatterMax(const Array &table, const Array &rowIndices,
                 const Array &source);

/// Returns the inclusive prefix sums, or suffix sums if `isReversed`, along the
/// last dimension.
Array cumsum(const Array &x, bool isReversed = false);
/// Returns the first `count` i64 indices that sort the last dimension. The sort
/// is stable, and NaN is greater than every number.
Array argsort(const Array &x, bool isDescending, int64_t count);

/// Copies `x` from device to host if `toHost`, otherwise from host to device.
Array copyBetweenSpaces(const Array &x, bool toHost);

Shape broadcastShapes(ArrayRef<int64_t> a, ArrayRef<int64_t> b);

} // namespace meshwright::exec

#endif // MESHWRIGHT_DIALECTS_EXEC_ARRAY_H
