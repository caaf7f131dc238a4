// Drives one rank. `train`, `evaluate`, `verify` and `Session` are loops over
// this class, so each safety check is implemented once.

#ifndef MESHWRIGHT_RUNTIME_SESSION_RANKSESSION_H
#define MESHWRIGHT_RUNTIME_SESSION_RANKSESSION_H

#include "runtime/Gather.h"
#include "runtime/io/Dataset.h"
#include "runtime/session/CheckpointWriter.h"
#include "runtime/session/InitialState.h"

namespace meshwright::runtime {

struct RankSessionOptions {
  ExecutorOptions executor;
  /// The data for `feedStep`, which must outlive the session. If it is null,
  /// the caller supplies the batches, and optionally the weights.
  const Dataset *dataset = nullptr;
  /// Options that must be equal on all ranks, such as the step count.
  std::vector<int64_t> jobSettings;
  /// The directory for `saveCheckpoint`, locked and checked at start-up. Empty
  /// if there is none.
  Path saveDirectory;
  bool overwrite = false;
};

struct StepMetrics : program::Report {
  ScalarOutputs outputs;
};

/// Methods are collective unless marked local. They throw `InputError`,
/// `NonFiniteError` and `SaveError` on all ranks together, and the session
/// stays usable. After any other exception it must be destroyed.
///
/// A failed training step changes no state, and neither do the steps enqueued
/// after it. Once its error has been thrown, the session continues from the
/// preceding step.
class RankSession {
public:
  /// Checks that the ranks agree on the job before it loads the program.
  RankSession(const program::Program &program, const Rank &rank,
              const InitialStateLoader &loader,
              const RankSessionOptions &options);

  Executor &getExecutor() { return *executor; }
  const program::Program &getProgram() const { return *program; }
  const Dataset &getDataset() const { return dataset.value(); }
  /// Local.
  Gatherer &getGatherer() {
    return gatherer ? *gatherer : gatherer.emplace(*executor);
  }
  /// Local. Returns the number of steps enqueued, including those of the loaded
  /// checkpoint.
  int64_t getStepCount() const { return stepCount; }

  /// Calls `function`, which must not communicate, and then checks that it
  /// succeeded on every rank, that no step is known to have failed, and that
  /// all ranks passed the same `operation` and `argumentChecksum`.
  void beginOperation(
      std::string_view operation, uint64_t argumentChecksum = 0,
      const std::function<void()> &function = [] {});

  /// Like `beginOperation`; `upload` writes the inputs of subsequent steps.
  void feedBatch(std::string_view operation, uint64_t batchChecksum,
                 const std::function<void()> &upload);
  /// Feeds the dataset's batch for `step`, counted from 0.
  void feedStep(int64_t step);

  /// Makes later steps run `next`. No step may be pending. If `hasSameLayout`,
  /// the state stays in place. Otherwise the tensors that both programs have
  /// are copied through host memory, and the other loaded programs are
  /// unloaded. Accumulated gradients wait in host memory while `next` does not
  /// accumulate; otherwise it must have their layout.
  void switchProgram(const program::Program &next, bool hasSameLayout);

  /// Local. Makes the next batch calibrate the FP8 scales, as the first does.
  void requestCalibration() { needsCalibration = true; }
  /// Derives the FP8 scales from the current batch, if that was requested.
  void calibrateScales();

  /// Enqueues a step, and may return before it finishes.
  void enqueueStep();
  /// The two halves of a step. Both are synchronous.
  void computeGradients();
  program::Report applyUpdate();
  /// Adds the gradients of the current batch to the accumulators, and returns
  /// its loss. If an index check fails, discards the accumulated gradients.
  float accumulateGradients();
  /// Enqueues a step that applies the accumulated gradients.
  void enqueueAccumulatedUpdate();
  /// Local.
  bool hasAccumulatedGradients() const { return isAccumulating; }
  /// Runs a program that `sharesWeights`, and returns its loss.
  float evaluateSharedWeights();
  /// Returns whether the current batch gives a finite loss and finite
  /// gradients.
  bool hasFiniteGradients();

  /// Local. Waits for the enqueued steps, and returns the metrics that no
  /// earlier call returned. If a step failed, its metrics are the last element.
  std::vector<StepMetrics> takeMetrics();
  /// Local. Throws the error of a step up to `step`, counted from 1, that is
  /// known to have failed.
  void throwIfStepFailed(int64_t step);
  /// Waits for the enqueued steps, and throws the error of one that failed.
  void finishSteps();

  /// Saves to the session's `saveDirectory`. If `inBackground`, the checkpoint
  /// is committed by `finishSave`, or by the first operation after all ranks
  /// have written their shards. The program must stay alive until then.
  void saveCheckpoint(bool inBackground);
  void saveCheckpoint(const Path &directory, bool overwrite, bool inBackground);
  /// Waits for a background save, if there is one, and commits it.
  void finishSave();
  /// Local.
  bool isSaving() const { return writer && writer->isSaving(); }

private:
  /// The layout of the first elements of the `kLossAndNormName` tensor.
  struct StepTotals {
    float loss = 0, squaredGradientNorm = 0;
    /// 1 + the index of the `IndexCheck` that failed, or 0.
    float error = 0;
  };

  struct StepFailure {
    /// Counted from 1.
    int64_t step;
    program::Report metrics;
    bool wasThrown = false;
  };

  void checkJobConsistency(const RankSessionOptions &options);
  void checkWeightsAreComplete(const HostState &state) const;
  void collectMetrics();
  StepFailure recoverFromFailure();
  [[noreturn]] void throwStepError(const StepFailure &failedStep) const;
  /// Runs the forward and backward passes, and reads `kLossAndNormName`.
  StepTotals computeTotals();
  void zeroAccumulators();
  void checkScheduleIsActive() const;
  void moveStateThroughHost(const program::Program &next);

  const program::Program *program;
  const Rank &rank;
  ExecutorOptions executorOptions;
  Transport &transport;
  std::optional<Dataset> dataset;
  /// Set while `saveDirectory` is, and else for the duration of a save.
  std::optional<CheckpointWriter> writer;
  bool hasSaveDirectory;
  std::optional<Executor> executor;
  std::optional<Gatherer> gatherer;

  int64_t stepCount = 0, collectedStepCount = 0;
  std::vector<StepMetrics> pendingMetrics;
  std::optional<StepFailure> failure;
  bool isAccumulating = false;
  /// Whether the FP8 scales may predate the weights.
  bool needsCalibration = true;
  /// The contents of `RankProgram::accumulators`, while the selected program
  /// does not have them.
  std::vector<std::vector<std::byte>> spilledAccumulators;
  /// Whether the loaded checkpoint is past the learning rate schedule's end.
  bool isScheduleFinished = false;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_SESSION_RANKSESSION_H
