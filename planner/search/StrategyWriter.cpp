#include "planner/search/StrategyWriter.h"

#include "planner/search/Patterns.h"

#include <format>
#include <set>

namespace meshwright::planner {

Json StrategyWriter::createPlaceRules(const Candidate &candidate) const {
  const StageMesh &mesh = *candidate.mesh;
  Json rules = Json::array();
  auto addRules = [&](TensorParallelPlan::ShardDims dims,
                      ArrayRef<std::string> patterns) {
    std::vector<std::string> placements(mesh.axisNames.size(), "replicate");
    for (auto [axis, dim] : {std::pair(mesh.dataAxis, dims.dataParallel),
                             std::pair(mesh.tensorAxis, dims.tensorParallel)})
      if (axis && dim >= 0)
        placements[*axis] = std::format("shard({})", dim);
    for (const std::string &pattern : patterns)
      rules.push_back({{"match", pattern}, {"placements", placements}});
  };
  const std::vector<std::string> &inputs = model.batchedInputNames;
  // If the user sharded one input, completion infers the other inputs from it.
  if (candidate.getDataParallelSize() > 1 && !model.hasShardedInput &&
      model.fixedMeshCount <= 1)
    addRules({.dataParallel = 0},
             createGlobPatterns(inputs, model.getNamesExcept(inputs)));
  for (const auto &[dims, patterns] :
       candidate.tensorParallelPlan->patternsByShardDims)
    addRules(dims, patterns);
  return rules;
}

Json StrategyWriter::createCommonSettings(const Candidate &candidate) const {
  // Inserting "meshes" and "place" before the `update` puts them first in the
  // file.
  Json strategy = Json::object(), overrides = userJson;
  if (overrides.contains("meshes"))
    strategy["meshes"] = overrides["meshes"];
  if (!model.fixedMesh && !candidate.mesh->axisNames.empty())
    overrides["meshes"]["world"] = strategy["meshes"]["world"] = {
        {"axes", candidate.mesh->axisNames},
        {"shape", ArrayRef(candidate.mesh->shape).vec()}};
  if (Json rules = createPlaceRules(candidate); !rules.empty()) {
    // The last matching rule takes precedence, so the user's rules go last.
    for (const Json &rule : overrides["place"])
      rules.push_back(rule);
    overrides["place"] = strategy["place"] = rules;
  }
  strategy.update(overrides);
  if (candidate.microBatchCount > 1)
    strategy["micro_batches"] = candidate.microBatchCount;
  return strategy;
}

void StrategyWriter::setRecompute(
    Json &strategy, const std::vector<std::string> &scopes) const {
  if (scopes.empty())
    return;
  // A pattern may also match scopes that are nested in a recomputed scope.
  std::set<llvm::StringRef> recomputedScopes(scopes.begin(), scopes.end());
  std::vector<std::string> excludedScopes;
  for (const std::string &scope : model.scopeNames) {
    llvm::StringRef ancestor = scope;
    while (!recomputedScopes.contains(ancestor) && ancestor.contains('.'))
      ancestor = ancestor.rsplit('.').first;
    if (!recomputedScopes.contains(ancestor))
      excludedScopes.push_back(scope);
  }
  strategy["recompute"] = createGlobPatterns(scopes, excludedScopes);
}

std::string StrategyWriter::formatStrategy(
    const Candidate &candidate,
    const std::vector<std::string> &recomputedScopes) const {
  Json strategy = createCommonSettings(candidate);
  if (candidate.zeroStage > 0 && !fixed.zeroStage) {
    strategy["zero"]["stage"] = candidate.zeroStage;
    strategy["zero"]["axis"] =
        candidate.mesh->axisNames[*candidate.mesh->dataAxis];
  }
  if (candidate.stageCount > 1 && model.fixedMeshCount <= 1)
    strategy["pipeline"]["stages"] = candidate.stageCount;
  if (candidate.stageCount > 1 && !fixed.schedule) {
    strategy["pipeline"]["schedule"] =
        dist::stringifyEnum(candidate.schedule).str();
    if (candidate.schedule == ScheduleKind::Interleaved)
      strategy["pipeline"]["chunks"] = candidate.chunkCount;
  }
  setRecompute(strategy, recomputedScopes);
  return formatJson(strategy);
}

std::string StrategyWriter::formatProfilingStrategy(
    const Candidate &candidate,
    const std::vector<std::string> &recomputedScopes) const {
  Json strategy = createCommonSettings(candidate);
  strategy.erase("zero");
  strategy.erase("pipeline");
  strategy["gradient_sync"]["bucket_bytes"] = 1;
  setRecompute(strategy, recomputedScopes);
  return formatJson(strategy);
}

} // namespace meshwright::planner
