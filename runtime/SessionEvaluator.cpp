// Implements the methods of `Session` that evaluate between training steps.

#include "runtime/session/SessionState.h"
#include "runtime/session/TensorViews.h"
#include "support/Format.h"

using namespace meshwright::program;

namespace meshwright::runtime {

void Session::loadEvaluator(const Path &program, const TensorViews &weights) {
  getState().selectProgram(program, /*evaluates=*/true, weights);
}

float Session::evaluate(const TensorViews &batch) {
  State &self = getState();
  if (!self.evaluationProgram)
    throwInputError(
        kNoLocation,
        "the session has no evaluator; call loadEvaluator before evaluate");
  CheckedBatch inputs(self.evaluationProgram->program, batch,
                      self.hasOtherProcesses());
  float loss = 0;
  self.hasOutputs = false;
  if (self.evaluationProgram->program.sharesWeights) {
    self.activateProgram(self.evaluationProgram);
    self.runOnLocalRanks([&](State::RankState &rank) {
      RankSession &session = *rank.training;
      session.feedBatch("evaluate", inputs.getChecksum(),
                        [&] { inputs.uploadTo(session.getExecutor()); });
      if (float result = session.evaluateSharedWeights();
          &rank == &self.ranks.front())
        loss = result;
    });
    self.hasOutputs = true;
    return loss;
  }
  self.runTrainingProgram([&](State::RankState &rank) {
    RankSession &session = *rank.evaluation;
    Executor &executor = session.getExecutor();
    self.collectMetrics(rank);
    rank.training->feedBatch("evaluate", inputs.getChecksum(),
                             [&] { inputs.uploadTo(executor); });
    // The two programs may shard a weight differently, as under ZeRO.
    if (!self.areEvaluatorWeightsCurrent) {
      for (int32_t index : self.sharedWeights)
        executor.writeTensor(index,
                             readTensor(*rank.training,
                                        session.getProgram().tensors[index],
                                        /*broadcasts=*/true));
      executor.run(Section::RefreshWeights);
    }
    session.enqueueStep();
    float result = session.takeMetrics().back().loss;
    session.finishSteps();
    if (&rank == &self.ranks.front())
      loss = result;
  });
  self.areEvaluatorWeightsCurrent = self.hasOutputs = true;
  return loss;
}

} // namespace meshwright::runtime
