#include "planner/search/Estimate.h"

#include "passes/import/PipelineStages.h"
#include "planner/cost/Arithmetic.h"

namespace meshwright::planner {

/// Calls `visit` with the section index of each section of each layer of the
/// full model, in model order.
static void forEachLayerSection(const LayerStructure &structure, auto &&visit) {
  for (const LayerStructure::Group &group : structure.groups)
    for (size_t layer = 0; layer < group.layers.size(); ++layer)
      for (size_t section : llvm::seq(group.firstSection, group.endSection))
        visit(section);
}

/// Returns the maximum over the parameter groups.
static double countOptimizerStates(const Strategy::Optimizer &optimizer) {
  int64_t count = optimizer.hyperparameters.getStateCount();
  for (const Strategy::ParameterGroup &group : optimizer.groups)
    count = std::max(count, group.hyperparameters.getStateCount());
  return static_cast<double>(count);
}

/// Returns the pipeline bubble that each additional stage causes, as a fraction
/// of that stage's time for one micro-batch.
static double getBubbleFraction(const Candidate &candidate) {
  return (hasSplitBackward(candidate.schedule) ? 1.0 / 3 : 1) /
         toDouble(candidate.chunkCount);
}

Estimate Estimator::estimateLowerBound(const Candidate &candidate) const {
  double stageCount = toDouble(candidate.stageCount);
  double dataParallelSize = toDouble(candidate.getDataParallelSize());
  double stepSeconds = candidate.tensorParallelPlan->lowerBoundSeconds /
                       dataParallelSize / stageCount *
                       (1 + getBubbleFraction(candidate) * (stageCount - 1) /
                                toDouble(candidate.microBatchCount));
  double shardCount = toDouble(candidate.getTensorParallelSize()) * stageCount *
                      (candidate.zeroStage > 0 ? dataParallelSize : 1);
  double stateBytes =
      model.settings.zero.offload
          ? 0
          : model.trainableElementCount * 4 *
                (1 + countOptimizerStates(model.settings.optimizer)) /
                shardCount;
  return {stepSeconds, stateBytes, stateBytes};
}

const Estimator::StageAssignment &
Estimator::getStageAssignment(const Candidate &candidate,
                              const LayerStructure &structure) {
  bool isVShaped = candidate.schedule == ScheduleKind::ZeroBubbleV;
  auto [entry, inserted] = stageAssignments.try_emplace(
      {candidate.tensorParallelPlan, candidate.stageCount, candidate.chunkCount,
       isVShaped});
  StageAssignment &assignment = entry->second;
  if (!inserted)
    return assignment;
  // A block is the sequence of sections between two possible stage boundaries.
  std::vector<double> blockFlops;
  forEachLayerSection(structure, [&](size_t section) {
    if (blockFlops.empty() || structure.sections[section].isStageBoundary)
      blockFlops.push_back(0);
    blockFlops.back() += structure.sections[section].flops;
  });
  int64_t virtualStageCount = candidate.stageCount * candidate.chunkCount;
  std::vector<size_t> firstBlocks = partitionByCost(
      blockFlops, std::min<size_t>(virtualStageCount, blockFlops.size()));
  int64_t virtualStage = -1;
  size_t blockCount = 0;
  forEachLayerSection(structure, [&](size_t section) {
    bool startsBlock =
        blockCount == 0 || structure.sections[section].isStageBoundary;
    blockCount += startsBlock;
    if (startsBlock && llvm::binary_search(firstBlocks, blockCount - 1)) {
      ++virtualStage;
      assignment.maxBoundaryElementCount =
          std::max(assignment.maxBoundaryElementCount,
                   structure.sections[section].boundaryElementCount);
    }
    assignment.stageBySection.push_back(static_cast<int32_t>(getStageDevice(
        candidate.schedule, virtualStage, candidate.stageCount)));
  });
  return assignment;
}

/// Sums the section costs of each pipeline stage, and derives the step time and
/// arena size under the candidate's ZeRO stage and schedule.
class Estimator::PipelineModel {
public:
  PipelineModel(const Candidate &candidate, const Model &model,
                const Cluster &cluster, const StageAssignment &assignment,
                ScaledMeasurement<Profile> profile)
      : candidate(candidate), settings(model.settings), cluster(cluster),
        assignment(assignment), structure(profile.measurement->structure),
        stages(candidate.stageCount), recomputedSizes(candidate.stageCount),
        dataParallelTopology(GroupTopology::fromStride(
            candidate.getDataParallelSize(),
            candidate.mesh->getStride(candidate.mesh->dataAxis), cluster)),
        microBatchCount(toDouble(candidate.microBatchCount)),
        zeroShardCount(candidate.zeroStage > 0
                           ? toDouble(candidate.getDataParallelSize())
                           : 1),
        halfCopyByteWidth(settings.precision >= Strategy::Precision::BF16 ? 2
                                                                          : 0) {
    size_t position = 0;
    forEachLayerSection(structure, [&](size_t section) {
      addScaledCosts(stages[assignment.stageBySection[position++]],
                     profile.measurement->sectionCosts[section], profile.scale);
    });
  }

