// The step counter, and the loss, scalar outputs and index errors that a step
// accumulates.

#ifndef MESHWRIGHT_PASSES_LOWER_STEPSTATISTICS_H
#define MESHWRIGHT_PASSES_LOWER_STEPSTATISTICS_H

#include "passes/lower/RankClass.h"
#include "passes/strategy/Settings.h"

#include <map>

namespace meshwright {

class StepStatistics {
public:
  /// Creates the buffers. `checksIndices` tells whether any rank has an index
  /// check, and `outputShapes` has the outputs of all ranks.
  StepStatistics(RankClass &ranks, const Settings &settings,
                 const dist::Mesh &world, bool checksIndices,
                 const std::map<StringRef, Shape> &outputShapes);

  /// Emits the initial value of the step counter.
  void emitInitialization();
  /// Returns the counter from which random numbers are derived. It differs
  /// between steps, and between the accumulated batches of a step.
  Array readRandomCounter();
  /// Needs `Settings::accumulate`.
  Array readLossWeight() { return builder.readScalar(lossWeight); }

  void beginStep();
  /// Adds the rank's part of one micro-batch's loss.
  void addLoss(const Array &localLoss);
  /// Likewise for the output `name`.
  void addOutput(StringRef name, const Array &localValue);
  /// Records a failure of index check `checkId` if `isValid` has a false
  /// element.
  void addIndexCheck(const Array &isValid, int64_t checkId);
  /// Reduces the loss, the outputs, the index errors and the gradients of
  /// `trainedBuckets` over all ranks.
  void reduceTotals(mlir::ValueRange trainedBuckets);

  /// Adds the reduced totals of a batch to their accumulators. Returns whether
  /// the batch has a finite loss and valid indices.
  Array accumulateTotals();
  /// Replaces the totals with the accumulated ones, and reduces the accumulated
  /// gradients of `trainedBuckets`.
  void reduceAccumulatedTotals(mlir::ValueRange trainedBuckets);

  /// Emits `exec.optimizer_step`, with no loss scaling and no clipping. Returns
  /// whether it succeeded. It applies no update if there is an `fp8Status`
  /// other than `InRange`.
  Array emitOptimizerStep(mlir::ValueRange trainedBuckets,
                          const Array &fp8Status);

private:
  Array getTotal(int64_t index) { return slice(totals, 0, index, index + 1); }
  mlir::Value createAccumulator(int64_t size, mlir::Type type);
  void recordOutputs();

  RankClass &ranks;
  exec::Builder &builder;
  const dist::Mesh &world;
  mlir::Value stepCounter;
  /// Only with several micro-batches; otherwise `loss` holds the local loss.
  mlir::Value lossAccumulator;
  /// The highest `Report::error` among this rank's failed index checks.
  mlir::Value indexError;
  std::map<StringRef, mlir::Value> localOutputs;
  Array loss;
  /// The loss, the squared gradient norm, and the index error if there is one.
  Array totals;
  Array outputs;
  /// Only with `Settings::accumulate`: the input, and the values over all
  /// batches of an update.
  mlir::Value lossWeight, weightedLoss, weightedOutputs, maxIndexError,
      batchCount;
};

/// Writes `entry` to the row for `step` of `ring`, which has
/// `program::kMetricsRingSize` rows, if `condition` is true.
void writeRingEntry(mlir::Value ring, const Array &entry, const Array &step,
                    const Array &condition);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_LOWER_STEPSTATISTICS_H
