// Grouped GEMMs for sm_80 and later. The grid covers the worst case, and each
// block reads the groups' ends to find its tile, if it has one.

#pragma clang force_cuda_host_device begin
#include "kernels/grouped/Parameters.h"
#include "kernels/grouped/Types.h"
#include "kernels/ptx/Sm80.h"

namespace meshwright::grouped::sm80 {
namespace {

using namespace ptx;

static_assert(kTileColumns == kTileRows);

/// A tile's part of a or b. Its outer dimension is that of the result.
template <typename Element>
struct Operand {
  const Element *data;
  int64_t pitch;
  /// The number of valid indices of the outer dimension.
  int outerSize;
  bool isKMajor;
};

template <typename Element>
struct Tile {
  Operand<Element> a, b;
  Element *c;
  int depth;
};

/// Returns false if the block's rows are in no group.
template <typename Element>
bool findTile(const Parameters &p, Tile<Element> &tile) {
  const auto *a = static_cast<const Element *>(p.a),
             *b = static_cast<const Element *>(p.b);
  auto *c = static_cast<Element *>(p.c);
  int column = getBlockIndex() % getTileCount(p.n) * kTileRows,
      rowTile = getBlockIndex() / getTileCount(p.n);
  int64_t k = p.k, n = p.n;
  if (p.contractsRows) {
    int group = rowTile / getTileCount(p.k),
        row = rowTile % getTileCount(p.k) * kTileRows;
    int begin = p.getBegin(group) / kValuesPerElement;
    auto getOperand = [&](const Element *x, int size, int first) {
      int64_t pitch = kIsFp8 ? p.rowCount / kValuesPerElement : size;
      return Operand<Element>{
          x + (kIsFp8 ? first * pitch + begin : begin * pitch + first), pitch,
          size - first, kIsFp8};
    };
    tile = {getOperand(a, p.k, row), getOperand(b, p.n, column),
            c + (group * k + row) * n + column,
            p.ends[group] / kValuesPerElement - begin};
    return true;
  }
  int row = rowTile * kTileRows, group = p.findGroup(row);
  if (group == p.groupCount)
    return false;
  k /= kValuesPerElement;
  bool isKMajor = kIsFp8 || p.isBTransposed;
  int64_t pitch = p.isBTransposed ? k : kIsFp8 ? p.groupCount * k : n;
  b += group * k * (kIsFp8 && !p.isBTransposed ? 1 : n) +
       column * (isKMajor ? pitch : 1);
  tile = {{a + row * k, k, kTileRows, true},
          {b, pitch, p.n - column, isKMajor},
          c + row * n + column,
          static_cast<int>(k)};
  return true;
}

//===----------------------------------------------------------------------===//
// Tensor cores
//===----------------------------------------------------------------------===//

/// Shared memory holds an operand as two boxes of 64 x 64 elements, in the
/// orientation that it has in global memory.
constexpr int kChunkSize = 8;

/// Swizzles the 16-byte chunks of a row, to avoid bank conflicts.
uint32_t getChunkAddress(uint32_t box, int row, int column) {
  return box + row * kBoxSize * 2 + ((column / kChunkSize) ^ (row % 8)) * 16;
}

template <bool IsKMajor>
void copyBoxes(uint32_t boxes, const Operand<uint16_t> &x, int firstK,
               int depth) {
  constexpr int kChunksPerRow = kBoxSize / kChunkSize,
                kRowStep = kThreadCount / kChunksPerRow;
  int column = getThreadIndex() % kChunksPerRow * kChunkSize;
#pragma unroll
  for (int index = 0; index < kTileRows / kRowStep; ++index) {
    int box = index * kRowStep / kBoxSize,
        row = index * kRowStep % kBoxSize + getThreadIndex() / kChunksPerRow;
    int outer = box * kBoxSize + (IsKMajor ? row : column),
        k = firstK + (IsKMajor ? column : row);
    bool isInBounds = outer < x.outerSize && k < depth;
    int64_t offset = IsKMajor ? outer * x.pitch + k : k * x.pitch + outer;
    issueAsyncCopy(getChunkAddress(boxes + box * kBoxBytes, row, column),
                   x.data + (isInBounds ? offset : 0), isInBounds);
  }
}

/// Loads the 16 x 16 elements at (`outer`, `k`) as the A fragment of an mma.
/// Registers 0 and 2, and 1 and 3, are also two B fragments.
template <bool IsKMajor>
void loadFragment(uint32_t (&fragment)[4], uint32_t boxes, int outer, int k) {
  int lane = getThreadIndex() % 32;
  uint32_t box = boxes + outer / kBoxSize * kBoxBytes;
  outer = outer % kBoxSize + lane / 8 % 2 * 8;
  k += lane / 16 * 8;
  if (IsKMajor)
    loadMatrices(fragment, getChunkAddress(box, outer + lane % 8, k));
  else
    loadMatricesTransposed(fragment, getChunkAddress(box, k + lane % 8, outer));
}

/// The fragments of FP8 values have the layout of 16-bit elements.
void multiplyFragments(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                       uint32_t b1) {
  if constexpr (kIsFp8)
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.f32." A_TYPE "." B_TYPE
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  else
    issueMma(c, a, b0, b1);
}

/// Each warp computes 64 x 32 elements. k and n are multiples of `kChunkSize`.
template <bool IsAKMajor, bool IsBKMajor>
void multiplyOnTensorCores(const Tile<uint16_t> &tile, int64_t resultPitch,
                           float scale) {
  int warp = getThreadIndex() / 32, lane = getThreadIndex() % 32;
  int firstRow = warp / 4 * 64, firstColumn = warp % 4 * 32;
  auto getStage = [](int firstK) {
    return getSharedBase() + firstK / kBoxSize % 2 * 4 * kBoxBytes;
  };
  auto copyStage = [&](int firstK) {
    if (firstK >= tile.depth)
      return;
    copyBoxes<IsAKMajor>(getStage(firstK), tile.a, firstK, tile.depth);
    copyBoxes<IsBKMajor>(getStage(firstK) + 2 * kBoxBytes, tile.b, firstK,
                         tile.depth);
  };
  float sums[4][4][4] = {};
  copyStage(0);
  for (int firstK = 0; firstK < tile.depth; firstK += kBoxSize) {
    waitForAsyncCopies();
    copyStage(firstK + kBoxSize);
#pragma unroll
    for (int k = 0; k < kBoxSize; k += 16) {
      uint32_t a[4], b[2][4];
#pragma unroll
      for (int j = 0; j < 2; ++j)
        loadFragment<IsBKMajor>(b[j], getStage(firstK) + 2 * kBoxBytes,
                                firstColumn + 16 * j, k);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        loadFragment<IsAKMajor>(a, getStage(firstK), firstRow + 16 * i, k);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          multiplyFragments(sums[i][j], a, b[j / 2][j % 2],
                            b[j / 2][j % 2 + 2]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i)
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      int row = firstRow + 8 * i + lane / 4,
          column = firstColumn + 8 * j + lane % 4 * 2, first = i % 2 * 2;
      if (row < tile.a.outerSize && column < tile.b.outerSize)
        *reinterpret_cast<uint32_t *>(tile.c + row * resultPitch + column) =
            packHalves<false>(scale * sums[i / 2][j][first],
                              scale * sums[i / 2][j][first + 1]);
    }
}

//===----------------------------------------------------------------------===//
// Any type and alignment
//===----------------------------------------------------------------------===//

float loadElement(const float &x) { return x; }
float loadElement(const uint16_t &x) { return convertHalfToFloat(x); }
void storeElement(float &x, float value) { x = value; }
void storeElement(uint16_t &x, float value) { x = packHalves<false>(value, 0); }

constexpr int kSliceDepth = 16, kSlicePitch = kTileRows + 1;

template <typename Element>
void copySlice(float *slice, const Operand<Element> &x, int firstK, int depth) {
  for (int index = getThreadIndex(); index < kSliceDepth * kTileRows;
       index += kThreadCount) {
    int outer = x.isKMajor ? index / kSliceDepth : index % kTileRows,
        k = firstK + (x.isKMajor ? index % kSliceDepth : index / kTileRows);
    slice[(k - firstK) * kSlicePitch + outer] =
        outer < x.outerSize && k < depth
            ? loadElement(x.data[x.isKMajor ? outer * x.pitch + k
                                            : k * x.pitch + outer])
            : 0;
  }
}

/// Each thread computes 8 x 8 elements, 16 apart.
template <typename Element>
void multiplyElements(const Parameters &p) {
  Tile<Element> tile{};
  if (!findTile(p, tile))
    return;
  auto *a = reinterpret_cast<float *>(sharedMemory);
  float *b = a + kSliceDepth * kSlicePitch;
  int firstRow = getThreadIndex() / 16, firstColumn = getThreadIndex() % 16;
  float sums[8][8] = {};
  for (int firstK = 0; firstK < tile.depth; firstK += kSliceDepth) {
    copySlice(a, tile.a, firstK, tile.depth);
    copySlice(b, tile.b, firstK, tile.depth);
    synchronizeBlock();
#pragma unroll 1
    for (int k = 0; k < kSliceDepth; ++k)
#pragma unroll
      for (int i = 0; i < 64; ++i)
        sums[i / 8][i % 8] += a[k * kSlicePitch + firstRow + i / 8 * 16] *
                              b[k * kSlicePitch + firstColumn + i % 8 * 16];
    synchronizeBlock();
  }
#pragma unroll
  for (int i = 0; i < 64; ++i)
    if (int row = firstRow + i / 8 * 16, column = firstColumn + i % 8 * 16;
        row < tile.a.outerSize && column < tile.b.outerSize)
      storeElement(tile.c[int64_t{row} * p.n + column], sums[i / 8][i % 8]);
}

} // namespace

#pragma clang force_cuda_host_device end

extern "C" __attribute__((global, launch_bounds(kThreadCount, 2))) void
multiplyAligned(Parameters p) {
  Tile<uint16_t> tile{};
  if (!findTile(p, tile))
    return;
  if (kIsFp8 || p.isBTransposed)
    multiplyOnTensorCores<true, true>(tile, p.n, kIsFp8 ? p.loadScale() : 1);
  else if (p.contractsRows)
    multiplyOnTensorCores<false, false>(tile, p.n, 1);
  else
    multiplyOnTensorCores<true, false>(tile, p.n, 1);
}

extern "C" __attribute__((global, launch_bounds(kThreadCount))) void
multiplyHalves(Parameters p) {
  if (!kIsFp8)
    multiplyElements<uint16_t>(p);
}

extern "C" __attribute__((global, launch_bounds(kThreadCount))) void
multiplyFloats(Parameters p) {
  if (!kIsFp8)
    multiplyElements<float>(p);
}

} // namespace meshwright::grouped::sm80