  /// Applies each of `candidates`, in order, to every layer in which it frees
  /// memory on a stage that still exceeds `maxArenaBytes`.
  std::vector<RecomputeChoice>
  applyRecompute(ScaledMeasurement<RecomputeCandidates> candidates,
                 double maxArenaBytes) {
    std::vector<RecomputeChoice> choices;
    llvm::DenseMap<size_t, double> freedBytesByLayer;
    for (auto [candidateIndex, recompute] :
         llvm::enumerate(*candidates.measurement)) {
      size_t firstLayer = 0, firstPosition = 0;
      for (const LayerStructure::Group &group :
           ArrayRef(structure.groups).take_front(recompute.group)) {
        firstLayer += group.layers.size();
        firstPosition += group.layers.size() * group.getSectionCount();
      }
      const LayerStructure::Group &group = structure.groups[recompute.group];
      for (size_t layer : llvm::seq(group.layers.size())) {
        ArrayRef<int32_t> sectionStages =
            ArrayRef(assignment.stageBySection)
                .slice(firstPosition + layer * group.getSectionCount(),
                       group.getSectionCount());
        if (llvm::none_of(llvm::zip(sectionStages, recompute.freedBytes),
                          [&](auto section) {
                            auto [stage, freedBytes] = section;
                            return freedBytes > 0 &&
                                   estimateArenaBytes(stage) > maxArenaBytes;
                          }))
          continue;
        // An entire layer is recomputed together with its child scopes.
        double scopeBytes = recompute.childScope.empty()
                                ? freedBytesByLayer[firstLayer + layer]
                                : 0;
        freedBytesByLayer[firstLayer + layer] +=
            llvm::sum_of(recompute.freedBytes) * candidates.scale;
        for (auto [stage, addedSeconds, freedBytes] : llvm::zip(
                 sectionStages, recompute.addedSeconds, recompute.freedBytes)) {
          stages[stage].backwardSeconds += addedSeconds * candidates.scale;
          stages[stage].savedBytes -= freedBytes * candidates.scale;
          RecomputedSizes &sizes = recomputedSizes[stage];
          sizes.totalBytes += freedBytes * candidates.scale;
          scopeBytes += freedBytes * candidates.scale;
          sizes.maxScopeBytes = std::max(sizes.maxScopeBytes, scopeBytes);
        }
        choices.push_back({firstLayer + layer, candidateIndex});
      }
    }
    return choices;
  }

