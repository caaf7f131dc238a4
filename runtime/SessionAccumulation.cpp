// Implements the methods of `Session` that accumulate gradients across batches.

#include "program/Hyperparameters.h"
#include "runtime/session/SessionState.h"
#include "runtime/session/TensorViews.h"
#include "support/Checksum.h"
#include "support/Format.h"

#include <cmath>

using namespace meshwright::program;

namespace meshwright::runtime {

float Session::accumulateGradients(const TensorViews &batch, float weight) {
  State &self = getState();
  TensorViews views = batch;
  views[kLossWeightName] = {ElementType::F32, {}, &weight};
  CheckedBatch inputs(self.trainingProgram->program, views,
                      self.hasOtherProcesses());
  float loss = 0;
  self.runTrainingProgram([&](State::RankState &rank) {
    RankSession &session = *rank.training;
    self.collectMetrics(rank);
    session.feedBatch("accumulate", inputs.getChecksum(), [&] {
      self.checkAccumulates(true);
      if (!std::isfinite(weight))
        throwInputError(kNoLocation,
                        "the weight is {}; expected a finite number", weight);
      inputs.uploadTo(session.getExecutor());
    });
    if (float result = session.accumulateGradients();
        &rank == &self.ranks.front())
      loss = result;
  });
  self.accumulatingProgram = self.trainingProgram;
  self.areEvaluatorWeightsCurrent = false;
  return loss;
}

int64_t Session::applyGradients(const TensorViews &inputs) {
  State &self = getState();
  const Program &program = self.trainingProgram->program;
  auto tensor = findTensor(program, Role::Input, kHyperparametersName);
  auto view = inputs.find(kHyperparametersName);
  Bytes hyperparameters =
      view == inputs.end() ? Bytes() : getBytes(view->second);
  self.runTrainingProgram([&](State::RankState &rank) {
    RankSession &session = *rank.training;
    session.beginOperation("apply", computeChecksum(hyperparameters), [&] {
      if (!session.hasAccumulatedGradients())
        throwInputError(kNoLocation,
                        "there are no accumulated gradients to apply");
      self.checkAccumulates(true);
      if (inputs.size() != size_t{tensor.has_value()} ||
          (tensor && view == inputs.end()))
        throwInputError(kNoLocation, "the update has {} inputs; expected {}",
                        inputs.size(), tensor ? kHyperparametersName : "none");
      if (tensor)
        checkTypeAndShape(program.tensors[*tensor], view->second);
    });
    if (tensor)
      session.getExecutor().writeTensor(*tensor, hyperparameters);
    if (&rank == &self.ranks.front())
      self.areEvaluatorWeightsCurrent = false;
    session.enqueueAccumulatedUpdate();
    if (program.device == Device::Cpu) {
      self.collectMetrics(rank);
      session.finishSteps();
    }
  });
  return steps();
}

} // namespace meshwright::runtime
