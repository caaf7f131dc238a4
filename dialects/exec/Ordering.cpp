// Lowers prefix sums and sorts to element-wise ops and reductions, so that both
// targets run them as generated kernels.

#include "dialects/exec/Builder.h"

#include <bit>

using namespace mlir;

namespace meshwright::exec {

static Array flattenToRows(const Array &x) {
  return reshape(x, {x.size() / x.getDimSize(-1), x.getDimSize(-1)});
}

/// Returns the sums of the terms j of each row of the matrix `x` for which
/// `includes(j, i)` holds.
static Array
sumSelectedTerms(const Array &x,
                 function_ref<Array(const Array &, const Array &)> includes) {
  Array indices = x.builder->createIota(x.shape[1]);
  Array isIncluded = includes(indices, reshape(indices, {x.shape[1], 1}));
  return reshape(
      sum(select(isIncluded, reshape(x, {x.shape[0], 1, x.shape[1]}), 0), -1),
      x.shape);
}

Array cumsum(const Array &x, bool isReversed) {
  constexpr int64_t kBlockLength = 32, kMaxUnblockedLength = 128;
  if (x.size() == 0)
    return x;
  Array rows = flattenToRows(x);
  auto [rowCount, length] = std::pair(rows.shape[0], rows.shape[1]);
  auto includes = [&](const Array &j, const Array &i) {
    return isReversed ? j >= i : j <= i;
  };
  if (length <= kMaxUnblockedLength)
    return reshape(sumSelectedTerms(rows, includes), x.shape);
  int64_t blockCount = llvm::divideCeilSigned(length, kBlockLength);
  Array blocks = reshape(pad(rows, 1, 0, blockCount * kBlockLength),
                         {rowCount * blockCount, kBlockLength});
  Array totals =
      cumsum(reshape(sum(blocks, -1), {rowCount, blockCount}), isReversed);
  // Subtracting a block's own total instead would turn an infinity into NaN.
  Array carries = pad(slice(totals, 1, isReversed, blockCount - !isReversed), 1,
                      !isReversed, blockCount);
  Array sums = sumSelectedTerms(blocks, includes) +
               reshape(carries, {rowCount * blockCount, 1});
  return reshape(
      slice(reshape(sums, {rowCount, blockCount * kBlockLength}), 1, 0, length),
      x.shape);
}

namespace {
struct SortElements {
  Array keys, indices;
};
} // namespace

static Array precedes(const SortElements &a, const SortElements &b,
                      bool isDescending) {
  auto isLess = [](const Array &x, const Array &y) {
    return x.isFloat() ? (x < y) | (equal(x, x) & ~equal(y, y)) : x < y;
  };
  const Array &low = isDescending ? b.keys : a.keys,
              &high = isDescending ? a.keys : b.keys;
  return isLess(low, high) | (~isLess(high, low) & (a.indices < b.indices));
}

/// Counts the predecessors of each element, in quadratic time.
static Array sortByCounting(const Array &rows, bool isDescending,
                            int64_t count) {
  Builder &builder = *rows.builder;
  auto [rowCount, length] = std::pair(rows.shape[0], rows.shape[1]);
  Array indices = convert(builder.createIota(length), builder.getI32Type());
  Array isPredecessor = precedes(
      {reshape(rows, {rowCount, 1, length}), indices},
      {reshape(rows, {rowCount, length, 1}), reshape(indices, {length, 1})},
      isDescending);
  Array ranks = reshape(sum(convert(isPredecessor, builder.getI32Type()), -1),
                        {rowCount, 1, length});
  return sum(
      select(equal(ranks, reshape(slice(indices, 0, 0, count), {count, 1})),
             indices, 0),
      -1);
}

/// Runs a bitonic network on rows that are padded to a power of two.
static Array sortByNetwork(const Array &rows, bool isDescending,
                           int64_t count) {
  Builder &builder = *rows.builder;
  auto length = static_cast<int64_t>(std::bit_ceil<uint64_t>(rows.shape[1]));
  Shape shape{rows.shape[0], length};
  Array positions = builder.createIota(length);
  auto hasBit = [&](int64_t bit) {
    return map(Function::Remainder,
               {positions, 2 * static_cast<double>(bit)}) >=
           static_cast<double>(bit);
  };
  auto isPadding = [&](const SortElements &x) {
    return x.indices >= static_cast<double>(rows.shape[1]);
  };
  SortElements own{pad(rows, 1, 0, length), broadcast(positions, shape)};
  for (int64_t runLength = 2; runLength <= length; runLength *= 2)
    for (int64_t distance = runLength / 2; distance > 0; distance /= 2) {
      auto getPartner = [&](const Array &x) {
        Shape pairShape{x.size() / 2 / distance, 2, distance};
        auto repeatHalf = [&](int64_t half) {
          return reshape(
              broadcast(slice(reshape(x, pairShape), 1, half, half + 1),
                        pairShape),
              shape);
        };
        return select(hasBit(distance), repeatHalf(0), repeatHalf(1));
      };
      SortElements partner{getPartner(own.keys), getPartner(own.indices)};
      Array isFirst = select(isPadding(own) | isPadding(partner),
                             own.indices < partner.indices,
                             precedes(own, partner, isDescending));
      Array keepsOwn =
          equal(isFirst, equal(hasBit(distance), hasBit(runLength)));
      own = {select(keepsOwn, own.keys, partner.keys),
             select(keepsOwn, own.indices, partner.indices)};
    }
  return slice(own.indices, 1, 0, count);
}

Array argsort(const Array &x, bool isDescending, int64_t count) {
  constexpr int64_t kMaxCountedLength = 1024;
  Shape shape = x.shape;
  shape.back() = count;
  Type i64 = x.builder->getI64Type();
  if (x.size() == 0)
    return x.builder->createConstant(shape, i64, 0);
  auto *sort =
      x.getDimSize(-1) <= kMaxCountedLength ? sortByCounting : sortByNetwork;
  return reshape(
      convert(sort(flattenToRows(upcastToF32(x)), isDescending, count), i64),
      shape);
}

} // namespace meshwright::exec
