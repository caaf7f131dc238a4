// The private state of a `Session`: its programs, and a `RankSession` for each
// local rank.

#ifndef MESHWRIGHT_RUNTIME_SESSION_SESSIONSTATE_H
#define MESHWRIGHT_RUNTIME_SESSION_SESSIONSTATE_H

#include "runtime/Session.h"
#include "runtime/ranks/RankThreadPool.h"
#include "runtime/session/ProgramCache.h"
#include "runtime/session/RankSession.h"

#include <exception>
#include <thread>

namespace meshwright::runtime {

/// Collective. Returns the unsharded tensor, converted to `description.type`,
/// on rank 0, and on all ranks if `broadcasts`.
std::vector<std::byte> readTensor(RankSession &session,
                                  const program::Tensor &description,
                                  bool broadcasts);

struct Session::State {
  State(const Path &path, Seconds timeout)
      : firstProgram(programs.findOrRead(path)), trainingProgram(firstProgram),
        activeProgram(firstProgram),
        threadPool(checkMode(*firstProgram, path, /*evaluates=*/false),
                   timeout),
        ranks(threadPool.size()) {
    programs.markUsed(firstProgram);
  }

  static RankSessionOptions getRankSessionOptions() {
    return {.executor = {.switchesPrograms = true}};
  }

  /// Returns `cached.program`. Throws an `InputError` for `path` unless its
  /// mode is `evaluates`.
  static const program::Program &checkMode(const CachedProgram &cached,
                                           const Path &path, bool evaluates);

  /// Collective. Selects the program in `path` for evaluation if `evaluates`,
  /// and else for training, and writes its `constants`.
  void selectProgram(const Path &path, bool evaluates,
                     const TensorViews &constants);

  /// Collective. Makes `RankState::training` run `program`, which is
  /// `trainingProgram` or a sharing `evaluationProgram`.
  void activateProgram(const ProgramHandle &program);
  /// Like `runOnLocalRanks`, with the training program active.
  void runTrainingProgram(auto &&function) {
    activateProgram(trainingProgram);
    runOnLocalRanks(function);
  }
  /// Throws an `InputError` unless the training program's `accumulates` is
  /// `expected`.
  void checkAccumulates(bool expected) const;
  /// Waits for `step`, counted from 1.
  const StepMetrics &getStepMetrics(int64_t step);

  struct RankState {
    /// `evaluation` is only for evaluators that do not share the weights.
    std::optional<RankSession> training, evaluation;
    /// `training` runs either the training program or a sharing evaluator.
    /// These are the shards of the other one's constants.
    std::vector<std::pair<Shard, std::vector<std::byte>>> inactiveConstants;
  };

  /// Calls `function` on every local rank. Any exception is fatal to the
  /// session.
  void runUnrecoverable(auto &&function) {
    threadPool.runOnLocalRanks([&](const Rank &rank) {
      function(ranks[rank.getIndex() - threadPool.getFirstRank()], rank);
    });
  }

  /// Calls `function` on every local rank. The session stays usable after the
  /// recoverable errors of `RankSession`.
  void runOnLocalRanks(auto &&function) {
    std::exception_ptr error;
    runUnrecoverable([&](RankState &rank, const Rank &) {
      auto storeError = [&] {
        if (&rank == &ranks.front())
          error = std::current_exception();
      };
      try {
        function(rank);
      } catch (const InputError &) {
        storeError();
      } catch (const NonFiniteError &) {
        storeError();
      } catch (const SaveError &) {
        storeError();
      }
    });
    if (error)
      std::rethrow_exception(error);
  }

  /// Returns the training session of the rank that runs on the caller's thread.
  RankSession &getFirstSession() { return *ranks.front().training; }
  bool hasOtherProcesses() const {
    return threadPool.size() < firstProgram->program.rankCount;
  }

  /// Waits for the steps of `rank`. Stores their metrics if it is the first
  /// local rank.
  void collectMetrics(RankState &rank);

  /// Like `RankSession::beginOperation`, but first waits for the enqueued
  /// steps, and therefore throws the error of any earlier step.
  void beginBlockingCall(
      RankState &rank, std::string_view operation,
      uint64_t argumentChecksum = 0,
      const std::function<void()> &function = [] {});

  std::vector<program::Tensor> listTensors(program::Role role);

  std::thread::id ownerThread = std::this_thread::get_id();
  ProgramCache programs;
  /// `evaluationProgram` is null until `loadEvaluator` is called.
  ProgramHandle firstProgram, trainingProgram, evaluationProgram;
  /// The program that `RankState::training` runs, the last one that accumulated
  /// gradients, and the last one that was saved.
  ProgramHandle activeProgram, accumulatingProgram, savedProgram;
  RankThreadPool threadPool;
  std::vector<RankState> ranks;

  int64_t firstStep = 0;
  /// The metrics of the successful steps after `firstStep`.
  std::vector<StepMetrics> stepMetrics;
  /// Indices of the evaluator's weights that are copied from the training
  /// program.
  std::vector<int32_t> sharedWeights;
  bool areEvaluatorWeightsCurrent = false, hasGradients = false,
       hasOutputs = false;

private:
  /// Collective. Switches `RankState::training` to `next`, and swaps the
  /// constants if the mode changes.
  void switchActiveProgram(const ProgramHandle &next);
  void switchCopyingEvaluator(const ProgramHandle &next);
  /// The program that `RankState::evaluation` runs.
  ProgramHandle copyingEvaluator;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_SESSION_SESSIONSTATE_H
