#include "runtime/Session.h"

#include "runtime/io/UpdateOffsets.h"
#include "runtime/ranks/Job.h"
#include "runtime/session/SessionState.h"
#include "runtime/session/TensorViews.h"
#include "support/Format.h"

#include <cstdio>
#include <ranges>

using namespace meshwright::program;

namespace meshwright::runtime {

static Seconds checkTimeout(double seconds) {
  if (!(seconds > 0 && seconds <= 1e8))
    throwInputError(
        kNoLocation,
        "the timeout is {}; expected above 0 and at most 1e8 seconds", seconds);
  return Seconds(seconds);
}

Session::Session(const Path &program, const SessionOptions &options) {
  state =
      std::make_unique<State>(program, checkTimeout(options.timeoutSeconds));
  InitialStateLoader loader(
      this->program(),
      {.path = options.load,
       .providedWeights = {std::from_range, options.weights | std::views::keys},
       .savedNames = options.savedNames});
  state->runUnrecoverable([&](State::RankState &rankState, const Rank &rank) {
    RankSession &session = rankState.training.emplace(
        this->program(), rank, loader, State::getRankSessionOptions());
    TensorViews weights = options.weights;
    if (const SavedTensors *saved = loader.openSavedTensors())
      std::erase_if(weights, [&](const auto &entry) {
        if (auto index = findTensor(this->program(), Role::Weight, entry.first);
            index && this->program().tensors[*index].isConstant)
          return false;
        return saved->findTensor(Role::Weight, entry.first) ||
               session.getExecutor().getHostState().aliases.contains(
                   entry.first);
      });
    runtime::writeWeights(session, weights, /*addsUnusedWeights=*/true);
  });
  state->firstStep = state->getFirstSession().getStepCount();
}

Session::~Session() {
  try {
    if (state->getFirstSession().isSaving())
      waitForSave();
  } catch (const std::exception &error) {
    std::fprintf(stderr, "meshwright: error: the last save failed: %s\n",
                 error.what());
  }
}

Session::State &Session::getState() const {
  if (std::this_thread::get_id() != state->ownerThread)
    throwInputError(kNoLocation,
                    "a session can be used only on the thread that created it");
  return *state;
}

const Program &Session::program() const { return state->firstProgram->program; }
int Session::rank() const { return state->threadPool.getFirstRank(); }
int64_t Session::steps() const {
  return getState().getFirstSession().getStepCount();
}

int64_t Session::step(const TensorViews &batch) {
  State &self = getState();
  CheckedBatch inputs(self.trainingProgram->program, batch,
                      self.hasOtherProcesses());
  self.runTrainingProgram([&](State::RankState &rank) {
    RankSession &session = *rank.training;
    session.feedBatch("step", inputs.getChecksum(), [&] {
      if (session.hasAccumulatedGradients())
        throwInputError(
            kNoLocation,
            "there are accumulated gradients; apply them before the next step");
      self.checkAccumulates(false);
      inputs.uploadTo(session.getExecutor());
    });
    if (&rank == &self.ranks.front())
      self.areEvaluatorWeightsCurrent = self.hasGradients = false;
    session.enqueueStep();
    if (program().device == Device::Cpu) {
      self.collectMetrics(rank);
      session.finishSteps();
    }
  });
  return steps();
}

void Session::selectProgram(const Path &program, const TensorViews &constants) {
  getState().selectProgram(program, /*evaluates=*/false, constants);
}

Report Session::report(int64_t step) { return getState().getStepMetrics(step); }

ScalarOutputs Session::getOutputs(int64_t step) {
  return getState().getStepMetrics(step).outputs;
}

void Session::computeGradients(const TensorViews &batch) {
  State &self = getState();
  CheckedBatch inputs(self.trainingProgram->program, batch,
                      self.hasOtherProcesses());
  self.hasGradients = false;
  self.runTrainingProgram([&](State::RankState &rank) {
    RankSession &session = *rank.training;
    self.collectMetrics(rank);
    session.feedBatch("gradients", inputs.getChecksum(), [&] {
      self.checkAccumulates(false);
      inputs.uploadTo(session.getExecutor());
    });
    session.computeGradients();
  });
  self.hasGradients = true;
}

std::vector<Tensor> Session::tensors(Role role) const {
  return getState().listTensors(role);
}

void Session::read(Role role, const std::string &name,
                   MutableBytes globalData) {
  State &self = getState();
  if (role == Role::Output
          ? !self.hasOutputs
          : !isState(role) && !(role == Role::Gradient && self.hasGradients))
    throwInputError(kNoLocation, "no {} has been computed; call {} first",
                    getRoleName(role),
                    role == Role::Output ? "evaluate" : "computeGradients");
  std::vector<Tensor> tensors = self.listTensors(role);
  auto tensor = std::ranges::find(tensors, name, &Tensor::name);
  if (tensor == tensors.end())
    throwInputError(kNoLocation, "there is no {} \"{}\"", getRoleName(role),
                    name);
  if (std::ssize(globalData) != getSizeInBytes(*tensor))
    throwInputError(kNoLocation,
                    "the buffer for \"{}\" has {} bytes; expected {}", name,
                    globalData.size(), getSizeInBytes(*tensor));

  if (role != Role::Output)
    self.activateProgram(self.trainingProgram);
  self.runOnLocalRanks([&](State::RankState &rank) {
    self.beginBlockingCall(
        rank, std::format("reading the {} {}", getRoleName(role), name));
    RankSession &session =
        role == Role::Output && !self.evaluationProgram->program.sharesWeights
            ? *rank.evaluation
            : *rank.training;
    std::vector<std::byte> bytes =
        readTensor(session, *tensor, self.hasOtherProcesses());
    if (&rank != &self.ranks.front())
      return;
    std::ranges::copy(bytes, globalData.begin());
    if (auto scale = role != Role::Gradient
                         ? std::nullopt
                         : session.getExecutor().readScalar<float>(
                               Role::Counter, kLossScaleName))
      for (int64_t i = 0; i < getElementCount(tensor->shape); ++i)
        storeElement(globalData.data(), i,
                     loadElement<float>(globalData.data(), i) / *scale);
  });
}

void Session::writeWeights(const TensorViews &weights) {
  State &self = getState();
  self.areEvaluatorWeightsCurrent = self.hasGradients = false;
  self.runTrainingProgram([&](State::RankState &rank) {
    self.collectMetrics(rank);
    runtime::writeWeights(*rank.training, weights, /*addsUnusedWeights=*/false);
  });
}

void Session::writeOptimizerState(const TensorViews &optimizerState,
                                  int64_t updateCount) {
  State &self = getState();
  self.runTrainingProgram([&](State::RankState &rank) {
    self.collectMetrics(rank);
    runtime::writeOptimizerState(*rank.training, optimizerState, updateCount);
  });
}

void Session::save(const Path &checkpoint, bool overwrite, bool wait) {
  State &self = getState();
  // The program of a pending save must outlive it.
  waitForSave();
  self.savedProgram = self.trainingProgram;
  self.runTrainingProgram([&](State::RankState &rank) {
    self.collectMetrics(rank);
    int64_t stepCount = rank.training->getStepCount();
    std::exception_ptr stepError;
    try {
      rank.training->beginOperation("save");
    } catch (...) {
      // Only a failed step decreases the step count.
      if (rank.training->getStepCount() == stepCount)
        throw;
      stepError = std::current_exception();
    }
    rank.training->saveCheckpoint(checkpoint, overwrite, !wait && !stepError);
    if (stepError)
      std::rethrow_exception(stepError);
  });
}

void Session::waitForSave() {
  if (State &self = getState(); self.getFirstSession().isSaving())
    self.runOnLocalRanks(
        [&](State::RankState &rank) { rank.training->finishSave(); });
}

std::map<std::string, int64_t> Session::getUpdateOffsets(const Path &load) {
  return readUpdateOffsets(load);
}

std::vector<std::string> Session::allGather(std::string_view message) {
  State &self = getState();
  std::vector<std::string> messages{std::string(message)};
  if (self.hasOtherProcesses())
    self.runOnLocalRanks([&](State::RankState &rank) {
      constexpr std::string_view kOperation = "exchanging the local batches";
      rank.training->beginOperation(kOperation);
      messages = rank.training->getExecutor().getTransport().allGatherMessages(
          message, kOperation);
    });
  return messages;
}

std::vector<std::string> Session::allGatherBeforeStart(std::string_view message,
                                                       double timeoutSeconds) {
  return allGatherInJob(message, checkTimeout(timeoutSeconds));
}

void Session::reject(const std::string &message) {
  getState().runOnLocalRanks([&](State::RankState &rank) {
    rank.training->beginOperation("checking a batch", 0,
                                  [&] { throw InputError(message); });
  });
}

std::vector<std::string> Session::getWeightNames(const Path &program) {
  std::vector<std::string> names;
  ProgramHandle decoded = ProgramCache().findOrRead(program);
  for (const Tensor &tensor : decoded->program.tensors)
    if (tensor.role == Role::Weight)
      names.push_back(tensor.name);
  return names;
}

} // namespace meshwright::runtime
