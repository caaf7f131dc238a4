#include "runtime/session/RankSession.h"

#include "runtime/ranks/Agreement.h"
#include "runtime/session/Fp8Calibration.h"
#include "runtime/session/StateLayout.h"
#include "support/Checksum.h"
#include "support/Format.h"

#include <cmath>
#include <cstdio>
#include <ranges>

using namespace meshwright::program;

namespace meshwright::runtime {

static void printDiagnostic(std::string_view kind, std::string_view message) {
  std::fputs(std::format("{}: {}\n", kind, message).c_str(), stderr);
}

RankSession::RankSession(const Program &program, const Rank &rank,
                         const InitialStateLoader &loader,
                         const RankSessionOptions &options)
    : program(&program), rank(rank), executorOptions(options.executor),
      transport(rank.transport),
      hasSaveDirectory(!options.saveDirectory.empty()) {
  if (program.sharesWeights || (program.accumulates && options.dataset))
    throwInputError(kNoLocation,
                    "the program was compiled with {0}, for a session to "
                    "select; compile it without {0}",
                    program.accumulates ? "--accumulate" : "--share-weights");
  checkJobConsistency(options);
  // Lock the directory first, so that no other run replaces the checkpoint
  // while it is loaded.
  if (hasSaveDirectory)
    writer.emplace(transport, options.saveDirectory, options.overwrite);
  HostState state = loader.prepareHostState(transport);
  if (writer)
    writer->checkReplaceable(state);
  if (options.dataset)
    checkWeightsAreComplete(state);
  if (transport.getRank() == 0 && (options.dataset || !program.isEvaluation))
    for (const std::string &warning : program.warnings)
      printDiagnostic("warning", warning);
  if (transport.getRank() == 0 && writer && !state.unusedWeights.empty())
    printDiagnostic(
        "note", std::format("the model does not use {} of the loaded weights, "
                            "such as \"{}\"; they are saved unchanged",
                            state.unusedWeights.size(),
                            state.unusedWeights.begin()->first));

  std::optional<int64_t> dataPosition = state.dataPosition;
  executor.emplace(program, rank, options.executor);
  loader.initializeExecutor(*executor, std::move(state));
  stepCount = collectedStepCount = executor->readStepCount();
  if (options.dataset)
    dataset = dataPosition
                  ? options.dataset->createResumedCopy(stepCount, *dataPosition)
                  : *options.dataset;
  isScheduleFinished =
      program.learningRateScheduleEnd &&
      executor->readScalar<int64_t>(Role::Counter, kUpdateCounterName) >=
          program.learningRateScheduleEnd;
}

void RankSession::checkJobConsistency(const RankSessionOptions &options) {
  if (transport.isInProcess())
    return;
  struct JobSignature {
    uint64_t settings, data;
    bool saves;
  };
  JobSignature signature{
      computeChecksum(std::as_bytes(std::span(options.jobSettings))), 0,
      !options.saveDirectory.empty()};
  runOnAllRanks(transport, "start-up", [&] {
    signature.data =
        options.dataset ? options.dataset->computeFingerprint() : 0;
  });
  std::vector<JobSignature> signatures =
      transport.allGather(signature, "start-up");
  if (auto otherRank =
          findMismatchedRank(signatures, [](const JobSignature &other) {
            return std::pair(other.settings, other.saves);
          }))
    throwInputError(kNoLocation,
                    "rank {} has a different command or different options than "
                    "rank 0; start every rank with the same arguments",
                    *otherRank);
  if (auto otherRank = findMismatchedRank(signatures, &JobSignature::data))
    throwInputError(
        kNoLocation,
        "rank {} has different data than rank 0; pass every rank the same "
        "--data and --shuffle, and each rank reads its own shard",
        *otherRank);
}

void RankSession::checkWeightsAreComplete(const HostState &state) const {
  if (!state.missingWeights.empty())
    throwInputError(kNoLocation,
                    "the weight \"{}\" has no initializer; load its values "
                    "with --load, as from the directory that export wrote",
                    *state.missingWeights.begin());
}

void RankSession::beginOperation(std::string_view operation,
                                 uint64_t argumentChecksum,
                                 const std::function<void()> &function) {
  struct RankStatus {
    uint64_t operation, arguments;
    LocalStatus::Kind status;
    bool hasStepFailure, hasThrownFailure, hasWrittenShards;
  };
  // The device keeps the metrics of only the latest `kMetricsRingSize` steps.
  if (stepCount - collectedStepCount >= kMetricsRingSize)
    collectMetrics();
  LocalStatus status(function);
  std::vector<RankStatus> rankStatuses = transport.allGather(
      RankStatus{computeChecksum(operation), argumentChecksum, status.getKind(),
                 failure.has_value(), failure && failure->wasThrown,
                 writer && writer->hasWrittenShards()},
      operation);

  status.throwFirstError(
      transport, rankStatuses | std::views::transform(&RankStatus::status) |
                     std::ranges::to<std::vector>());
  if (auto otherRank = findMismatchedRank(rankStatuses, &RankStatus::operation))
    throwInputError(kNoLocation,
                    "ranks 0 and {} made different calls, and rank {} is in "
                    "'{}'; every process must make the same calls",
                    *otherRank, transport.getRank(), operation);
  if (auto otherRank = findMismatchedRank(rankStatuses, &RankStatus::arguments))
    throwInputError(
        kNoLocation,
        "rank {} has different arguments than rank 0 in '{}'. Every process "
        "must pass the same global batch; in Python, pass local_batch=True to "
        "compile if each has its own part, as from a DistributedSampler",
        *otherRank, operation);
  if (std::ranges::any_of(rankStatuses, &RankStatus::hasStepFailure)) {
    StepFailure failedStep = recoverFromFailure();
    if (!std::ranges::all_of(rankStatuses, &RankStatus::hasThrownFailure))
      throwStepError(failedStep);
  }
  if (std::ranges::all_of(rankStatuses, &RankStatus::hasWrittenShards))
    finishSave();
}

void RankSession::feedBatch(std::string_view operation, uint64_t batchChecksum,
                            const std::function<void()> &upload) {
  beginOperation(operation, batchChecksum, upload);
  checkWeightsAreComplete(executor->getHostState());
}

void RankSession::feedStep(int64_t step) {
  feedBatch("reading a batch", 0,
            [&] { executor->feed(dataset.value(), step); });
}

void RankSession::switchProgram(const Program &next, bool hasSameLayout) {
  if (isAccumulating && program->accumulates && !next.accumulates)
    for (auto [space, offset, byteCount] :
         executor->getRankProgram().accumulators)
      executor->getBackend().read({space, offset},
                                  spilledAccumulators.emplace_back(byteCount));
  if (hasSameLayout) {
    gatherer.reset();
    executor->selectProgram(next);
    program = &next;
  } else {
    moveStateThroughHost(next);
  }
  if (next.accumulates)
    for (auto [range, bytes] :
         std::views::zip(executor->getRankProgram().accumulators,
                         std::exchange(spilledAccumulators, {})))
      executor->getBackend().write(
          {range.space, range.offset},
          Bytes(bytes).first(std::min<size_t>(bytes.size(), range.byteCount)));
}

void RankSession::moveStateThroughHost(const Program &next) {
  std::map<int32_t, std::vector<std::byte>> globalTensors;
  for (auto [index, tensor] : std::views::enumerate(next.tensors))
    if (auto source = findTensor(*program, tensor.role, tensor.name);
        source && isSharedState(tensor) &&
        program->tensors[*source].shape == tensor.shape &&
        program->tensors[*source].type == tensor.type) {
      std::vector<std::byte> &bytes =
          globalTensors[static_cast<int32_t>(index)] =
              getGatherer().gatherGlobalTensor(*source);
      bytes.resize(getSizeInBytes(tensor));
      transport.broadcast(bytes, "moving the state to a new layout");
    }
  HostState hostState = std::move(executor->getHostState());
  gatherer.reset();
  executor.emplace(next, rank, executorOptions);
  program = &next;
  executor->run(Section::Initialize);
  for (const auto &[index, bytes] : globalTensors)
    executor->writeTensor(index, bytes);
  executor->getHostState() = std::move(hostState);
  executor->run(Section::RefreshWeights);
}

void RankSession::checkScheduleIsActive() const {
  if (isScheduleFinished)
    throwInputError(
        kNoLocation,
        "the checkpoint has reached optimizer.schedule.total_steps ({}), so "
        "the learning rate is 0; raise total_steps, or start a new schedule "
        "from the result of 'meshwright merge'",
        *program->learningRateScheduleEnd);
}

void RankSession::calibrateScales() {
  if (needsCalibration && findTensor(*program, Role::Counter, kFp8RangesName))
    computeTotals();
}

void RankSession::zeroAccumulators() {
  for (const ArenaRange &range : executor->getRankProgram().accumulators)
    executor->getBackend().fillZero(range);
}

void RankSession::enqueueStep() {
  checkScheduleIsActive();
  calibrateScales();
  executor->enqueueStep();
  ++stepCount;
}

float RankSession::accumulateGradients() {
  checkScheduleIsActive();
  if (!isAccumulating)
    zeroAccumulators();
  StepTotals totals = computeTotals();
  isAccumulating = totals.error == 0;
  if (!isAccumulating)
    throwStepError({stepCount + 1, {.error = totals.error}});
  return totals.loss;
}

void RankSession::enqueueAccumulatedUpdate() {
  executor->getBackend().enqueue(Section::Update);
  isAccumulating = false;
  ++stepCount;
}

float RankSession::evaluateSharedWeights() {
  // The counter selects the entry of the metrics.
  if (auto counter = findTensor(*program, Role::Counter, kStepCounterName))
    executor->writeTensor(*counter, asBytes(int64_t{0}));
  executor->run(Section::Step);
  Report metrics = executor->readMetrics(0, 1).front();
  if (metrics.error > 0)
    throwStepError({stepCount, metrics});
  return metrics.loss;
}

RankSession::StepTotals RankSession::computeTotals() {
  // A wrong scale distorts the later tensors, so several passes may be needed.
  constexpr int kMaxCalibrationPassCount = 32;
  executor->run(Section::Gradients);
  bool calibrates = needsCalibration && !isAccumulating;
  for (int pass = 0; calibrates && pass < kMaxCalibrationPassCount &&
                     calibrateFp8Scales(*executor);
       ++pass) {
    zeroAccumulators();
    executor->run(Section::Gradients);
  }
  StepTotals totals;
  if (auto tensor = findTensor(*program, Role::Statistic, kLossAndNormName)) {
    const Shard &shard = executor->getShards(*tensor).at(0);
    executor->getBackend().read(
        shard.address, asMutableBytes(totals).first(
                           std::min<size_t>(shard.bytes, sizeof totals)));
  }
  if (calibrates && totals.error == 0 && std::isfinite(totals.loss))
    needsCalibration = false;
  return totals;
}

void RankSession::computeGradients() {
  if (float error = computeTotals().error; error > 0)
    throwStepError({stepCount + 1, {.error = error}});
}

bool RankSession::hasFiniteGradients() {
  StepTotals totals = computeTotals();
  // An f16 gradient overflow only means that the loss scale is too high.
  return std::isfinite(totals.loss) &&
         (std::isfinite(totals.squaredGradientNorm) ||
          findTensor(*program, Role::Counter, kLossScaleName));
}

Report RankSession::applyUpdate() {
  executor->run(Section::Update);
  ++stepCount;
  return takeMetrics().back();
}

void RankSession::collectMetrics() {
  if (!failure && collectedStepCount < stepCount) {
    int64_t count = stepCount - collectedStepCount;
    for (auto [metrics, outputs] : std::views::zip(
             executor->readMetrics(collectedStepCount, count),
             executor->readScalarOutputs(collectedStepCount, count))) {
      pendingMetrics.push_back({metrics, std::move(outputs)});
      ++collectedStepCount;
      // In an evaluation, a non-finite loss is a result and not an error.
      if (program->isEvaluation ? metrics.error > 0 : metrics.error != 0) {
        failure = {collectedStepCount, metrics};
        break;
      }
    }
  }
  collectedStepCount = stepCount;
}

std::vector<StepMetrics> RankSession::takeMetrics() {
  collectMetrics();
  return std::exchange(pendingMetrics, {});
}

RankSession::StepFailure RankSession::recoverFromFailure() {
  collectMetrics();
  StepFailure failedStep = std::exchange(failure, std::nullopt).value();
  if (!pendingMetrics.empty())
    pendingMetrics.pop_back();
  if (auto tensor = findTensor(*program, Role::Statistic, kPendingErrorName))
    executor->writeTensor(*tensor, asBytes(0.0F));
  stepCount = collectedStepCount = executor->readStepCount();
  return failedStep;
}

void RankSession::throwStepError(const StepFailure &failedStep) const {
  const Report &metrics = failedStep.metrics;
  if (metrics.error > 0) {
    const IndexCheck &check =
        program->indexChecks.at(static_cast<size_t>(metrics.error) - 1);
    throwInputError(check.sourceLocation.empty() ? kNoLocation
                                                 : check.sourceLocation,
                    "an index is outside [0, {}) at step {}", check.indexLimit,
                    failedStep.step);
  }
  bool isLossFinite = std::isfinite(metrics.loss);
  throw NonFiniteError(
      std::format("the {} is {} at step {}; no update was applied from that "
                  "step on. Check the data, or lower the learning rate",
                  isLossFinite ? "gradient norm" : "loss",
                  std::abs(isLossFinite ? metrics.gradientNorm : metrics.loss),
                  failedStep.step));
}

void RankSession::throwIfStepFailed(int64_t step) {
  if (!failure || failure->step > step)
    return;
  failure->wasThrown = true;
  throwStepError(*failure);
}

void RankSession::finishSteps() {
  collectMetrics();
  // Every rank has the same metrics, so no communication is needed.
  if (failure)
    throwStepError(recoverFromFailure());
}

void RankSession::saveCheckpoint(bool inBackground) {
  finishSave();
  HostState &state = executor->getHostState();
  checkWeightsAreComplete(state);
  state.dataPosition = dataset ? dataset->getPosition(stepCount) : std::nullopt;
  writer.value().beginSave(*executor, inBackground);
  if (!inBackground)
    finishSave();
}

void RankSession::saveCheckpoint(const Path &directory, bool overwrite,
                                 bool inBackground) {
  finishSave();
  writer.emplace(transport, directory, overwrite);
  try {
    saveCheckpoint(inBackground);
  } catch (...) {
    writer.reset();
    throw;
  }
}

void RankSession::finishSave() {
  if (!isSaving())
    return;
  std::exception_ptr error;
  try {
    writer->finishSave(executor->getHostState());
  } catch (...) {
    error = std::current_exception();
  }
  if (!hasSaveDirectory)
    writer.reset();
  if (error)
    std::rethrow_exception(error);
}

} // namespace meshwright::runtime
