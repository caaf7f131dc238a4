#include "dialects/exec/GroupedRows.h"

using namespace mlir;

namespace meshwright::exec {

static Array toColumn(const Array &x) { return reshape(x, {x.size(), 1}); }

// A counting sort: the row of an item is the start of its group, plus the items
// of that group in earlier blocks, plus those before it in its own block.
GroupedRows::GroupedRows(const Array &groups, int64_t groupCount,
                         int64_t meanItemCount)
    : groupCount(groupCount),
      meanItemCount(std::max<int64_t>(meanItemCount, 1)),
      groupByItem(toColumn(groups)) {
  // The CPU needs no padding, but some lets its tests cover it.
  constexpr int64_t kCpuAlignment = 4, kMaxBlockLength = 256;
  Builder &builder = *groups.builder;
  Type i32 = builder.getI32Type(), i64 = builder.getI64Type();
  int64_t alignment = builder.getTarget().isGpu()
                          ? program::GroupedMatmul::kRowAlignment
                          : kCpuAlignment;
  int64_t itemCount = groups.size(),
          blockLength = std::min(itemCount, kMaxBlockLength),
          blockCount = llvm::divideCeilSigned(itemCount, blockLength);
  rowCount = (itemCount + std::min(groupCount, itemCount) * (alignment - 1)) /
             alignment * alignment;

  Array blocks = reshape(
      pad(convert(flatten(groups), i32) + 1, 0, 0, blockCount * blockLength),
      {blockCount, 1, blockLength});
  Array groupNumbers = reshape(convert(builder.createIota(groupCount), i32) + 1,
                               {groupCount, 1, 1, 1});
  Array counts = reshape(sum(convert(equal(blocks, groupNumbers), i32), -1),
                         {groupCount, blockCount});
  auto tileLength = static_cast<double>(alignment);
  Array sizes = (sum(counts, -1) + (tileLength - 1)) / tileLength * tileLength;
  ends = cumsum(flatten(sizes));
  Array blockStarts = toColumn(ends) - sizes + cumsum(counts) - counts;

  Array positions = builder.createIota(blockLength);
  Array isPredecessor =
      equal(blocks, reshape(blocks, {blockCount, blockLength, 1})) &
      (positions < toColumn(positions));
  Array offsets = toColumn(
      slice(flatten(sum(convert(isPredecessor, i32), -1)), 0, 0, itemCount));
  Array items = toColumn(builder.createIota(itemCount));
  Array starts =
      gather(toColumn(blockStarts),
             flatten(maximum(groupByItem, 0) * static_cast<double>(blockCount) +
                     items / static_cast<double>(blockLength)));
  rowByItem = select(groupByItem >= 0, convert(starts + offsets, i64), -1);
  itemByRow = scatterMax(builder.createConstant({rowCount, 1}, i64, -1),
                         flatten(rowByItem), items);
}

Array GroupedRows::gatherItems(const Array &table, int64_t itemsPerRow) const {
  Array indices = maximum(itemByRow, 0) / static_cast<double>(itemsPerRow);
  return convert(zeroPadding(gather(table, flatten(indices))),
                 table.getElementType());
}

Array GroupedRows::gatherGroups(const Array &table) const {
  return gather(table, flatten(gatherItems(groupByItem)));
}

// A reduction would not fuse with the element-wise users of the result.
Array GroupedRows::restoreItems(const Array &rows, int64_t itemsPerRow) const {
  Array indices =
            reshape(rowByItem, {rowByItem.size() / itemsPerRow, itemsPerRow}),
        clamped = maximum(indices, 0), isGrouped = indices >= 0, total;
  for (int64_t item : llvm::seq(itemsPerRow)) {
    Array term =
        select(slice(isGrouped, 1, item, item + 1),
               gather(rows, flatten(slice(clamped, 1, item, item + 1))), 0);
    total = total ? total + term : term;
  }
  return total;
}

GroupedRows GroupedRows::createAlias() const {
  GroupedRows alias = *this;
  alias.itemByRow = exec::createAlias(itemByRow);
  return alias;
}

Array GroupedRows::zeroPadding(const Array &rows) const {
  return select(itemByRow >= 0, rows, 0);
}

Array GroupedRows::createCall(GroupKind kind, const ScaledMatrix &a,
                              const ScaledMatrix &b,
                              ArrayRef<int64_t> shape) const {
  // The FP8 kernels always use fast accumulation.
  constexpr int64_t kMaxFp8Length = program::Matmul::kMaxFastAccumulationLength;
  Builder &builder = *a.values.builder;
  Type resultType = a.slot ? builder.getBF16Type() : a.values.getElementType();
  if (a.values.size() == 0 || b.values.size() == 0)
    return builder.createConstant(shape, resultType, 0);
  auto [k, n] = std::pair(a.values.shape[1], shape.back());
  auto createOp = [&](const Array &left, const Array &right, Type type,
                      ValueRange scales) {
    return convert(builder.getOrCreateArray<GroupedMatmulOp>(
                       shape, type, kind, left.value, right.value, ends.value,
                       scales, k, n, meanItemCount),
                   resultType);
  };
  bool isGpu = builder.getTarget().isGpu(),
       contractsRows = kind == GroupKind::Contraction;
  if (a.slot && isGpu && (k | n) % program::Matmul::kFp8Alignment == 0 &&
      (contractsRows ? meanItemCount / groupCount : k) <= kMaxFp8Length) {
    Array right = kind == GroupKind::RowsByTransposed
                      ? b.values
                      : transpose(reshape(b.values, {b.values.size() / n, n}));
    return createOp(contractsRows ? transpose(a.values) : a.values, right,
                    resultType,
                    {readInverseScale(a).value, readInverseScale(b).value});
  }
  Type type = isGpu ? resultType : builder.getF32Type();
  auto getOperand = [&](const ScaledMatrix &x) {
    return convert(x.slot ? dequantize(x) : x.values, type);
  };
  Array left = getOperand(a);
  return createOp(left, getOperand(b), type, {});
}

Array GroupedRows::multiply(const ScaledMatrix &rows,
                            const ScaledMatrix &matrices,
                            bool isTransposed) const {
  // Reads a transposed weight in place.
  if (exec::isTransposed(matrices.values) &&
      !exec::isTransposed(transpose(matrices.values)))
    return multiply(rows, transpose(matrices), !isTransposed);
  return createCall(
      isTransposed ? GroupKind::RowsByTransposed : GroupKind::Rows, rows,
      matrices, {rowCount, matrices.values.shape[isTransposed ? 1 : 2]});
}

Array GroupedRows::contract(const ScaledMatrix &a,
                            const ScaledMatrix &b) const {
  return createCall(GroupKind::Contraction, a, b,
                    {groupCount, a.values.shape[1], b.values.shape[1]});
}

Array GroupedRows::sumGroups(const Array &rows) const {
  // Tensor cores need rows of 16 bytes.
  constexpr int64_t kWidth = 8;
  Array ones = rows.builder->createConstant({rowCount, kWidth},
                                            rows.getElementType(), 1);
  return reshape(slice(contract({ones}, {rows}), 1, 0, 1),
                 {groupCount, rows.shape[1]});
}

} // namespace meshwright::exec
