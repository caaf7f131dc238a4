// Switches a `Session` between programs that share its state.

#include "runtime/session/SessionState.h"
#include "runtime/session/StateLayout.h"
#include "runtime/session/TensorViews.h"
#include "support/Format.h"

#include <algorithm>
#include <ranges>
#include <utility>

using namespace meshwright::program;

namespace meshwright::runtime {

static std::string_view getDeviceName(Device device) {
  switch (device) {
  case Device::Cpu:
    return "cpu";
  case Device::Cuda:
    return "cuda";
  }
  std::unreachable();
}

static void checkSameJob(const Program &program, const Program &first,
                         const Path &path) {
  if (program.rankCount != first.rankCount || program.device != first.device)
    throwInputError(path.native(),
                    "the program has {} ranks on {}, but the session has {} on "
                    "{}; compile both with the same strategy and device",
                    program.rankCount, getDeviceName(program.device),
                    first.rankCount, getDeviceName(first.device));
}

/// Returns the entries of `supplied` that `program` takes as its own. For a
/// program that shares the weights, those are only its constants.
static TensorViews matchConstants(const Program &program,
                                  const TensorViews &supplied,
                                  const Path &path) {
  TensorViews constants;
  for (const Tensor &tensor : program.tensors) {
    auto view = supplied.find(tensor.name);
    if (view == supplied.end() && tensor.isConstant)
      throwInputError(path.native(),
                      "the constant \"{}\" has no value; expected {}{}",
                      tensor.name, getTypeName(tensor.type), tensor.shape);
    if (view == supplied.end() || tensor.role != Role::Weight)
      continue;
    if (!tensor.isConstant && (!program.isEvaluation || program.sharesWeights))
      throwInputError(path.native(),
                      "\"{}\" is shared state; list it under \"constants\" in "
                      "the strategy, or use writeWeights",
                      tensor.name);
    checkTypeAndShape(tensor, view->second);
    constants.insert(*view);
  }
  return constants;
}

/// Returns the indices of the weights that `evaluator` copies from `available`.
static std::vector<int32_t>
matchSharedWeights(const Program &evaluator, const TensorViews &constants,
                   const std::vector<Tensor> &available, const Path &path) {
  std::vector<int32_t> indices;
  for (auto [index, tensor] : std::views::enumerate(evaluator.tensors)) {
    if (tensor.role != Role::Weight || constants.contains(tensor.name))
      continue;
    auto source = std::ranges::find(available, tensor.name, &Tensor::name);
    if (source == available.end() || source->shape != tensor.shape ||
        !StoredType(source->type).isConvertibleTo(tensor.type))
      throwInputError(path.native(),
                      "the evaluator needs a weight \"{}\", {}{}, that the "
                      "session does not have",
                      tensor.name, getTypeName(tensor.type), tensor.shape);
    indices.push_back(static_cast<int32_t>(index));
  }
  return indices;
}

static void checkSameAccumulators(const CachedProgram &program,
                                  const CachedProgram &previous,
                                  const Path &path) {
  if (program.stateLayoutChecksum != previous.stateLayoutChecksum ||
      program.program.scalarOutputNames != previous.program.scalarOutputNames)
    throwInputError(
        path.native(),
        "the program has other weight layouts or outputs than the one that "
        "accumulated the gradients; apply them first, or use batches of one "
        "shape");
}

void Session::State::switchActiveProgram(const ProgramHandle &next) {
  // A sharing evaluator runs on the state of the first program.
  auto getLayout = [&](const ProgramHandle &program) {
    return (program->program.sharesWeights ? firstProgram : program)
        ->stateLayoutChecksum;
  };
  const Program &previous = activeProgram->program;
  bool changesMode = previous.isEvaluation != next->program.isEvaluation;
  bool hasSameLayout = getLayout(activeProgram) == getLayout(next);
  bool needsFirstProgram = !hasSameLayout && changesMode;
  runUnrecoverable([&](RankState &rank, const Rank &) {
    RankSession &session = *rank.training;
    decltype(rank.inactiveConstants) constants;
    for (auto [index, tensor] : std::views::enumerate(previous.tensors))
      if (changesMode && tensor.isConstant)
        for (const Shard &shard :
             session.getExecutor().getShards(static_cast<int32_t>(index)))
          session.getExecutor().read(shard,
                                     constants.emplace_back(shard, 0).second);
    // An evaluator lacks the optimizer state, and so cannot move it.
    if (needsFirstProgram)
      session.switchProgram(firstProgram->program, previous.isEvaluation);
    session.switchProgram(next->program,
                          hasSameLayout || next->program.isEvaluation);
    if (!changesMode)
      return;
    for (const auto &[shard, bytes] :
         std::exchange(rank.inactiveConstants, std::move(constants)))
      session.getExecutor().getBackend().write(shard.address, bytes);
  });
  activeProgram = next;
  hasGradients = false;
  hasOutputs &= !previous.isEvaluation;
}

void Session::State::activateProgram(const ProgramHandle &program) {
  if (program == activeProgram)
    return;
  runOnLocalRanks([&](RankState &rank) {
    beginBlockingCall(rank, "selecting a program", program->checksum);
  });
  switchActiveProgram(program);
}

void Session::State::switchCopyingEvaluator(const ProgramHandle &next) {
  bool hasSameLayout =
      copyingEvaluator &&
      copyingEvaluator->stateLayoutChecksum == next->stateLayoutChecksum;
  areEvaluatorWeightsCurrent &= hasSameLayout;
  InitialStateLoader emptyLoader(next->program, {});
  runUnrecoverable([&](RankState &rankState, const Rank &rank) {
    if (rankState.evaluation)
      rankState.evaluation->switchProgram(next->program, hasSameLayout);
    else
      rankState.evaluation.emplace(next->program, rank, emptyLoader,
                                   getRankSessionOptions());
  });
  copyingEvaluator = next;
}

void Session::State::selectProgram(const Path &path, bool evaluates,
                                   const TensorViews &constants) {
  ProgramHandle next;
  TensorViews ownConstants;
  std::vector<int32_t> nextSharedWeights;
  std::optional<InputError> error;
  try {
    next = programs.findOrRead(path);
    checkSameJob(checkMode(*next, path, evaluates), firstProgram->program,
                 path);
    ownConstants = matchConstants(next->program, constants, path);
    if (next->program.accumulates &&
        getFirstSession().hasAccumulatedGradients())
      checkSameAccumulators(*next, *accumulatingProgram, path);
    if (next->program.sharesWeights)
      checkSharedWeights(next->program, firstProgram->program, path.native());
    else if (evaluates)
      nextSharedWeights = matchSharedWeights(next->program, ownConstants,
                                             listTensors(Role::Weight), path);
    else if (next->stateLayoutChecksum != firstProgram->stateLayoutChecksum)
      checkSameState(next->program, firstProgram->program, path.native());
  } catch (const InputError &inputError) {
    error = inputError;
  }
  runOnLocalRanks([&](RankState &rank) {
    beginBlockingCall(rank, "selecting a program", next ? next->checksum : 0,
                      [&] {
                        if (error)
                          throw InputError(*error);
                      });
  });

  auto copiesWeights = [](const ProgramHandle &program) {
    return program->program.isEvaluation && !program->program.sharesWeights;
  };
  auto getSession = [&](RankState &rank,
                        const ProgramHandle &program) -> RankSession & {
    return copiesWeights(program) ? *rank.evaluation : *rank.training;
  };
  if (copiesWeights(next)) {
    activateProgram(trainingProgram);
    areEvaluatorWeightsCurrent &=
        nextSharedWeights.size() == sharedWeights.size() &&
        std::ranges::all_of(
            ownConstants | std::views::keys, [&](const std::string &name) {
              return next->program
                  .tensors[*findTensor(next->program, Role::Weight, name)]
                  .isConstant;
            });
    sharedWeights = std::move(nextSharedWeights);
    switchCopyingEvaluator(next);
  } else {
    // The saved constants belong to the program that `next` replaces.
    if (activeProgram->program.isEvaluation != evaluates)
      for (RankState &rank : ranks)
        rank.inactiveConstants.clear();
    switchActiveProgram(next);
  }
  (evaluates ? evaluationProgram : trainingProgram) = next;
  hasOutputs &= !evaluates;
  ProgramHandle evicted =
      programs.markUsed(next, std::array{firstProgram, trainingProgram,
                                         evaluationProgram, copyingEvaluator});
  runUnrecoverable([&](RankState &rank, const Rank &) {
    runtime::writeWeights(getSession(rank, next), ownConstants,
                          /*addsUnusedWeights=*/false);
    if (evicted)
      getSession(rank, evicted).getExecutor().unloadProgram(evicted->program);
  });
}

} // namespace meshwright::runtime
