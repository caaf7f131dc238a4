// FlashAttention's online softmax. Scores are scaled by log2(e), so that the
// exponential is `exp2`.

#ifndef MESHWRIGHT_KERNELS_ATTENTION_ONLINESOFTMAX_H
#define MESHWRIGHT_KERNELS_ATTENTION_ONLINESOFTMAX_H

#include "kernels/attention/Fragments.h"

namespace meshwright::flash {

constexpr float kLog2e = 1.4426950408889634F, kMaskedScore = -__builtin_inff();

inline float max(float a, float b) { return __builtin_fmaxf(a, b); }

/// The softmax state of a lane's two rows, updated one block of keys at a time.
struct OnlineSoftmax {
  /// A row's offset, the running maximum, is only updated when a score exceeds
  /// it by more than this. That avoids most rescaling.
  static constexpr float kRescaleThreshold = 8;

  /// Replaces `scores`, from which `offsets` are already subtracted, with
  /// unnormalized probabilities. Returns whether an offset changed, in which
  /// case the caller must `rescale` its output accumulator.
  bool update(auto &scores) {
    float offsetChanges[2] = {kMaskedScore, kMaskedScore};
    scores.forEach([&](float &x, int half, int) {
      offsetChanges[half] = max(offsetChanges[half], x);
    });
    bool needsRescale = voteAny(offsetChanges[0] > thresholds[0] ||
                                offsetChanges[1] > thresholds[1]);
    if (needsRescale) {
      unrollLoop<2>([&](int half) {
        float rowMax = reduceRow(offsetChanges[half], max);
        bool exceedsThreshold = rowMax > thresholds[half];
        offsetChanges[half] = exceedsThreshold ? rowMax : 0;
        thresholds[half] =
            exceedsThreshold ? kRescaleThreshold : thresholds[half];
        // Only the first update can lower the offset, when the sums are still
        // zero.
        rescaleFactors[half] = exp2(-max(offsetChanges[half], 0));
        rowSums[half] *= rescaleFactors[half];
        offsets[half] += offsetChanges[half];
      });
      scores.forEach(
          [&](float &x, int half, int) { x -= offsetChanges[half]; });
    }
    scores.forEach(
        [&](float &x, int half, int) { rowSums[half] += x = exp2(x); });
    return needsRescale;
  }

  void rescale(Accumulator<kHeadDim> &accumulator) const {
    accumulator.forEach(
        [&](float &x, int half, int) { x *= rescaleFactors[half]; });
  }

  struct Result {
    /// The normalization factor of the row, and its log-sum-exp.
    float factor, logSumExp;
  };
  /// Returns zeros for a fully masked row.
  Result finalizeRow(int half) const {
    float rowSum = sumRow(rowSums[half]);
    return rowSum == 0 ? Result{}
                       : Result{reciprocal(rowSum),
                                (offsets[half] + log2(rowSum)) * (1 / kLog2e)};
  }

  float offsets[2] = {}, rescaleFactors[2] = {}, rowSums[2] = {},
        thresholds[2] = {kMaskedScore, kMaskedScore};
};

} // namespace meshwright::flash

#endif // MESHWRIGHT_KERNELS_ATTENTION_ONLINESOFTMAX_H
