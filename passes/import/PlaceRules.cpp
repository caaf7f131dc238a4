#include "passes/import/PlaceRules.h"

#include <format>

using namespace mlir;

namespace meshwright {

namespace {

/// The rule `place[index]`, with its mesh looked up.
struct ResolvedPlaceRule {
  size_t index;
  dist::MeshOp mesh;
  ArrayAttr placements;
};

ResolvedPlaceRule resolvePlaceRule(ModuleOp module, const Settings &settings,
                                   size_t index) {
  const std::string &meshName = settings.placeRules[index].mesh;
  std::vector<std::string> meshNames;
  for (auto op : module.getOps<dist::MeshOp>())
    meshNames.push_back(op.getSymName().str());
  if (meshName.empty() && meshNames.size() > 1)
    settings.throwError(
        std::format("place[{}] needs the key \"mesh\", to select one of {}",
                    index, meshNames));
  auto mesh = module.lookupSymbol<dist::MeshOp>(
      meshName.empty() ? meshNames.front() : meshName);
  if (!mesh)
    settings.throwError(std::format("place[{}].mesh \"{}\" is not a mesh{}",
                                    index, meshName,
                                    formatSuggestion(meshName, meshNames)));
  auto strategy =
      module->getAttrOfType<dist::StrategyAttr>(dist::kStrategyAttrName);
  return {index, mesh, strategy.getPlace()[index].getPlacements()};
}

void insertShardOp(Value value, StringRef name, ResolvedPlaceRule rule,
                   const Settings &settings) {
  auto verified = dist::verifyPlacements(
      dist::toPlacements(rule.placements), rule.mesh.getMesh().getValue(),
      cast<RankedTensorType>(value.getType()));
  if (!verified)
    settings.throwError(std::format("place[{}], for \"{}\", {}", rule.index,
                                    name.str(), verified.error()));
  OpBuilder builder(value.getContext());
  builder.setInsertionPointAfterValue(value);
  auto shard =
      dist::ShardOp::create(builder, value.getLoc(), value.getType(), value,
                            rule.mesh.getSymName(), rule.placements);
  shard->setAttr(nn::kNameAttrName, builder.getStringAttr(name));
  value.replaceAllUsesExcept(shard, shard);
}

} // namespace

void applyPlaceRules(ModuleOp module, const InlinedModel &model,
                     const Settings &settings) {
  auto names = llvm::to_vector(llvm::make_first_range(model.names));
  // Annotated values are skipped, so reverse order gives later rules
  // precedence.
  for (size_t index : llvm::reverse(llvm::seq(settings.placeRules.size()))) {
    const Glob &match = settings.placeRules[index].match;
    match.requireMatch(names, "input, parameter or scope");
    ResolvedPlaceRule rule = resolvePlaceRule(module, settings, index);
    for (const auto &[name, value] : model.names)
      if (match.matches(name) && !isAnnotation(value.getDefiningOp()) &&
          llvm::none_of(value.getUsers(), llvm::IsaPred<dist::ShardOp>))
        insertShardOp(value, name, rule, settings);
  }
}

void removePlacements(ModuleOp module, Block &step) {
  for (Operation &op : llvm::make_early_inc_range(step))
    if (isAnnotation(&op)) {
      op.replaceAllUsesWith(op.getOperands());
      op.erase();
    }
  for (auto mesh : llvm::make_early_inc_range(module.getOps<dist::MeshOp>()))
    mesh.erase();
}

} // namespace meshwright
