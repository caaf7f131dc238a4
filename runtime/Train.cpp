// Implements `train`: the step loop, periodic saves, and recovery from failed
// steps.

#include "runtime/Train.h"

#include "runtime/io/Trace.h"
#include "runtime/session/OutputPath.h"
#include "runtime/session/PackedFeeder.h"
#include "support/Format.h"

#include <cmath>

using namespace meshwright::program;

namespace meshwright::runtime {
namespace {

constexpr int64_t kTracedStepCount = 3;

/// A ring buffer of recent step durations, which bounds the memory of a long
/// run.
class StepTimes {
public:
  void addSteps(double seconds, int64_t stepCount) {
    for (int64_t i = 0; i < stepCount; ++i)
      recentSeconds[count++ % recentSeconds.size()] = seconds;
  }

  std::optional<double> computeMedian() {
    size_t size = std::min(count, recentSeconds.size());
    if (size == 0)
      return std::nullopt;
    std::span times(recentSeconds.data(), size);
    std::ranges::sort(times);
    return (times[(size - 1) / 2] + times[size / 2]) / 2;
  }

private:
  std::vector<double> recentSeconds = std::vector<double>(4096);
  size_t count = 0;
};

bool resumesInPlace(const TrainOptions &options) {
  auto normalizePath = [](const Path &path) {
    return std::filesystem::weakly_canonical(std::filesystem::absolute(path)) /
           "";
  };
  return !options.save.empty() && !options.load.empty() &&
         normalizePath(options.save) == normalizePath(options.load);
}

/// The host enqueues a batch of steps before it reads their metrics, so the GPU
/// does not idle between the steps of an enqueue batch.
class TrainingLoop {
public:
  /// `feeder` is null unless batches are packed.
  TrainingLoop(RankSession &session, PackedFeeder *feeder,
               const TrainOptions &options, bool hasCheckpoint)
      : session(session), feeder(feeder),
        transport(session.getExecutor().getTransport()), options(options),
        firstStep(session.getStepCount()),
        lastStep(resumesInPlace(options) ? options.steps
                                         : firstStep + options.steps),
        traceStep(options.trace.empty()
                      ? lastStep
                      : std::max(firstStep, lastStep - kTracedStepCount)) {
    if (hasCheckpoint)
      savedStep = firstStep;
  }

  TrainSummary runTraining() {
    try {
      runSteps();
    } catch (const InputError &error) {
      throw InputError(error.what() +
                       saveAfterError(/*mayHaveDiverged=*/false));
    } catch (const NonFiniteError &error) {
      throw NonFiniteError(error.what() +
                           saveAfterError(/*mayHaveDiverged=*/true));
    }
    saveIfChanged();
    if (!options.trace.empty())
      writeTrace();
    TrainSummary summary = buildSummary();
    if (observerError)
      std::rethrow_exception(observerError);
    return summary;
  }

private:
  int64_t getStep() const { return session.getStepCount(); }

  /// See `PackedFeeder::feedStep`.
  bool feedStep(int64_t step, bool maySwitch) {
    if (feeder)
      return feeder->feedStep(session, step, maySwitch);
    session.feedStep(step);
    return true;
  }

  /// A trace covers one program, so a switch starts it again.
  void beginTraceIfNeeded() {
    if (getStep() < traceStep || tracedProgram == &session.getProgram())
      return;
    tracedProgram = &session.getProgram();
    session.getExecutor().getBackend().beginTrace();
  }

  void runSteps() {
    // The barrier keeps other ranks' start-up time out of the first step's
    // duration.
    transport.barrier("start-up");
    while (getStep() < lastStep && enqueueBatchSize > 0) {
      runEnqueueBatch();
      if (options.saveEvery > 0 && getStep() % options.saveEvery == 0)
        saveIfChanged(/*inBackground=*/true);
    }
  }

  void runEnqueueBatch() {
    int64_t begin = getStep();
    int64_t end = std::min(begin + enqueueBatchSize,
                           begin < traceStep ? traceStep : lastStep);
    if (options.saveEvery > 0)
      end = std::min(end, (begin / options.saveEvery + 1) * options.saveEvery);

    Clock::time_point start = Clock::now();
    std::exception_ptr batchError;
    try {
      while (getStep() < end &&
             feedStep(getStep(), /*maySwitch=*/getStep() == begin)) {
        beginTraceIfNeeded();
        session.enqueueStep();
      }
    } catch (const InputError &) {
      batchError = std::current_exception();
    }
    agreeOnEnqueueBatchSize();
    std::vector<StepMetrics> stepMetrics = session.takeMetrics();
    stepSeconds = Seconds(Clock::now() - start).count() /
                  static_cast<double>(std::max<int64_t>(1, getStep() - begin));
    if (begin == firstStep)
      firstStepSeconds = stepSeconds;
    else
      times.addSteps(stepSeconds, getStep() - begin);

    for (const StepMetrics &metrics : stepMetrics)
      notifyObserver(
          {++begin, lastStep, metrics, stepSeconds, metrics.outputs});
    session.finishSteps();
    if (batchError)
      std::rethrow_exception(batchError);
  }

  /// Collective. Sets `enqueueBatchSize` low enough for timely progress output
  /// and stop requests. A size of 0 stops the run.
  void agreeOnEnqueueBatchSize() {
    constexpr double kEnqueueBatchSeconds = 0.1;
    auto requestedStepCount = static_cast<int64_t>(std::clamp(
        kEnqueueBatchSeconds / stepSeconds, 1.0, double{kMetricsRingSize}));
    if (observerError || (options.stop && *options.stop) || hasLauncherExited())
      requestedStepCount = 0;
    enqueueBatchSize = std::ranges::min(
        transport.allGather(requestedStepCount, "agreeing on the next steps"));
  }

