// Lowers a matmul with broadcasting to one batched GEMM library call, and pads
// large half-precision operands for tensor cores.

#include "dialects/exec/Builder.h"

using namespace mlir;

namespace meshwright::exec {

static Array broadcastBatch(const Array &x, ArrayRef<int64_t> batchShape) {
  Shape shape(batchShape);
  shape.append({x.getDimSize(-2), x.getDimSize(-1)});
  return broadcast(x, shape);
}

/// Returns `x` in the element type and layout in which the GEMM reads it.
static Array prepareMatmulOperand(const Array &x) {
  // The product of two half-precision numbers is exact in f32, so upcasting on
  // the CPU does not change the result.
  Array operand = x.builder->getTarget().isGpu() ? x : upcastToF32(x);
  auto view = operand.value.getDefiningOp<ViewOp>();
  if (!isTransposed(operand) ||
      getIndexMap(view.getBufferAccess()).getStrides(x.shape))
    return operand;
  // The GEMM cannot read `operand` in place, so copy it in its untransposed
  // orientation. A transposing copy would be many times slower, and the two
  // gradient matmuls of a layer could not share it.
  Array untransposed = transpose(operand);
  return isTransposed(untransposed) ? operand
                                    : transpose(createAlias(untransposed));
}

Array addMatmul(const Array &accumulator, const Array &a, const Array &b,
                const MatmulScales &scales) {
  Value left = prepareMatmulOperand(a).value,
        right = prepareMatmulOperand(b).value;
  return a.builder->createUniqueArray<MatmulOp>(
      accumulator.shape, accumulator.getElementType(), left, right,
      /*bias=*/nullptr, scales.values, accumulator.value,
      llvm::product_of(ArrayRef(a.shape).drop_back(2)), a.getDimSize(-2),
      b.getDimSize(-1), a.getDimSize(-1), scales.needsPreciseSums);
}

Array getOrCreateMatmul(const Array &a, const Array &b) {
  Builder &builder = *a.builder;
  if (a.size() == 0 || b.size() == 0)
    return matmul(a, b, a.getElementType());
  Array left = prepareMatmulOperand(a), right = prepareMatmulOperand(b);
  return convert(builder.getOrCreateArray<MatmulOp>(
                     {a.shape[0], b.shape[1]}, left.getElementType(),
                     left.value, right.value, /*bias=*/nullptr,
                     /*scales=*/ValueRange(),
                     /*accumulator=*/nullptr,
                     /*batch=*/1, a.shape[0], b.shape[1], b.shape[0]),
                 a.getElementType());
}

Array appendProduct(const Array &x, const Array &b) {
  return x.builder->getOrCreateArray<AppendProductOp>(
      x.shape, x.getElementType(), prepareMatmulOperand(b).value, x.value,
      x.shape[0], b.shape[1], b.shape[0]);
}

/// Returns `value` computed by a matmul with an f32 result. Returns a null
/// array unless `value` is a matmul without bias or accumulator, or a cast or
/// view of one.
static Array cloneMatmulWithF32Output(Builder &builder, Value value) {
  if (auto cast = value.getDefiningOp<MapOp>();
      cast && cast.getFunction() == Function::Convert)
    return getScalarType(cast.getOperand(0)).isFloat()
               ? cloneMatmulWithF32Output(builder, cast.getOperand(0))
               : Array();
  if (auto viewOp = value.getDefiningOp<ViewOp>();
      viewOp && !viewOp.getBufferAccess().getShift()) {
    Array f32Source = cloneMatmulWithF32Output(builder, viewOp.getSource());
    return f32Source ? view(f32Source, getIndexMap(viewOp.getBufferAccess()),
                            getElementCount(viewOp))
                     : f32Source;
  }
  auto call = value.getDefiningOp<MatmulOp>();
  if (!call || call.getBias() || call.getAccumulator())
    return {};
  if (getScalarType(value).isF32())
    return builder.wrapTensor(value);
  OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPoint(call);
  Location savedLocation = builder.getLoc();
  builder.setLoc(call.getLoc());
  Array f32Result = builder.getOrCreateArray<MatmulOp>(
      getElementCount(value), builder.getF32Type(), call.getA(), call.getB(),
      /*bias=*/nullptr, call.getScales(), /*accumulator=*/nullptr,
      call.getBatch(), call.getM(), call.getN(), call.getK(),
      call.getPreciseSums());
  builder.setLoc(savedLocation);
  return f32Result;
}

Array getF32MatmulResult(const Array &x) {
  Array f32Result = cloneMatmulWithF32Output(*x.builder, x.value);
  return f32Result ? reshape(f32Result, x.shape) : upcastToF32(x);
}

bool isTransposed(const Array &x) {
  auto view = x.value.getDefiningOp<ViewOp>();
  return view &&
         getIndexMap(view.getBufferAccess()).getInnermostMode().stride > 1;
}

/// Appends zero rows and columns to the matrix `x`, preserving its row-major or
/// column-major layout.
static Array padMatrix(const Array &x, int64_t rowCount, int64_t columnCount) {
  if (x.shape == Shape{rowCount, columnCount})
    return x;
  if (isTransposed(x))
    return transpose(padMatrix(transpose(x), columnCount, rowCount));
  auto createZeros = [&](int64_t height, int64_t width) {
    return x.builder->createConstant({height, width}, x.getElementType(), 0);
  };
  Array paddedColumns =
      concat({x, createZeros(x.shape[0], columnCount - x.shape[1])}, 1);
  return concat(
      {paddedColumns, createZeros(rowCount - x.shape[0], columnCount)}, 0);
}

/// Tensor cores reach peak throughput only if the row length is a multiple of
/// 16 bytes (`kRowAlignment` elements), so a large matmul is faster even after
/// copying its operands to pad them.
static constexpr int64_t kRowAlignment = 8, kPaddingMultiple = 64;

static int64_t getPaddedSize(int64_t size, bool needsAlignment,
                             int64_t alignment = kRowAlignment) {
  return needsAlignment && size % alignment != 0
             ? llvm::divideCeilSigned(size, kPaddingMultiple) * kPaddingMultiple
             : size;
}

Array sumRows(const Array &x) {
  constexpr int64_t kMinPaddedElementCount = 1 << 21;
  auto [rowCount, columnCount] = std::pair(x.shape[0], x.shape[1]);
  bool isPadded =
      x.builder->getTarget().isGpu() && isHalf(x.getElementType()) &&
      x.size() >= kMinPaddedElementCount &&
      std::min(rowCount, columnCount) >= kPaddingMultiple && !isTransposed(x);
  Array columnSums =
      sum(padMatrix(x, rowCount, getPaddedSize(columnCount, isPadded)), 0);
  return slice(flatten(columnSums), 0, 0, columnCount);
}

/// Computes the matmul on padded operands. Returns a null array if `a` and `b`
/// are already aligned, or too small for padding to be profitable. FP8 operands
/// are always padded.
static Array createPaddedMatmul(const Array &a, const Array &b, Type resultType,
                                const Array &bias, const MatmulScales &scales) {
  constexpr double kMinMultiplyAddCount = 1 << 27;
  int64_t m = a.shape[0], k = a.shape[1], n = b.shape[1];

  int64_t alignment =
      scales.values.empty() ? kRowAlignment : program::Matmul::kFp8Alignment;
  Shape paddedSizes{
      getPaddedSize(m, isTransposed(a), alignment),
      getPaddedSize(k, !isTransposed(a) || isTransposed(b), alignment),
      getPaddedSize(n, true, alignment)};
  bool isSmall = std::min({m, k, n}) < kPaddingMultiple ||
                 static_cast<double>(m * k) * static_cast<double>(n) <
                     kMinMultiplyAddCount;
  if (paddedSizes == Shape{m, k, n} || (isSmall && scales.values.empty()))
    return {};
  Array paddedResult =
      matmul(padMatrix(a, paddedSizes[0], paddedSizes[1]),
             padMatrix(b, paddedSizes[1], paddedSizes[2]), resultType,
             bias ? flatten(padMatrix(reshape(bias, {1, n}), 1, paddedSizes[2]))
                  : bias,
             scales);
  return slice(slice(paddedResult, 0, 0, m), 1, 0, n);
}

Array matmul(const Array &a, const Array &b, Type resultType, const Array &bias,
             const MatmulScales &scales) {
  Builder &builder = *a.builder;
  Shape batchShape = broadcastShapes(ArrayRef(a.shape).drop_back(2),
                                     ArrayRef(b.shape).drop_back(2));
  int64_t m = a.getDimSize(-2), k = a.getDimSize(-1), n = b.getDimSize(-1);
  Shape shape = batchShape;
  shape.append({m, n});
  if (k == 0 || llvm::product_of(shape) == 0)
    return bias ? broadcast(convert(bias, resultType), shape)
                : builder.createConstant(shape, resultType, 0);

  int64_t batchSize = llvm::product_of(batchShape);
  SmallVector<Array, 3> operands{
      broadcastBatch(prepareMatmulOperand(a), batchShape),
      prepareMatmulOperand(b)};
  Type outputType =
      operands[0].getElementType().isF32() ? builder.getF32Type() : resultType;
  if (b.size() == k * n)
    m *= std::exchange(batchSize, 1);
  else
    operands[1] = broadcastBatch(operands[1], batchShape);
  if (batchSize == 1 && isNarrowFloat(operands[0].getElementType()))
    if (Array paddedResult = createPaddedMatmul(reshape(operands[0], {m, k}),
                                                reshape(operands[1], {k, n}),
                                                resultType, bias, scales))
      return reshape(paddedResult, shape);
  Value biasValue = bias ? convert(bias, outputType).value : nullptr;
  return convert(builder.createUniqueArray<MatmulOp>(
                     shape, outputType, operands[0].value, operands[1].value,
                     biasValue, scales.values,
                     /*accumulator=*/nullptr, batchSize, m, n, k,
                     scales.needsPreciseSums),
                 resultType);
}

} // namespace meshwright::exec
