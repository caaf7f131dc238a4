// Applies the soft cap and the bias, in the kernels that are compiled with
// MODIFIES_SCORES. In the others, this code compiles to nothing.

#ifndef MESHWRIGHT_KERNELS_ATTENTION_SCOREMODIFIERS_H
#define MESHWRIGHT_KERNELS_ATTENTION_SCOREMODIFIERS_H

#include "kernels/attention/OnlineSoftmax.h"

namespace meshwright::flash {

constexpr bool kModifiesScores = MODIFIES_SCORES;

/// A warp's 16 rows of scores. They are queries unless `AreRowsKeys`.
template <int Columns, bool AreRowsKeys>
class ScoreModifier {
public:
  /// A smaller finite bias is raised to this, so that the log-sum-exp of a row
  /// in which all keys have it keeps the precision of the scores.
  static constexpr float kMinBias = -16384;

  /// `laneRow` is the first row of this lane.
  ScoreModifier(const CommonParameters &p, int sample, int head, int laneRow,
                int firstColumn)
      : p(p), sample(sample), head(head), laneRow(laneRow),
        laneColumn(firstColumn + getLaneColumn()) {}

  /// `scores` are not yet multiplied by the scale, and stay in those units.
  void modifyScores(Accumulator<Columns> &scores) {
    if (!kModifiesScores)
      return;
    if (p.softCap > 0) {
      float bound = p.softCap * reciprocal(p.scale),
            exponentScale = 2 * kLog2e * reciprocal(bound);
      scores.forEach([&](float &x, int half, int column) {
        float &tanh = tanhs.at(half, column);
        tanh = 1 - 2 * reciprocal(exp2(x * exponentScale) + 1);
        x = bound * tanh;
      });
    }
    if (p.bias.start)
      scores.forEach([&](float &x, int half, int column) {
        auto [query, key] = getPosition(half, column);
        float bias = convertHalfToFloat(p.bias.getRowPointer(
            sample, head,
            min(query, p.queryLength - 1))[min(key, p.keyLength - 1)]);
        x += (bias < kMinBias && bias != kMaskedScore ? kMinBias : bias) *
             reciprocal(p.scale);
      });
  }

  /// Stores the gradients of the modified scores, times `factor`.
  void storeBiasGradient(Accumulator<Columns> &gradients, float factor) const {
    if (kModifiesScores && p.biasGradient.start)
      gradients.forEach([&](float &x, int half, int column) {
        if (auto [query, key] = getPosition(half, column);
            query < p.queryLength && key < p.keyLength)
          p.biasGradient.getRowPointer(sample, head, query)[key] =
              static_cast<uint16_t>(packHalves<false>(x * factor, 0));
      });
  }

  /// Converts the gradients of the modified scores to those of the originals.
  void applyChainRule(Accumulator<Columns> &gradients) {
    if (kModifiesScores && p.softCap > 0)
      gradients.forEach([&](float &x, int half, int column) {
        x *= 1 - tanhs.at(half, column) * tanhs.at(half, column);
      });
  }

private:
  struct Position {
    int query, key;
  };
  Position getPosition(int half, int column) const {
    int row = laneRow + 8 * half;
    return AreRowsKeys ? Position{laneColumn + column, row}
                       : Position{row, laneColumn + column};
  }

  const CommonParameters &p;
  int sample, head, laneRow, laneColumn;
  Accumulator<Columns> tanhs;
};

} // namespace meshwright::flash

#endif // MESHWRIGHT_KERNELS_ATTENTION_SCOREMODIFIERS_H
