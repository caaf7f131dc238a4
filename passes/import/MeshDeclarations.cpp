#include "passes/import/MeshDeclarations.h"

#include "passes/analysis/StepFunction.h"
#include "passes/import/Metadata.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"

#include <format>

using namespace mlir;

namespace meshwright {

/// Clears `meshes` in the strategy, so that each mesh is defined only by its
/// op.
static void removeStrategyMeshes(ModuleOp module) {
  auto attribute =
      module->getAttrOfType<dist::StrategyAttr>(dist::kStrategyAttrName);
  if (!attribute || attribute.getMeshes().empty())
    return;
  Strategy strategy = Strategy::fromAttribute(attribute);
  strategy.meshes.clear();
  module->setAttr(dist::kStrategyAttrName,
                  strategy.toAttribute(module.getContext()));
}

void declareMeshes(ModuleOp module, func::FuncOp step,
                   const Settings &settings) {
  OpBuilder builder(step);
  std::vector<Strategy::Mesh> meshes = settings.meshes;
  if (meshes.empty() && module.getOps<dist::MeshOp>().empty())
    meshes.push_back({"device", {"x"}, {1}});
  for (const Strategy::Mesh &mesh : meshes) {
    dist::MeshAttr meshAttr = dist::buildMeshAttr(
        module.getContext(), mesh.name, mesh.axes, mesh.shape, mesh.ranks);
    Operation *existingSymbol = module.lookupSymbol(mesh.name);
    if (!existingSymbol)
      dist::MeshOp::create(builder, module.getLoc(), mesh.name, meshAttr);
    else if (existingSymbol->getAttr("mesh") != meshAttr)
      settings.throwError(std::format(
          "mesh \"{0}\" conflicts with the model's definition of @{0} at {1}; "
          "use the same axes, shape and ranks, or another name",
          mesh.name, formatSourceLocation(existingSymbol->getLoc())));
  }
  for (auto op : module.getOps<dist::MeshOp>()) {
    const dist::Mesh &mesh = op.getMesh().getValue();
    op.setMeshAttr(dist::buildMeshAttr(
        module.getContext(), mesh.getName(), mesh.getAxisNames(),
        Shape(mesh.getShape()), mesh.getRanks(), settings.microBatches));
  }
  removeStrategyMeshes(module);
}

void verifyZeroAxis(ModuleOp module, const Settings &settings) {
  std::vector<std::string> axisNames;
  SmallVector<StringRef> meshNames;
  for (auto op : module.getOps<dist::MeshOp>()) {
    llvm::append_range(axisNames, op.getMesh().getValue().getAxisNames());
    meshNames.push_back(op.getSymName());
  }
  const std::string &axis = settings.zero.axis;
  if (settings.zero.stage > 0 && !llvm::is_contained(axisNames, axis))
    settings.throwError(std::format(
        "zero.axis \"{}\" is not an axis of mesh \"{}\"{}", axis,
        llvm::join(meshNames, "\" or \""), formatSuggestion(axis, axisNames)));
}

void warnAboutUnusedAxes(ModuleOp module, Block &step,
                         const Settings &settings) {
  llvm::StringSet<> usedAxes;
  if (settings.pipeline.stages > 1)
    usedAxes.insert(settings.pipeline.axis);
  auto meshes = llvm::to_vector(module.getOps<dist::MeshOp>());
  for (Operation &op : step) {
    if (!isAnnotation(&op))
      continue;
    auto mesh = *llvm::find_if(meshes, [&](dist::MeshOp candidate) {
      return candidate.getSymName() ==
             op.getAttrOfType<FlatSymbolRefAttr>("mesh").getValue();
    });
    for (auto [axis, placement] : llvm::zip(
             mesh.getMesh().getValue().getAxisNames(),
             dist::toPlacements(op.getAttrOfType<ArrayAttr>("placements"))))
      if (placement.kind != dist::Placement::Kind::Replicate)
        usedAxes.insert(axis);
  }
  for (dist::MeshOp op : meshes) {
    const dist::Mesh &mesh = op.getMesh().getValue();
    for (auto [axis, size] : llvm::zip(mesh.getAxisNames(), mesh.getShape()))
      if (size > 1 && usedAxes.insert(axis).second)
        addWarning(module,
                   std::format("no tensor is sharded along mesh axis \"{}\", "
                               "so its {} ranks all repeat the same work; "
                               "add a \"place\" rule, such as \"shard(0)\" "
                               "for an input",
                               axis, size));
  }
}

} // namespace meshwright