  /// Sets the time and the sizes in `estimate`.
  void computeTotals(Estimate &estimate) const {
    double slowestSeconds = 0, sumSeconds = 0, traversalSeconds = 0,
           perStepSeconds = 0;
    for (auto [index, stage] : llvm::enumerate(stages)) {
      double seconds = estimateMicroBatchSeconds(stage);
      slowestSeconds = std::max(slowestSeconds, seconds);
      sumSeconds += seconds;
      traversalSeconds += stage.forwardSeconds + stage.backwardSeconds / 2 +
                          stage.communicationSeconds;
      perStepSeconds = std::max(perStepSeconds, estimatePerStepSeconds(stage));
      estimate.arenaBytes =
          std::max(estimate.arenaBytes, estimateArenaBytes(index));
      estimate.stateBytes =
          std::max(estimate.stateBytes, estimateStateBytes(stage));
    }
    double stageCount = toDouble(candidate.stageCount),
           chunkCount = toDouble(candidate.chunkCount);
    // With few micro-batches, no schedule hides the latency of one micro-batch
    // through all stages.
    double bubbleSeconds =
        std::max(getBubbleFraction(candidate) * (sumSeconds - slowestSeconds),
                 (traversalSeconds - traversalSeconds / stageCount) *
                     (1 - (microBatchCount - 1) / stageCount));
    double boundaryBytes = 4 * assignment.maxBoundaryElementCount /
                           microBatchCount /
                           toDouble(candidate.getDataParallelSize());
    double sendSeconds =
        2 * (stageCount * chunkCount - 1 + microBatchCount * chunkCount) *
        estimateSendSeconds(boundaryBytes);
    double tiedWeightSeconds =
        (microBatchCount + 1) *
        estimateSendSeconds(structure.tiedElementCount * getWeightByteWidth() /
                            toDouble(candidate.getTensorParallelSize()));
    estimate.stepSeconds = microBatchCount * slowestSeconds + bubbleSeconds +
                           sendSeconds + tiedWeightSeconds + perStepSeconds;
  }

private:
  /// Adds `costs` to `sum`, extrapolated to `scale` times the micro-batch size.
  static void addScaledCosts(SectionCosts &sum, const SectionCosts &costs,
                             double scale) {
    double fixedFraction = costs.fixedSeconds > 0
                               ? costs.fixedSeconds / costs.getTotalSeconds()
                               : 0;
    for (auto member :
         {&SectionCosts::forwardSeconds, &SectionCosts::backwardSeconds,
          &SectionCosts::communicationSeconds})
      sum.*member +=
          costs.*member * (fixedFraction + (1 - fixedFraction) * scale);
    sum.savedBytes += costs.savedBytes * scale;
    sum.scratchBytes = std::max(sum.scratchBytes, costs.scratchBytes * scale);
    sum.trainableElementCount += costs.trainableElementCount;
    sum.frozenElementCount += costs.frozenElementCount;
    sum.maxParameterElementCount =
        std::max(sum.maxParameterElementCount, costs.maxParameterElementCount);
  }

  /// Returns the element size of the weights that the forward pass reads.
  double getWeightByteWidth() const {
    return halfCopyByteWidth > 0 ? halfCopyByteWidth : 4;
  }
  bool isZeroSharded() const { return zeroShardCount > 1; }

  //===--------------------------------------------------------------------===//
  // Memory
  //===--------------------------------------------------------------------===//

  double getBucketElementCount(const SectionCosts &stage) const {
    return std::min(stage.trainableElementCount,
                    std::max(stage.maxParameterElementCount,
                             toDouble(settings.bucketBytes) / 4));
  }

  double estimateFrozenBytes(const SectionCosts &stage) const {
    double bytes = stage.frozenElementCount *
                   (settings.memory.roundFrozenWeights ? getWeightByteWidth()
                                                       : 4 + halfCopyByteWidth);
    if (candidate.zeroStage < 3 || !isZeroSharded())
      return bytes;
    return bytes / zeroShardCount +
           getWeightByteWidth() * std::min(stage.frozenElementCount,
                                           2 * stage.maxParameterElementCount);
  }

  double estimateStateBytes(const SectionCosts &stage) const {
    double elementCount = stage.trainableElementCount;
    double bytesPerOwnedElement =
        settings.zero.offload
            ? getWeightByteWidth()
            : 4 * (1 + countOptimizerStates(settings.optimizer)) +
                  halfCopyByteWidth;
    double gatheredElementCount =
        !isZeroSharded() ? 0
        : candidate.zeroStage == 3
            ? std::min(elementCount, 2 * getBucketElementCount(stage))
            : elementCount;
    double accumulatorElementCount = microBatchCount == 1 ? 0
                                     : candidate.zeroStage >= 2
                                         ? elementCount / zeroShardCount
                                         : elementCount;
    return elementCount * bytesPerOwnedElement / zeroShardCount +
           estimateFrozenBytes(stage) +
           gatheredElementCount * getWeightByteWidth() +
           4 * accumulatorElementCount;
  }

