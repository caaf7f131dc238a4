// The register fragments of tensor core operands and accumulators. Rows have
// HEAD_DIM columns, and are zero-padded beyond the problem's head dimension.

#ifndef MESHWRIGHT_KERNELS_ATTENTION_FRAGMENTS_H
#define MESHWRIGHT_KERNELS_ATTENTION_FRAGMENTS_H

#include "kernels/attention/Parameters.h"
#include "kernels/ptx/Sm80.h"

namespace meshwright::flash {

using namespace ptx;

constexpr int kHeadDim = HEAD_DIM;

inline int min(int a, int b) { return a < b ? a : b; }

inline int getLaneIndex() { return getThreadIndex() % 32; }
/// In each 16x8 fragment, a lane holds two adjacent columns of this row and of
/// the row 8 below it. The parameter `half`, 0 or 1, selects between the two
/// rows.
inline int getLaneRow() { return getLaneIndex() / 4; }
inline int getLaneColumn() { return getLaneIndex() % 4 * 2; }

/// Calls `body(i)` in a fully unrolled loop, since register arrays need
/// constant indices.
template <int Count>
void unrollLoop(auto body) {
#pragma unroll
  for (int i = 0; i < Count; ++i)
    body(i);
}

/// Reduces `x` over the four lanes that share a row.
inline float reduceRow(float x, auto combine) {
  x = combine(x, shuffleXor(x, 1));
  return combine(x, shuffleXor(x, 2));
}
inline float sumRow(float x) {
  return reduceRow(x, [](float a, float b) { return a + b; });
}

/// A warp's 16 rows in half precision, as the A operand of an MMA.
template <int Columns>
struct OperandFragment {
  uint32_t registers[Columns / 16][4];
};

/// A warp's 16 rows of an f32 MMA accumulator.
template <int Columns>
struct Accumulator {
  float registers[Columns / 8][4] = {};

  /// Calls `visit(element, half, column)`. The element's row is `getLaneRow() +
  /// 8 * half`, and its column is `getLaneColumn() + column`.
  void forEach(auto visit) {
    unrollLoop<Columns / 2>([&](int i) {
      visit(registers[i / 4][i % 4], i / 2 % 2, i / 4 * 8 + i % 2);
    });
  }
  float &at(int half, int column) {
    return registers[column / 8][2 * half + column % 2];
  }
  template <bool AppliesRelu = false>
  uint32_t getPackedPair(int half, int column) {
    return packHalves<AppliesRelu>(at(half, column), at(half, column + 1));
  }

  template <bool AppliesRelu = false>
  OperandFragment<Columns> roundToHalf() {
    OperandFragment<Columns> rounded;
    unrollLoop<Columns / 4>([&](int i) {
      rounded.registers[i / 4][i % 4] =
          getPackedPair<AppliesRelu>(i % 2, i / 2 * 8);
    });
    return rounded;
  }
};

/// Computes the dot product of each row of `a` with the same row of `b`, as the
/// diagonal of an MMA.
inline void computeRowDots(const OperandFragment<kHeadDim> &a,
                           const OperandFragment<kHeadDim> &b,
                           float (&dots)[2]) {
  unrollLoop<2>([&](int half) {
    float mmaResult[4] = {};
    unrollLoop<kHeadDim / 16>([&](int blockK) {
      issueMma(mmaResult, a.registers[blockK], b.registers[blockK][half],
               b.registers[blockK][half + 2]);
    });
    int offset = getLaneRow() - getLaneColumn();
    dots[half] = sumRow(offset == 0   ? mmaResult[2 * half]
                        : offset == 1 ? mmaResult[2 * half + 1]
                                      : 0);
  });
}

} // namespace meshwright::flash

#endif // MESHWRIGHT_KERNELS_ATTENTION_FRAGMENTS_H
