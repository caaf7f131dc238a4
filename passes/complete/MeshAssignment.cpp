#include "passes/complete/MeshAssignment.h"

#include "passes/analysis/StepFunction.h"

#include "llvm/ADT/DenseSet.h"

using namespace mlir;

namespace meshwright {

dist::ShardOp findShardOp(Value value) {
  dist::ShardOp first;
  for (Operation *user : value.getUsers())
    if (isa<dist::ShardOp>(user) && (!first || user->isBeforeInBlock(first)))
      first = cast<dist::ShardOp>(user);
  return first;
}

namespace {
class MeshAssigner {
public:
  explicit MeshAssigner(Block &step)
      : step(step), module(step.getParentOp()->getParentOfType<ModuleOp>()),
        symbols(module), dependencies(step) {}

  MeshAssignment run() {
    for (Operation &op : step.without_terminator()) {
      // Called for annotated ops too, because it updates `usedParameters`.
      const dist::Mesh *operandMesh = inferMeshFromOperands(&op);
      const dist::Mesh *annotatedMesh = findAnnotatedMesh(&op);
      meshes[&op] = annotatedMesh ? annotatedMesh : operandMesh;
    }
    for (Operation &op : llvm::reverse(step.without_terminator()))
      if (!meshes[&op])
        meshes[&op] = inferMeshFromUsers(&op);
    for (Operation &op : llvm::make_early_inc_range(step.without_terminator()))
      if (op.getNumOperands() == 0 && !isa<nn::ParameterOp>(op) &&
          !findShardOp(op.getResult(0)))
        cloneOntoUserMeshes(&op);
    return std::move(meshes);
  }

private:
  /// An op takes the mesh of its operand with the highest priority.
  enum class OperandPriority : uint8_t {
    Other,
    Weight,
    Activation,
    FirstUseOfParameter
  };

  /// Returns null if `name` is null or does not refer to a mesh.
  const dist::Mesh *lookupMesh(FlatSymbolRefAttr name) {
    auto op = name ? symbols.lookup<dist::MeshOp>(name.getAttr()) : nullptr;
    return op ? &op.getMesh().getValue() : nullptr;
  }

  const dist::Mesh *findAnnotatedMesh(Operation *op) {
    if (isAnnotation(op))
      return lookupMesh(op->getAttrOfType<FlatSymbolRefAttr>("mesh"));
    for (Value result : op->getResults())
      if (dist::ShardOp shard = findShardOp(result))
        return findAnnotatedMesh(shard);
    return lookupMesh(op->getAttrOfType<FlatSymbolRefAttr>(kMeshAttrName));
  }

  /// Follows unary ops (casts, views and annotations) from `weight` back to its
  /// parameter.
  static Operation *getSourceParameter(Value weight) {
    Operation *op = weight.getDefiningOp();
    while (op->getNumOperands() == 1)
      op = op->getOperand(0).getDefiningOp();
    return op;
  }

  /// Returns null if no operand of `op` has a mesh yet.
  const dist::Mesh *inferMeshFromOperands(Operation *op) {
    Operation *bestProducer = nullptr;
    auto bestPriority = OperandPriority::Other;
    for (Value operand : op->getOperands()) {
      auto priority = OperandPriority::Other;
      if (dependencies.isActivation(operand))
        priority = OperandPriority::Activation;
      else if (dependencies.isWeight(operand))
        priority =
            dependencies.dependsOnInput(op->getResult(0)) &&
                    usedParameters.insert(getSourceParameter(operand)).second
                ? OperandPriority::FirstUseOfParameter
                : OperandPriority::Weight;
      Operation *producer = operand.getDefiningOp();
      if (meshes[producer] && (!bestProducer || priority > bestPriority ||
                               (priority == bestPriority &&
                                bestProducer->isBeforeInBlock(producer)))) {
        bestProducer = producer;
        bestPriority = priority;
      }
    }
    return meshes.lookup(bestProducer);
  }

  const dist::Mesh *inferMeshFromUsers(Operation *op) {
    Operation *firstUser = nullptr;
    for (Operation *user : op->getUsers())
      if (meshes.lookup(user) &&
          (!firstUser || user->isBeforeInBlock(firstUser)))
        firstUser = user;
    return firstUser
               ? meshes[firstUser]
               : &(*module.getOps<dist::MeshOp>().begin()).getMesh().getValue();
  }

  void cloneOntoUserMeshes(Operation *source) {
    llvm::SmallDenseMap<const dist::Mesh *, Operation *> clones{
        {meshes[source], source}};
    for (OpOperand &use : llvm::make_early_inc_range(source->getUses())) {
      const dist::Mesh *mesh = meshes.lookup(use.getOwner());
      if (!mesh || isAnnotation(use.getOwner()))
        continue;
      Operation *&clone = clones[mesh];
      if (!clone) {
        clone = OpBuilder(source).clone(*source);
        meshes[clone] = mesh;
      }
      if (clone != source)
        use.set(clone->getResult(0));
    }
  }

  Block &step;
  ModuleOp module;
  SymbolTable symbols;
  ValueDependencyAnalysis dependencies;
  MeshAssignment meshes;
  /// The parameters that an op visited so far has combined with an input.
  llvm::DenseSet<Operation *> usedParameters;
};
} // namespace

MeshAssignment assignMeshes(Block &step) { return MeshAssigner(step).run(); }

} // namespace meshwright
