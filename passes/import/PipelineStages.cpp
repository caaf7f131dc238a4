#include "passes/import/PipelineStages.h"

#include "passes/analysis/StepFunction.h"
#include "passes/schedule/PipelineSchedules.h"

#include <format>

using namespace mlir;

namespace meshwright {

std::vector<size_t> partitionByCost(ArrayRef<double> costs, size_t partCount) {
  // Fills each range up to `limit`, but leaves an item for every later range.
  auto partitionGreedily = [&](double limit) {
    std::vector<size_t> starts{0};
    double rangeCost = costs.front();
    for (size_t index = 1; index < costs.size(); ++index) {
      bool mustStartRange = starts.size() + costs.size() - index <= partCount;
      if (rangeCost + costs[index] > limit || mustStartRange) {
        starts.push_back(index);
        rangeCost = 0;
      }
      rangeCost += costs[index];
    }
    return starts;
  };
  // Bisect for the smallest limit that needs no more than `partCount` ranges.
  double low = *llvm::max_element(costs), high = 2 * llvm::sum_of(costs, 1.0);
  for (int iteration = 0; iteration < 64; ++iteration) {
    double middle = (low + high) / 2;
    (partitionGreedily(middle).size() > partCount ? low : high) = middle;
  }
  return partitionGreedily(high);
}

double estimateFlops(Operation *op) {
  // A GPU executes about this many flops in the time that it takes to read and
  // write one element.
  constexpr double kFlopsPerElement = 400;
  auto tensorOp = dyn_cast<nn::TensorOp>(op);
  if (!tensorOp || op->hasTrait<OpTrait::DataMovement>())
    return 0;
  int64_t elementCount = 0;
  for (Value operand : op->getOperands())
    elementCount =
        std::max(elementCount, llvm::product_of(dist::getGlobalShape(operand)));
  return tensorOp.getFlops() > 0
             ? tensorOp.getFlops()
             : kFlopsPerElement * static_cast<double>(elementCount);
}

void updateLiveValues(Operation *op, LiveValueMap &liveValues) {
  for (Value operand : op->getOperands())
    if (auto entry = liveValues.find(operand);
        entry != liveValues.end() && --entry->second == 0)
      liveValues.erase(entry);
  for (Value result : op->getResults())
    if (!result.use_empty())
      liveValues[result] = result.getNumUses();
}

/// Returns the indices in `activationOps` at which a stage may begin: those
/// with at most N live values, for the smallest N that gives `minCount`
/// indices.
static std::vector<size_t>
findStageBoundaries(ArrayRef<Operation *> activationOps, size_t minCount) {
  LiveValueMap liveValues;
  std::vector<size_t> liveCounts;
  for (Operation *op : activationOps) {
    liveCounts.push_back(liveValues.size());
    updateLiveValues(op, liveValues);
  }
  std::vector<size_t> boundaries;
  for (size_t maxLiveCount = 1;
       boundaries.size() < minCount && maxLiveCount <= activationOps.size();
       ++maxLiveCount) {
    boundaries.clear();
    for (auto [index, op] : llvm::enumerate(activationOps))
      if (liveCounts[index] <= maxLiveCount && !isAnnotation(op))
        boundaries.push_back(index);
  }
  return boundaries;
}

/// Replaces `op` with a mesh for each stage: its slices along `pipeline.axis`
/// or, if it has no such axis, copies of it on higher ranks.
static SmallVector<dist::MeshOp> createStageMeshes(dist::MeshOp op,
                                                   const Strategy &strategy) {
  const dist::Mesh &mesh = op.getMesh().getValue();
  int64_t stages = strategy.pipeline.stages;
  std::optional<dist::Axis> axis = mesh.findAxis(strategy.pipeline.axis);
  if (axis == dist::kMicroBatchAxis)
    axis.reset();
  if (axis && mesh.getAxisSize(*axis) != stages)
    strategy.throwError(
        std::format("pipeline.stages is {}, but the axis \"{}\" has size {}",
                    stages, strategy.pipeline.axis, mesh.getAxisSize(*axis)));
  Shape shape(mesh.getShape());
  if (axis)
    shape[*axis] = 1;
  int64_t stride = *llvm::max_element(mesh.getRanks()) + 1;
  if (!axis && stride * stages > dist::kMaxRanks)
    strategy.throwError(
        std::format("pipeline.stages is {} with {} ranks per "
                    "stage, which exceeds the limit of {} ranks",
                    stages, stride, dist::kMaxRanks));
  OpBuilder builder(op);
  SmallVector<dist::MeshOp> meshes;
  for (int64_t stage : llvm::seq(stages)) {
    std::vector<int64_t> ranks;
    for (int64_t rank : mesh.getRanks())
      if (!axis || mesh.getCoordinate(rank)[*axis] == stage)
        ranks.push_back(axis ? rank : rank + stage * stride);
    std::string name = std::format("{}.{}", mesh.getName(), stage);
    meshes.push_back(dist::MeshOp::create(
        builder, op.getLoc(), name,
        dist::buildMeshAttr(op.getContext(), name, mesh.getAxisNames(), shape,
                            ranks, strategy.microBatches)));
  }
  op.erase();
  return meshes;
}

static void assignToMesh(Operation *op, dist::MeshOp mesh) {
  op->setAttr(isAnnotation(op) ? StringRef("mesh") : StringRef(kMeshAttrName),
              FlatSymbolRefAttr::get(mesh.getSymNameAttr()));
}

void partitionPipelineStages(ModuleOp module, Block &step,
                             const Strategy &strategy) {
  if (!llvm::hasSingleElement(module.getOps<dist::MeshOp>()))
    strategy.throwError(
        std::format("pipeline.stages needs exactly one mesh, but there are {}; "
                    "remove pipeline.stages to use each mesh as a stage",
                    llvm::range_size(module.getOps<dist::MeshOp>())));
  ValueDependencyAnalysis dependencies(step);
  SmallVector<Operation *> activationOps;
  for (Operation &op : step.without_terminator())
    if (dependencies.isActivation(op.getResult(0)))
      activationOps.push_back(&op);
  size_t partCount = strategy.pipeline.stages * strategy.pipeline.chunks;
  std::vector<size_t> boundaries =
      findStageBoundaries(activationOps, partCount);
  if (boundaries.size() < partCount)
    strategy.throwError(
        std::format("the model has too few ops for {} pipeline "
                    "parts: it can be partitioned into at most {}; "
                    "reduce pipeline.stages or pipeline.chunks",
                    partCount, boundaries.size()));
  boundaries.push_back(activationOps.size());
  std::vector<double> costs(boundaries.size() - 1);
  for (auto [index, cost] : llvm::enumerate(costs))
    for (size_t opIndex : llvm::seq(boundaries[index], boundaries[index + 1]))
      cost += estimateFlops(activationOps[opIndex]);
  std::vector<size_t> starts = partitionByCost(costs, partCount);
  starts.push_back(costs.size());

  llvm::DenseMap<Operation *, size_t> partIndices{
      {step.getTerminator(), partCount - 1}};
  for (size_t part : llvm::seq(partCount))
    for (size_t opIndex :
         llvm::seq(boundaries[starts[part]], boundaries[starts[part + 1]]))
      partIndices[activationOps[opIndex]] = part;
  auto meshes =
      createStageMeshes(*module.getOps<dist::MeshOp>().begin(), strategy);
  // An op that is not an activation joins the earliest part that uses it.
  for (Operation &op : llvm::reverse(step.without_terminator())) {
    size_t part = partCount - 1;
    for (Operation *user : op.getUsers())
      part = std::min(part, partIndices.at(user));
    part = partIndices.try_emplace(&op, part).first->second;
    assignToMesh(&op, meshes[getStageDevice(strategy.pipeline.schedule,
                                            static_cast<int64_t>(part),
                                            strategy.pipeline.stages)]);
  }
}

} // namespace meshwright