  void notifyObserver(const Progress &progress) {
    if (transport.getRank() != 0 || !options.onStep || observerError)
      return;
    try {
      options.onStep(progress);
    } catch (...) {
      observerError = std::current_exception();
    }
  }

  void saveIfChanged(bool inBackground = false) {
    session.finishSave();
    if (options.save.empty() || savedStep == getStep())
      return;
    session.saveCheckpoint(inBackground);
    savedStep = getStep();
  }

  /// Returns whether the weights also give non-finite values on the previous
  /// batch. If so, they must not replace a checkpoint; if not, the failed
  /// step's batch caused the error.
  bool hasDiverged() {
    feedStep(getStep() - 1, /*maySwitch=*/true);
    return !session.hasFiniteGradients();
  }

  /// Saves the last successful step. Returns a suffix for the error message.
  std::string saveAfterError(bool mayHaveDiverged) {
    try {
      session.finishSave();
    } catch (const SaveError &error) {
      return std::format("; saving failed: {}", error.what());
    }
    std::string suffix;
    if (!options.save.empty() && getStep() > savedStep.value_or(firstStep)) {
      try {
        if (!mayHaveDiverged || !hasDiverged()) {
          saveIfChanged();
          return std::format("; saved step {} to \"{}\"", getStep(),
                             options.save.native());
        }
        suffix = "; the weights have diverged, and were not saved";
      } catch (const InputError &error) {
        suffix = std::format("; saving failed: {}", error.what());
      } catch (const SaveError &error) {
        suffix = std::format("; saving failed: {}", error.what());
      }
    }
    if (savedStep)
      suffix += std::format("; \"{}\" still holds step {}",
                            options.save.native(), *savedStep);
    return suffix;
  }

  void writeTrace() {
    Executor &executor = session.getExecutor();
    auto events = transport.gatherLists(executor.getBackend().endTrace(),
                                        "gathering the trace");
    if (transport.getRank() == 0)
      replaceFile(options.trace, formatTrace(executor.getProgram(), events));
  }

  TrainSummary buildSummary() {
    Executor &executor = session.getExecutor();
    TrainSummary summary{getStep() - firstStep, getStep(), getStep() < lastStep,
                         times.computeMedian().value_or(firstStepSeconds),
                         firstStepSeconds};
    std::vector<int64_t> workspaceBytesByRank = transport.allGather(
        executor.getBackend().getWorkspaceBytes(), "finishing");
    for (const Program *program :
         feeder ? feeder->listPrograms() : std::vector{&executor.getProgram()})
      for (const RankProgram &rankProgram : program->rankPrograms) {
        summary.arenaBytes =
            std::max(summary.arenaBytes, rankProgram.deviceArenaBytes);
        summary.hostBytes =
            std::max(summary.hostBytes, rankProgram.hostArenaBytes);
        for (int32_t rank : rankProgram.ranks)
          summary.peakBytes =
              std::max(summary.peakBytes, rankProgram.deviceArenaBytes +
                                              workspaceBytesByRank[rank]);
      }
    transport.broadcast(asMutableBytes(summary), "finishing");
    return summary;
  }

  RankSession &session;
  PackedFeeder *feeder;
  Transport &transport;
  const TrainOptions &options;

  // Step counts, in the same units as `kStepCounterName`.
  int64_t firstStep, lastStep, traceStep;
  std::optional<int64_t> savedStep;
  const Program *tracedProgram = nullptr;

  int64_t enqueueBatchSize = 1;
  std::exception_ptr observerError;
  double stepSeconds = INFINITY, firstStepSeconds = 0;
  StepTimes times;
};

} // namespace

TrainSummary train(const Program &program, const TrainOptions &options) {
  if (program.isEvaluation)
    throwInputError(kNoLocation, "the program was compiled to evaluate, and "
                                 "cannot train; compile it without --evaluate");
  Dataset dataset(program, options.data);
  InitialStateLoader::Options loaderOptions{
      .path = options.load,
      .isOptional = resumesInPlace(options),
      .keepsUnusedWeights = !options.save.empty()};
  InitialStateLoader loader(program, loaderOptions);
  checkOutputPath(options.trace, dataset, loader);
  RankSessionOptions sessionOptions{options.executor,
                                    &dataset,
                                    {options.steps, options.saveEvery,
                                     resumesInPlace(options),
                                     options.trace.empty()},
                                    options.save,
                                    options.overwrite};
  sessionOptions.executor.enableTracing = !options.trace.empty();
  bool packsBatches =
      options.packedCompiler &&
      PackedFeeder::paysOff(program, *options.packedCompiler, dataset);
  sessionOptions.executor.switchesPrograms |= packsBatches;
  ProcessShared<TrainSummary> summary;
  runOnRanks(program, options.timeout, [&](const Rank &rank) {
    std::optional<PackedFeeder> feeder;
    const Program *firstProgram = &program;
    if (packsBatches)
      firstProgram = &feeder
                          .emplace(program, *options.packedCompiler,
                                   !options.trace.empty())
                          .selectProgram(dataset, 0);
    InitialStateLoader packedLoader(*firstProgram, loaderOptions);
    const InitialStateLoader &rankLoader = feeder ? packedLoader : loader;
    RankSession session(*firstProgram, rank, rankLoader, sessionOptions);
    TrainSummary result =
        TrainingLoop(session, feeder ? &*feeder : nullptr, options,
                     resumesInPlace(options) && rankLoader.openSavedTensors())
            .runTraining();
    if (rank.returnsResult)
      *summary = result;
  });
  return *summary;
}

} // namespace meshwright::runtime
