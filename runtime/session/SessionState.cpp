#include "runtime/session/SessionState.h"

#include "support/Format.h"

#include <ranges>

using namespace meshwright::program;

namespace meshwright::runtime {

const Program &Session::State::checkMode(const CachedProgram &cached,
                                         const Path &path, bool evaluates) {
  const Program &program = cached.program;
  if (program.isEvaluation != evaluates)
    throwInputError(
        path.native(),
        "the program was compiled to {}; it must be compiled {} --evaluate",
        program.isEvaluation ? "evaluate" : "train",
        evaluates ? "with" : "without");
  return program;
}

std::vector<std::byte> readTensor(RankSession &session,
                                  const Tensor &description, bool broadcasts) {
  Executor &executor = session.getExecutor();
  std::vector<std::byte> bytes;
  StoredType storedType;
  if (auto index = findTensor(executor.getProgram(), description.role,
                              description.name)) {
    bytes = session.getGatherer().gatherGlobalTensor(*index);
    storedType = executor.getProgram().tensors[*index].type;
  } else {
    const UnusedWeight &weight =
        executor.getHostState().unusedWeights.at(description.name);
    bytes = weight.bytes;
    storedType = weight.type;
  }
  if (executor.getTransport().getRank() == 0 &&
      storedType != description.type) {
    std::vector<std::byte> converted(getSizeInBytes(description));
    // Only an unused U64 weight can be out of range; its bits are preserved.
    std::ignore =
        storedType.convertTo(bytes.data(), description.type, converted.data(),
                             getElementCount(description.shape));
    bytes = std::move(converted);
  }
  if (broadcasts) {
    bytes.resize(getSizeInBytes(description));
    executor.getTransport().broadcast(bytes, "broadcasting a tensor");
  }
  return bytes;
}

void Session::State::collectMetrics(RankState &rank) {
  std::vector<StepMetrics> newMetrics = rank.training->takeMetrics();
  if (&rank == &ranks.front())
    stepMetrics.append_range(newMetrics |
                             std::views::filter([](const StepMetrics &metrics) {
                               return metrics.error == 0;
                             }));
}

const StepMetrics &Session::State::getStepMetrics(int64_t step) {
  int64_t lastStep = getFirstSession().getStepCount();
  if (step <= firstStep || step > lastStep)
    throwInputError(
        kNoLocation,
        "this session has not run a step {}; it has run {} steps after step {}",
        step, lastStep - firstStep, firstStep);
  if (step - firstStep > std::ssize(stepMetrics))
    runOnLocalRanks([&](RankState &rank) { collectMetrics(rank); });
  getFirstSession().throwIfStepFailed(step);
  return stepMetrics.at(step - firstStep - 1);
}

void Session::State::checkAccumulates(bool expected) const {
  if (trainingProgram->program.accumulates != expected)
    throwInputError(kNoLocation,
                    "this call needs a program that was compiled {} "
                    "--accumulate; select one",
                    expected ? "with" : "without");
}

void Session::State::beginBlockingCall(RankState &rank,
                                       std::string_view operation,
                                       uint64_t argumentChecksum,
                                       const std::function<void()> &function) {
  collectMetrics(rank);
  rank.training->beginOperation(operation, argumentChecksum, function);
}

std::vector<Tensor> Session::State::listTensors(Role role) {
  std::vector<Tensor> tensors =
      (role == Role::Output && evaluationProgram ? evaluationProgram
                                                 : trainingProgram)
          ->program.tensors |
      std::views::filter(
          [&](const Tensor &tensor) { return tensor.role == role; }) |
      std::ranges::to<std::vector>();
  if (role == Role::Gradient)
    for (Tensor &tensor : tensors)
      tensor.type = ElementType::F32;
  if (role == Role::Weight)
    for (const auto &[name, weight] :
         getFirstSession().getExecutor().getHostState().unusedWeights)
      if (auto type = weight.type.getClosestElementType())
        tensors.push_back({name, Role::Weight, *type, weight.shape});
  return tensors;
}

} // namespace meshwright::runtime
