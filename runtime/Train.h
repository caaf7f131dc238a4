// Runs complete training and evaluation jobs.

#ifndef MESHWRIGHT_RUNTIME_TRAIN_H
#define MESHWRIGHT_RUNTIME_TRAIN_H

#include "runtime/Executor.h"
#include "runtime/ScalarOutputs.h"
#include "runtime/io/Dataset.h"

#include <atomic>

namespace meshwright::runtime {

/// The options that `train`, `evaluate` and `verify` share.
struct RunOptions {
  int64_t steps = 1;
  DataOptions data;
  /// The checkpoint or weights to load; see `SavedTensors`. Empty to load
  /// nothing.
  Path load;
  Seconds timeout = kDefaultTimeout;
  ExecutorOptions executor;
};

struct Progress {
  /// Counted from 1, including the steps of a resumed checkpoint.
  int64_t step, lastStep;
  program::Report report;
  /// The mean duration of the steps in this step's enqueue batch.
  double stepSeconds;
  ScalarOutputs outputs;
};

/// Called on rank 0, possibly in a forked process. If it throws, a training run
/// stops and saves before the exception propagates.
using StepObserver = std::function<void(const Progress &)>;

/// Compiles the model of a run for packed batches.
struct PackedCompiler {
  /// The argument of `PackingSelector`.
  std::string description;
  /// Each rank calls it, possibly concurrently.
  std::function<program::Program(const program::PackingSize &)> compileProgram;
};

struct TrainOptions : RunOptions {
  /// If set, and if it pays for the first batch, only live tokens are computed.
  std::optional<PackedCompiler> packedCompiler;
  /// The checkpoint directory. If it equals `load`, it need not exist, and
  /// `steps` includes the steps already in the checkpoint, so the same options
  /// start and resume a run.
  Path save;
  /// Allows replacing a checkpoint in `save` that this run has not fully
  /// loaded.
  bool overwrite = false;
  int64_t saveEvery = 0;
  /// The output file for a trace of the last steps. Empty to disable tracing.
  Path trace;
  /// When it is set on any rank, all ranks stop at the same step and save. For
  /// forked ranks it must be in shared memory.
  const std::atomic<bool> *stop = nullptr;
  StepObserver onStep;
};

struct TrainSummary {
  int64_t stepsRun = 0;
  /// Includes the steps of the loaded checkpoint.
  int64_t totalSteps = 0;
  bool stopped = false;
  /// The median excludes the first step, unless only one step ran.
  double medianStepSeconds = 0, firstStepSeconds = 0;
  /// Maximum over ranks.
  int64_t peakBytes = 0, arenaBytes = 0, hostBytes = 0;
};

/// Trains `program`, starting the ranks as `runOnRanks` does. Throws
/// `InputError` or `RunError`. If a batch or a step fails, first saves the last
/// successful step.
TrainSummary train(const program::Program &program,
                   const TrainOptions &options);

struct EvaluateOptions : RunOptions {
  /// Ignores `steps`, and evaluates every sample once.
  bool fullEpoch = false;
  /// A safetensors file for the outputs of all steps, concatenated along
  /// dimension 0. Empty to discard them.
  Path output;
  StepObserver onStep;
};

/// Returns the mean of the steps' losses, weighted by their sample counts.
double evaluate(const program::Program &program,
                const EvaluateOptions &options);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_TRAIN_H
