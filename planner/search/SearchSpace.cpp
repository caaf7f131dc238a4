#include "planner/search/SearchSpace.h"

#include "planner/Json.h"
#include "planner/cost/Arithmetic.h"
#include "support/Format.h"

namespace meshwright::planner {

static std::vector<int64_t> getDivisors(int64_t number, int64_t maxDivisor) {
  std::vector<int64_t> divisors;
  for (int64_t divisor = 1; divisor <= std::min(number, maxDivisor); ++divisor)
    if (number % divisor == 0)
      divisors.push_back(divisor);
  return divisors;
}

SearchSpace::SearchSpace(const Model &model, const Source &userStrategy,
                         const Cluster &cluster)
    : model(model), cluster(cluster) {
  Json json = Json::parse(userStrategy.text);
  auto hasKey = [&](const char *pointer) {
    return json.contains(Json::json_pointer(pointer));
  };
  fixed = {hasKey("/zero/stage"), hasKey("/micro_batches"),
           hasKey("/pipeline/stages"), hasKey("/pipeline/schedule"),
           hasKey("/recompute")};
  for (const LayerStructure::Section &section : model.layers.sections)
    if (section.isStageBoundary)
      stageBoundaryCount +=
          std::ssize(model.layers.groups[section.group].layers);
  if (model.fixedMesh)
    addCandidatesForFixedMesh();
  else if (model.hasPlacements)
    throwInputError(
        userStrategy.name,
        R"("place" sets placements, but no mesh is defined; add "meshes", or remove "place")");
  else
    addCandidatesForAllMeshes();
  if (candidates.empty())
    throwInputError(userStrategy.name,
                    "the meshes and pipeline.stages ({}) need more than the {} "
                    "GPUs of the cluster; reduce them, or increase --gpus",
                    model.settings.pipeline.stages, cluster.getGpuCount());
}

void SearchSpace::addCandidatesForAllMeshes() {
  // Tensor parallelism across hosts is slower than data parallelism, so it is
  // tried only if there are fewer samples than hosts. Above 64 ranks, it is
  // also slower than pipeline parallelism.
  int64_t gpuCount = cluster.getGpuCount(), maxTensorSize = cluster.gpusPerHost;
  if (model.batchSize * cluster.gpusPerHost < gpuCount)
    maxTensorSize = std::max<int64_t>(maxTensorSize, 64);
  for (int64_t tensorSize : getDivisors(gpuCount, maxTensorSize)) {
    int64_t maxDataSize = std::min(gpuCount / tensorSize, model.batchSize);
    std::deque<TensorParallelPlan> &plans =
        plansByTensorParallelSize[tensorSize];
    for (TensorParallelPlan &plan : findTensorParallelPlans(
             model, GroupTopology::fromStride(tensorSize, 1, cluster),
             1 / toDouble(maxDataSize), cluster))
      if (tensorSize == 1 || !plan.patternsByShardDims.empty())
        plans.push_back(std::move(plan));
    for (int64_t dataSize = 1; dataSize <= maxDataSize; ++dataSize) {
      if (gpuCount / tensorSize % dataSize != 0 &&
          model.batchSize % dataSize != 0)
        continue;
      StageMesh &mesh = meshes.emplace_back();
      auto addAxis = [&](const std::string &name, int64_t size) {
        mesh.axisNames.push_back(name);
        mesh.shape.push_back(size);
        return mesh.axisNames.size() - 1;
      };
      if (dataSize > 1 || model.settings.zero.stage > 0)
        mesh.dataAxis = addAxis(model.settings.zero.axis, dataSize);
      // The innermost axis has consecutive ranks, and so the fastest links.
      if (tensorSize > 1)
        mesh.tensorAxis = addAxis("tp", tensorSize);
      addCandidatesForMesh(mesh, plans, getStageCounts(dataSize * tensorSize));
    }
  }
}

void SearchSpace::addCandidatesForFixedMesh() {
  const StageMesh &mesh = *model.fixedMesh;
  int64_t tensorSize = mesh.getAxisSize(mesh.tensorAxis);
  std::vector<TensorParallelPlan> solvedPlans = findTensorParallelPlans(
      model,
      GroupTopology::fromStride(tensorSize, mesh.getStride(mesh.tensorAxis),
                                cluster),
      1 / toDouble(mesh.getAxisSize(mesh.dataAxis)), cluster);
  // The first plan adds no rules, because the user's rules may be sufficient.
  std::deque<TensorParallelPlan> &plans = plansByTensorParallelSize[tensorSize];
  plans.push_back({.lowerBoundSeconds = solvedPlans.front().lowerBoundSeconds});
  if (model.fixedMeshCount > 1)
    return addCandidatesForMesh(mesh, plans, model.fixedMeshCount);
  for (TensorParallelPlan &plan : solvedPlans)
    if (!plan.patternsByShardDims.empty())
      plans.push_back(std::move(plan));
  auto pipelineAxis = llvm::find(mesh.axisNames, model.settings.pipeline.axis);
  int64_t rankCount = llvm::product_of(mesh.shape);
  if (pipelineAxis == mesh.axisNames.end())
    addCandidatesForMesh(mesh, plans, getStageCounts(rankCount));
  else if (rankCount <= cluster.getGpuCount())
    addCandidatesForMesh(
        mesh, plans,
        fixed.stageCount ? model.settings.pipeline.stages
                         : mesh.shape[pipelineAxis - mesh.axisNames.begin()]);
}

std::vector<int64_t> SearchSpace::getStageCounts(int64_t ranksPerStage) const {
  int64_t maxStageCount = cluster.getGpuCount() / ranksPerStage;
  // A fixed mesh contains all ranks, unless the user sets `pipeline.stages`.
  if (!fixed.stageCount && !model.fixedMesh)
    return getDivisors(maxStageCount, std::max<int64_t>(stageBoundaryCount, 1));
  if (model.settings.pipeline.stages > maxStageCount)
    return {};
  return {model.settings.pipeline.stages};
}

std::vector<int64_t>
SearchSpace::getMicroBatchCounts(int64_t dataParallelSize) const {
  constexpr int64_t kMaxMicroBatchCount = 1024;
  if (fixed.microBatchCount)
    return {model.settings.microBatches};
  int64_t localBatchSize = model.batchSize / dataParallelSize;
  std::vector<int64_t> counts =
      getDivisors(model.batchSize,
                  std::clamp<int64_t>(localBatchSize, 1, kMaxMicroBatchCount));
  // Allow uneven shards only if no micro-batch count avoids them.
  if (model.batchSize % dataParallelSize == 0)
    std::erase_if(counts,
                  [&](int64_t count) { return localBatchSize % count != 0; });
  return counts;
}

void SearchSpace::addCandidatesForMesh(
    const StageMesh &mesh, const std::deque<TensorParallelPlan> &plans,
    ArrayRef<int64_t> stageCounts) {
  int64_t dataParallelSize = mesh.getAxisSize(mesh.dataAxis);
  SmallVector<int64_t> zeroStages{0, 1, 2, 3};
  if (fixed.zeroStage || dataParallelSize == 1)
    zeroStages = {model.settings.zero.stage};
  for (const TensorParallelPlan &plan : plans)
    for (int64_t microBatchCount : getMicroBatchCounts(dataParallelSize))
      for (int64_t stageCount : stageCounts)
        for (int64_t zeroStage : zeroStages)
          // With one micro-batch, ZeRO stages 1 and 2 give the same program.
          if (zeroStage != 2 || microBatchCount > 1 || fixed.zeroStage)
            addCandidatesForSchedules(
                {&mesh, &plan, stageCount, 1, microBatchCount, zeroStage});
}

/// Omits GPipe, which has the step time of 1F1B and needs more memory.
void SearchSpace::addCandidatesForSchedules(Candidate candidate) {
  auto addCandidate = [&](ScheduleKind schedule, int64_t chunkCount) {
    candidate.schedule = schedule;
    candidate.chunkCount = chunkCount;
    candidates.push_back(candidate);
  };
  if (fixed.schedule)
    return addCandidate(
        model.settings.pipeline.schedule,
        candidate.stageCount > 1 ? model.settings.pipeline.chunks : 1);
  addCandidate(ScheduleKind::OneForwardOneBackward, 1);
  if (candidate.stageCount == 1)
    return;
  addCandidate(ScheduleKind::ZeroBubble, 1);
  if (model.fixedMeshCount > 1 || 2 * candidate.stageCount > stageBoundaryCount)
    return;
  addCandidate(ScheduleKind::ZeroBubbleV, 2);
  for (int64_t chunkCount : {2, 4})
    if (chunkCount * candidate.stageCount <= stageBoundaryCount &&
        candidate.microBatchCount % candidate.stageCount == 0)
      addCandidate(ScheduleKind::Interleaved, chunkCount);
}

} // namespace meshwright::planner
