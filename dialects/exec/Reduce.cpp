// Lowers a reduction over arbitrary dimensions to row or column reductions, in
// several stages if one stage would have too little parallelism.

#include "dialects/exec/Builder.h"

using namespace mlir;

namespace meshwright::exec {

/// If there are fewer than `kMinParallelRowCount` rows and they are longer than
/// `kMaxUnsplitRowLength`, a first stage reduces segments of about
/// `kTargetSegmentLength` elements.
static constexpr int64_t kTargetSegmentLength = 4096;
static constexpr int64_t kMaxUnsplitRowLength = 16384;
static constexpr int64_t kMinParallelRowCount = 64;

static Array createIdentityValue(Builder &builder, ArrayRef<int64_t> shape,
                                 Type type, ReductionKind reduction) {
  if (reduction == ReductionKind::Sum)
    return builder.createConstant(shape, type, 0);
  double infinity = std::numeric_limits<double>::infinity();
  return builder.createConstant(
      shape, type, reduction == ReductionKind::Max ? -infinity : infinity);
}

/// Returns a divisor of `columnCount` to use as the segment length.
/// `preferredLength` is the row length of other ops on the same data.
static int64_t selectSegmentLength(int64_t columnCount,
                                   int64_t preferredLength) {
  if (preferredLength >= 256 && preferredLength <= kMaxUnsplitRowLength)
    return preferredLength;
  for (int64_t alignment : {64, 1})
    for (int64_t length = kTargetSegmentLength; length >= 64;
         length -= alignment)
      if (columnCount % length == 0)
        return length;
  return columnCount;
}

static Array reduceRows(const Array &x, int64_t rowCount,
                        int64_t preferredLength, Combiner reductionKind) {
  int64_t columnCount = x.size() / rowCount;
  if (columnCount == 1)
    return x;
  if (rowCount < kMinParallelRowCount && columnCount > kMaxUnsplitRowLength) {
    int64_t length = selectSegmentLength(columnCount, preferredLength);
    if (length < columnCount)
      return reduceRows(reduceRows(x, x.size() / length, 0, reductionKind),
                        rowCount, 0, reductionKind);
  }
  return x.builder->getOrCreateArray<ReduceRowsOp>(rowCount, x.getElementType(),
                                                   reductionKind, x.value);
}

/// Returns the number of row groups to reduce independently: two thread blocks
/// per SM, or a few groups per CPU core.
static int64_t getRowGroupCount(int64_t rowCount, int64_t columnCount,
                                const Target &target) {
  bool isGpu = target.isGpu();
  int64_t targetGroupCount = isGpu ? 2 * target.getSmCount() : 16;
  int64_t minRowsPerGroup =
      isGpu ? std::clamp<int64_t>(columnCount / 128, 8, 32) : 32;
  if (rowCount <= 2 * minRowsPerGroup ||
      columnCount >= targetGroupCount * kTargetSegmentLength / 2)
    return 1;
  // Provide at least one group per warpgroup tile of a fused GEMM.
  if (isGpu)
    targetGroupCount *=
        llvm::divideCeilSigned(rowCount, targetGroupCount * kWarpgroupTileRows);
  return std::min(targetGroupCount,
                  llvm::divideCeilSigned(rowCount, minRowsPerGroup));
}

static Array reduceColumns(const Array &x, int64_t columnCount,
                           Combiner reductionKind) {
  int64_t groupCount = getRowGroupCount(x.size() / columnCount, columnCount,
                                        x.builder->getTarget());
  Array partialResults = x.builder->getOrCreateArray<ReduceColumnsOp>(
      {groupCount, columnCount}, x.getElementType(), reductionKind, x.value,
      columnCount);
  return reduceRows(transpose(partialResults), columnCount, 0, reductionKind);
}

Array reduce(const Array &x, ArrayRef<int64_t> dims, ReductionKind reduction) {
  Array input = upcastToF32(x);
  Shape shape = x.shape, keptDims, reducedDims;
  for (int64_t dim : dims)
    shape[dim < 0 ? dim + x.getRank() : dim] = 1;
  if (x.size() == 0)
    return createIdentityValue(*x.builder, shape, input.getElementType(),
                               reduction);
  for (int64_t dim : llvm::seq(x.getRank()))
    if (x.shape[dim] > 1)
      (shape[dim] == 1 ? reducedDims : keptDims).push_back(dim);
  if (reducedDims.empty())
    return input;

  auto reductionKind = toCombiner(reduction);
  int64_t resultElementCount = llvm::product_of(shape);
  if (keptDims.empty() || keptDims.back() < reducedDims.back()) {
    keptDims.append(reducedDims);
    return reshape(reduceRows(transpose(input, keptDims), resultElementCount,
                              x.shape[reducedDims.back()], reductionKind),
                   shape);
  }
  reducedDims.append(keptDims);
  return reshape(reduceColumns(transpose(input, reducedDims),
                               resultElementCount, reductionKind),
                 shape);
}

Array sumTo(const Array &x, ArrayRef<int64_t> shape) {
  int64_t leadingDimCount = x.getRank() - static_cast<int64_t>(shape.size());
  Shape dims;
  for (int64_t dim : llvm::seq(x.getRank()))
    if (dim < leadingDimCount || shape[dim - leadingDimCount] != x.shape[dim])
      dims.push_back(dim);
  return reshape(dims.empty() ? x : sum(x, dims), shape);
}

} // namespace meshwright::exec
