// The state of delayed scaling: the range of each FP8 tensor, the scale derived
// from it, and the largest magnitude that the current step has recorded.
// docs/design/fp8.md gives the rules.

#ifndef MESHWRIGHT_PASSES_LOWER_FP8SCALES_H
#define MESHWRIGHT_PASSES_LOWER_FP8SCALES_H

#include "dialects/exec/Fp8.h"
#include "passes/lower/RankClass.h"
#include "passes/precision/Fp8.h"
#include "passes/strategy/Settings.h"

namespace meshwright {

struct Fp8Policy;

class Fp8Scales {
public:
  /// Creates the buffers. `slotCounts` is empty if no layer computes in FP8,
  /// and no other function may then be called.
  Fp8Scales(RankClass &ranks, const Settings &settings, const dist::Mesh &world,
            ArrayRef<int64_t> slotCounts);

  explicit operator bool() const { return slotCount > 0; }
  exec::Fp8Slot getSlot(int64_t index) const;

  void emitInitialization();
  /// Derives the scales from ranges that the host may have written. The weights
  /// must then be quantized again, in a later fragment.
  void refreshScales();
  void beginStep();
  /// Reduces the recorded maxima over all ranks, and returns the `Fp8Status`.
  /// If `bindsTensor`, the host can read both.
  Array reduceMaxima(bool bindsTensor);
  /// Sets the scales with which a later fragment quantizes the updated weights.
  void updateWeightScales(const Array &status);
  /// Sets the other scales for the next step, if `succeeded`.
  void updateActivationScales(const Array &succeeded);

private:
  int64_t getFirstSlot(Fp8SlotKind kind) const;
  Array isOfKind(Fp8SlotKind kind);
  /// Returns an array with `field` of each slot's kind.
  Array tabulateBySlot(double Fp8Policy::*field);
  Array computeScales();
  void writeScales();
  void fillWithZeros(mlir::Value buffer);

  RankClass &ranks;
  exec::Builder &builder;
  const dist::Mesh &world;
  ArrayRef<int64_t> slotCounts;
  int64_t slotCount;
  bool accumulates;
  /// Each has an entry for every slot. The maxima of the weights outlive a
  /// step, since the update records them.
  mlir::Value ranges, scales, activationMaxima, weightMaxima;
  /// One value in [0, 1), which dithers the scales of the trained weights.
  mlir::Value phase;
  Array maxima;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_LOWER_FP8SCALES_H
