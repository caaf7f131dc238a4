#include "test/fuzz/Coverage.h"

#include "passes/Driver.h"
#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"

#include <array>
#include <format>
#include <set>

using namespace mlir;

namespace meshwright::fuzz {

static constexpr std::array kPlacementKinds{
    "replicate", "shard", "uneven", "empty", "sum", "max", "min", "cross-mesh"};

/// Inserts into `kinds` the entries of `kPlacementKinds` that describe
/// `layout`.
static void collectPlacementKinds(const dist::Layout &layout,
                                  std::set<std::string> &kinds) {
  const dist::Mesh &mesh = *layout.mesh;
  if (!layout.getReplicatedAxes().empty())
    kinds.insert("replicate");
  if (!layout.getShardedAxes().empty())
    kinds.insert("shard");
  for (dist::Partial partial : layout.partials)
    kinds.insert(dist::getDisplayName(partial.kind).str());
  Shape firstShardShape =
      layout.getLocalShape(mesh.getCoordinate(mesh.getRanks().front()));
  Shape lastShardShape =
      layout.getLocalShape(mesh.getCoordinate(mesh.getRanks().back()));
  if (firstShardShape != lastShardShape)
    kinds.insert(llvm::product_of(lastShardShape) == 0 ? "empty" : "uneven");
}

/// Returns the placement kinds of the annotations on the operands and results
/// of `op`.
static std::set<std::string> getAdjacentPlacementKinds(Operation *op,
                                                       SymbolTable &symbols) {
  SmallVector<Operation *> worklist(op->getUsers());
  for (Value operand : op->getOperands())
    worklist.push_back(operand.getDefiningOp());
  std::set<std::string> kinds;
  llvm::SmallPtrSet<const dist::Mesh *, 2> meshes;
  while (!worklist.empty()) {
    Operation *annotation = worklist.pop_back_val();
    if (!isAnnotation(annotation))
      continue;
    if (annotation->getOperand(0).getDefiningOp() == op)
      llvm::append_range(worklist, annotation->getUsers());
    auto meshName =
        annotation->getAttrOfType<FlatSymbolRefAttr>("mesh").getAttr();
    const dist::Mesh &mesh =
        symbols.lookup<dist::MeshOp>(meshName).getMesh().getValue();
    meshes.insert(&mesh);
    collectPlacementKinds(
        dist::toLayout(dist::toPlacements(
                           annotation->getAttrOfType<ArrayAttr>("placements")),
                       mesh, dist::getGlobalShape(annotation->getResult(0))),
        kinds);
  }
  if (meshes.size() > 1)
    kinds.insert("cross-mesh");
  return kinds;
}

void CoverageReport::addTestCase(const TestCase &testCase) {
  std::unique_ptr<MLIRContext> context = createContext();
  auto module = runPasses(
      *context, testCase.createCompileRequest(),
      [](OpPassManager &passes) { passes.addPass(createAnnotatePass()); });
  SymbolTable symbols(*module);
  for (auto op :
       getStepBody(*module, /*completed=*/false)->getOps<nn::TensorOp>())
    for (const std::string &kind : getAdjacentPlacementKinds(op, symbols))
      ++placementCounts[op->getName().getStringRef().str()][kind];
  // An entry whose value is an object is counted by value, any other by key.
  for (StringRef entry : testCase.strategyEntries) {
    StringRef key = entry.split(':').first;
    if (key != "\"seed\"")
      ++strategyEntryCounts[(entry.contains('{') ? entry : key).str()];
  }
}

std::string CoverageReport::formatTable() const {
  std::string table = std::format("{:<18}", "");
  for (const char *kind : kPlacementKinds)
    table += std::format("{:>11}", kind);
  for (auto [opName, countsByKind] : placementCounts) {
    table += std::format("\n{:<18}", opName);
    for (const char *kind : kPlacementKinds)
      table += std::format("{:>11}", countsByKind[kind]);
  }
  for (const auto &[entry, count] : strategyEntryCounts)
    table += std::format("\n{:>7}  {}", count, entry);
  return table + "\n";
}

} // namespace meshwright::fuzz
