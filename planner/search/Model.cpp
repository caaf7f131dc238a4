#include "planner/search/Model.h"

#include "passes/Driver.h"
#include "passes/Passes.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace meshwright::planner {

/// The fully qualified name of an op's only result.
static constexpr StringLiteral kFullNameAttrName = "plan.name";
/// The result of `Model::getFixedShardDim` for an op's results.
static constexpr StringLiteral kFixedShardDimAttrName = "plan.fixed";

nn::ShardingRule getShardingRule(Operation *op) {
  if (auto tensorOp = dyn_cast<nn::TensorOp>(op))
    return tensorOp.getRule();
  nn::ShardingRule rule;
  rule.results = {
      rule.addParallelFactors(dist::getGlobalShape(op->getResult(0)))};
  rule.operands = {rule.results.front()};
  return rule;
}

/// Returns 2 for "shard(2)" or "shard(2, ...)", and -1 for other placements.
static int64_t parseShardDim(StringRef placement) {
  int64_t dim = -1;
  if (placement = placement.trim(); placement.consume_front("shard"))
    placement.ltrim("( ").consumeInteger(10, dim);
  return dim;
}

namespace {
struct CallbackPass : PassWrapper<CallbackPass, OperationPass<ModuleOp>> {
  explicit CallbackPass(function_ref<LogicalResult(ModuleOp)> callback)
      : callback(callback) {}
  void runOnOperation() override {
    if (failed(callback(getOperation())))
      signalPassFailure();
  }

  function_ref<LogicalResult(ModuleOp)> callback;
};
} // namespace

Model::Model(MLIRContext &context, const CompileRequest &request)
    : settings{Strategy::parse(request.strategy)} {
  auto importModel = [&](ModuleOp sourceModule) {
    FailureOr<InlinedModel> model = inlineModel(sourceModule);
    if (failed(model))
      return failure();
    step = &model->function.front();
    scopeNames = model->scopes;
    readMeshes(sourceModule, *model);
    for (const auto &[name, value] : model->names)
      tagNamedValue(name, value);
    return success();
  };
  module = runPasses(context, request, [&](OpPassManager &passes) {
    passes.addPass(std::make_unique<CallbackPass>(importModel));
    passes.addPass(createExpandPass());
    passes.addPass(createMixPrecisionPass());
    passes.addPass(createSelectFp8Pass());
  });
  opCount = static_cast<int64_t>(step->getOperations().size());
  for (auto parameter : step->getOps<nn::ParameterOp>())
    if (!parameter.getFrozen())
      trainableElementCount +=
          static_cast<double>(parameter.getType().getNumElements());
  hasPlacements =
      !settings.placeRules.empty() ||
      llvm::any_of(*step, [](Operation &op) { return isAnnotation(&op); });
  layers = deduplicateLayers(*step);
  propagateBatchDims();
}

/// Returns the mesh axis on which the user shards dimension 0 of an input.
static std::optional<size_t> findBatchAxis(const InlinedModel &model,
                                           const Strategy &strategy) {
  for (const auto &[name, value] : model.names) {
    if (!value.getDefiningOp<nn::InputOp>())
      continue;
    std::vector<std::string> placements;
    for (const Strategy::PlaceRule &rule : strategy.placeRules)
      if (rule.match.matches(name))
        placements = rule.placements;
    for (Operation *user : value.getUsers())
      if (auto shard = dyn_cast<dist::ShardOp>(user)) {
        placements.clear();
        for (const dist::Placement &placement :
             dist::toPlacements(shard.getPlacements()))
          placements.push_back(dist::toString(placement));
      }
    for (auto [axis, placement] : llvm::enumerate(placements))
      if (parseShardDim(placement) == 0)
        return axis;
  }
  return std::nullopt;
}