  /// Returns the maximum number of micro-batches whose activations are live on
  /// stage `stageIndex`.
  double getInFlightMicroBatchCount(size_t stageIndex) const {
    double stageCount = toDouble(candidate.stageCount),
           chunkCount = toDouble(candidate.chunkCount);
    double laterStageCount = stageCount - 1 - static_cast<double>(stageIndex);
    if (candidate.stageCount == 1)
      return 1;
    switch (candidate.schedule) {
    case ScheduleKind::GPipe:
      return microBatchCount;
    case ScheduleKind::OneForwardOneBackward:
      return std::min(microBatchCount, laterStageCount + 1);
    case ScheduleKind::Interleaved:
      return std::min(microBatchCount, (2 * laterStageCount +
                                        (chunkCount - 1) * stageCount + 1) /
                                           chunkCount);
    case ScheduleKind::ZeroBubble:
    case ScheduleKind::ZeroBubbleV:
      return std::min(microBatchCount, stageCount);
    }
    std::unreachable();
  }

  /// Returns the size of the recomputed activations that are live at once. A
  /// deferred weight gradient keeps those of its entire micro-batch.
  double estimateRecomputedBytes(size_t stageIndex) const {
    const RecomputedSizes &sizes = recomputedSizes[stageIndex];
    if (candidate.stageCount == 1 || !hasSplitBackward(candidate.schedule))
      return sizes.maxScopeBytes;
    double deferredCount = candidate.schedule == ScheduleKind::ZeroBubble
                               ? static_cast<double>(stageIndex + 1)
                               : toDouble(candidate.stageCount) / 2;
    return sizes.totalBytes * std::min(microBatchCount, deferredCount);
  }

  /// With one micro-batch, the gradients mostly reuse the memory of
  /// activations.
  double estimateArenaBytes(size_t stageIndex) const {
    const SectionCosts &stage = stages[stageIndex];
    double activationBytes =
        getInFlightMicroBatchCount(stageIndex) * stage.savedBytes +
        estimateRecomputedBytes(stageIndex);
    double gradientBytes =
        microBatchCount == 1 && !settings.zero.offload
            ? 4 * stage.trainableElementCount / zeroShardCount
            : 0;
    // ZeRO reduces an unsharded bucket of f32 gradients.
    double bucketBytes = isZeroSharded() && reducesEachMicroBatch()
                             ? 4 * getBucketElementCount(stage)
                             : 0;
    return estimateStateBytes(stage) + stage.scratchBytes + bucketBytes +
           std::max(activationBytes, gradientBytes) +
           std::min(activationBytes, gradientBytes) / 4;
  }

  //===--------------------------------------------------------------------===//
  // Time
  //===--------------------------------------------------------------------===//

  /// Returns the time to all-gather or reduce-scatter all buckets of `stage` on
  /// the data-parallel axis, with elements of `byteWidth` bytes.
  double estimateBucketRingSeconds(const SectionCosts &stage,
                                   double byteWidth) const {
    if (stage.trainableElementCount == 0)
      return 0;
    double bucketElementCount = getBucketElementCount(stage);
    return stage.trainableElementCount / bucketElementCount *
           estimateRingSeconds(bucketElementCount * byteWidth,
                               dataParallelTopology, cluster);
  }

  bool reducesEachMicroBatch() const {
    return microBatchCount == 1 || candidate.zeroStage >= 2;
  }

  double estimateGradientReduceSeconds(const SectionCosts &stage) const {
    return (isZeroSharded() ? 1 : 2) * estimateBucketRingSeconds(stage, 4);
  }