void Model::readMeshes(ModuleOp sourceModule, const InlinedModel &model) {
  llvm::MapVector<StringRef, StageMesh> meshes;
  for (auto op : sourceModule.getOps<dist::MeshOp>()) {
    const dist::Mesh &mesh = op.getMesh().getValue();
    meshes[mesh.getName()] = {mesh.getAxisNames(), Shape(mesh.getShape())};
  }
  for (const Strategy::Mesh &mesh : settings.meshes)
    meshes[mesh.name] = {mesh.axes, mesh.shape};
  fixedMeshCount = static_cast<int64_t>(meshes.size());
  if (meshes.empty())
    return;
  // The data-parallel axis is the ZeRO axis, or else the axis that shards the
  // batch, or else the first unassigned axis. The tensor-parallel axis is the
  // last unassigned axis.
  StageMesh &mesh = fixedMesh.emplace(meshes.front().second);
  SmallVector<size_t> unassignedAxes;
  for (auto [axis, name] : llvm::enumerate(mesh.axisNames))
    if (name == settings.zero.axis)
      mesh.dataAxis = axis;
    else if (name != settings.pipeline.axis && mesh.shape[axis] > 1)
      unassignedAxes.push_back(axis);
  std::optional<size_t> batchAxis = findBatchAxis(model, settings);
  hasShardedInput = batchAxis.has_value();
  if (!mesh.dataAxis && batchAxis &&
      llvm::is_contained(unassignedAxes, *batchAxis))
    mesh.dataAxis = batchAxis;
  if (!mesh.dataAxis && !unassignedAxes.empty() &&
      settings.placeRules.empty() &&
      mesh.axisNames[unassignedAxes.front()] != "tp")
    mesh.dataAxis = unassignedAxes.front();
  if (!unassignedAxes.empty() && unassignedAxes.back() != mesh.dataAxis)
    mesh.tensorAxis = unassignedAxes.back();
}

void Model::tagNamedValue(StringRef name, Value value) {
  valueNames.push_back(name.str());
  Operation *op = value.getDefiningOp();
  Builder builder(op);
  if (op->getNumResults() == 1 && !op->hasAttr(kFullNameAttrName))
    op->setAttr(kFullNameAttrName, builder.getStringAttr(name));
  if (auto parameter = dyn_cast<nn::ParameterOp>(op))
    if (llvm::any_of(settings.frozen,
                     [&](const Glob &glob) { return glob.matches(name); }))
      parameter.setFrozen(true);
  if (!fixedMesh || !fixedMesh->tensorAxis)
    return;
  size_t tensorAxis = *fixedMesh->tensorAxis;
  for (const Strategy::PlaceRule &rule : settings.placeRules)
    if (rule.match.matches(name) && tensorAxis < rule.placements.size())
      op->setAttr(kFixedShardDimAttrName,
                  builder.getI64IntegerAttr(
                      parseShardDim(rule.placements[tensorAxis])));
}

void Model::propagateBatchDims() {
  for (Operation &op : step->without_terminator()) {
    Shape shape = dist::getGlobalShape(op.getResult(0));
    if (auto input = dyn_cast<nn::InputOp>(op);
        input && !shape.empty() &&
        (batchedInputNames.empty() || shape[0] == batchSize)) {
      batchSize = shape[0];
      batchedInputNames.push_back(input.getLabel().str());
      batchDims[input] = 0;
    }
    nn::ShardingRule rule = getShardingRule(&op);
    for (auto [operand, operandMap] :
         llvm::zip(op.getOperands(), rule.operands)) {
      int64_t batchDim = getBatchDim(operand);
      if (batchDim < 0 || operandMap[batchDim].empty())
        continue;
      for (auto [result, resultMap] : llvm::zip(op.getResults(), rule.results))
        for (auto [dim, factors] : llvm::enumerate(resultMap))
          if (llvm::is_contained(factors, operandMap[batchDim].front()))
            batchDims[result] = static_cast<int64_t>(dim);
    }
  }
}

std::vector<std::string> Model::getValueNames(Value value) const {
  Operation *op = value.getDefiningOp();
  auto name = op->getAttrOfType<StringAttr>(kFullNameAttrName);
  if (!name)
    return {};
  const LayerStructure::Group &group = layers.getGroup(op);
  StringRef prefix = getLayerPrefix(name);
  if (prefix != group.layers.front())
    return {name.str()};
  std::vector<std::string> names;
  for (const std::string &layer : group.layers)
    names.push_back(layer + name.getValue().substr(prefix.size()).str());
  return names;
}

std::vector<std::string>
Model::getNamesExcept(ArrayRef<std::string> excludedNames) const {
  llvm::StringSet<> excludedSet;
  excludedSet.insert_range(excludedNames);
  std::vector<std::string> names;
  for (const std::string &name : valueNames)
    if (!excludedSet.contains(name))
      names.push_back(name);
  return names;
}

std::optional<int64_t> Model::getFixedShardDim(Value value) const {
  Operation *op = value.getDefiningOp();
  if (auto dim = op->getAttrOfType<IntegerAttr>(kFixedShardDimAttrName))
    return dim.getInt();
  if (!isAnnotation(op) || !fixedMesh || !fixedMesh->tensorAxis)
    return std::nullopt;
  auto placements =
      dist::toPlacements(op->getAttrOfType<ArrayAttr>("placements"));
  // The annotation may refer to a mesh with fewer axes than `fixedMesh`.
  if (*fixedMesh->tensorAxis >= placements.size())
    return std::nullopt;
  return parseShardDim(dist::toString(placements[*fixedMesh->tensorAxis]));
}

} // namespace meshwright::planner