  /// Bucket communication overlaps with the forward or backward pass, but less
  /// if it shares its stream with tensor-parallel collectives.
  double estimateMicroBatchSeconds(const SectionCosts &stage) const {
    double gatherSeconds =
        candidate.zeroStage == 3
            ? estimateBucketRingSeconds(stage, getWeightByteWidth())
            : 0;
    double reduceSeconds =
        reducesEachMicroBatch() ? estimateGradientReduceSeconds(stage) : 0;
    double exposedFraction = stage.communicationSeconds > 0 ? 0.5 : 0.05;
    auto getOverlappedSeconds = [&](double a, double b) {
      return std::max(a, b) + exposedFraction * std::min(a, b);
    };
    // The profile accumulates unsharded gradients, but under ZeRO stages 2 and
    // 3 a rank accumulates only its shard.
    double accumulationSavings = microBatchCount > 1 && reducesEachMicroBatch()
                                     ? 8 * stage.trainableElementCount *
                                           (1 - 1 / zeroShardCount) /
                                           cluster.memoryBandwidth
                                     : 0;
    double backwardSeconds = std::max(
        stage.backwardSeconds - accumulationSavings, stage.backwardSeconds / 2);
    return getOverlappedSeconds(stage.forwardSeconds, gatherSeconds) +
           getOverlappedSeconds(backwardSeconds + stage.communicationSeconds,
                                gatherSeconds + reduceSeconds);
  }

  /// Returns the time outside the micro-batches: the exposed parts of the first
  /// weight all-gather and the last gradient reduction, and the optimizer
  /// update.
  double estimatePerStepSeconds(const SectionCosts &stage) const {
    if (stage.trainableElementCount == 0)
      return 0;
    double bucketFraction =
        getBucketElementCount(stage) / stage.trainableElementCount;
    double gatherSeconds =
        isZeroSharded() ? estimateBucketRingSeconds(stage, getWeightByteWidth())
                        : 0;
    double exposedGatherSeconds = std::max(
        gatherSeconds * bucketFraction,
        candidate.zeroStage < 3 ? gatherSeconds - stage.forwardSeconds : 0);
    double exposedReduceSeconds =
        estimateGradientReduceSeconds(stage) *
        (reducesEachMicroBatch() ? bucketFraction : 1);
    double updateBytes =
        stage.trainableElementCount / zeroShardCount *
        (16 + 8 * countOptimizerStates(settings.optimizer) + halfCopyByteWidth);
    return exposedGatherSeconds + exposedReduceSeconds +
           updateBytes / (settings.zero.offload ? cluster.hostMemoryBandwidth
                                                : cluster.memoryBandwidth);
  }

  double estimateSendSeconds(double bytes) const {
    if (candidate.stageCount == 1 || bytes == 0)
      return 0;
    bool isInterHost = candidate.getRankCount() > cluster.gpusPerHost;
    return cluster.linkLatency +
           (isInterHost
                ? cluster.networkLatency + bytes / cluster.networkBandwidth
                : bytes / cluster.linkBandwidth);
  }

  const Candidate &candidate;
  const Settings &settings;
  const Cluster &cluster;
  const StageAssignment &assignment;
  const LayerStructure &structure;
  /// The summed costs of the sections on each stage.
  SmallVector<SectionCosts, 8> stages;
  /// The activations that each stage recomputes for one micro-batch.
  struct RecomputedSizes {
    double totalBytes = 0, maxScopeBytes = 0;
  };
  SmallVector<RecomputedSizes, 8> recomputedSizes;
  GroupTopology dataParallelTopology;
  double microBatchCount, zeroShardCount;
  /// The element size of the half-precision copy of the weights; 0 in f32.
  double halfCopyByteWidth;
};

Estimate Estimator::estimateFromProfile(
    const Candidate &candidate, ScaledMeasurement<Profile> profile,
    ScaledMeasurement<RecomputeCandidates> recomputeCandidates,
    double maxArenaBytes) {
  PipelineModel pipeline(
      candidate, model, cluster,
      getStageAssignment(candidate, profile.measurement->structure), profile);
  Estimate estimate;
  if (recomputeCandidates.measurement)
    estimate.recomputeChoices =
        pipeline.applyRecompute(recomputeCandidates, maxArenaBytes);
  pipeline.computeTotals(estimate);
  return estimate;
}

} // namespace meshwright::planner
