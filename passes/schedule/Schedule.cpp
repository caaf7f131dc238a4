// The --schedule pass: infers the pipeline stages from the meshes of the ops,
// and assigns each op to a fragment, which is one phase of one stage.
// `buildPipelineSchedule` later orders the fragments.
//
// A stage is one visit of the forward pass to a mesh, so a model that runs on
// @a, @b and @a again has three stages. Forward values flow only to the same or
// a later stage, and gradients only to the same or an earlier stage.

#include "dialects/comm/Comm.h"
#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/schedule/FragmentId.h"
#include "passes/strategy/Settings.h"

#include "llvm/ADT/DenseSet.h"

using namespace mlir;

namespace meshwright {
#define GEN_PASS_DEF_SCHEDULEPASS
#include "passes/Passes.h.inc"

namespace {

/// Returns the mesh of the first result of `op`, or else of its first operand.
const dist::Mesh *getOpMesh(Operation *op) {
  return &dist::getDeviceMesh(op->getNumResults() > 0 ? op->getResult(0)
                                                      : op->getOperand(0));
}

class FragmentAssigner {
public:
  explicit FragmentAssigner(Block &step) : step(step), dependencies(step) {}

  void run(const Settings &settings) {
    auto backwardBegin = llvm::find_if(step, [](Operation &op) {
      return op.hasAttr(kGradientSeedAttrName) || isa<func::ReturnOp>(op);
    });
    for (Operation &op : llvm::make_range(step.begin(), backwardBegin))
      forwardOps.push_back(&op);
    assignForwardStages();
    bool defersWeightGradients =
        hasSplitBackward(settings.pipeline.schedule) && stageMeshes.size() > 1;
    if (defersWeightGradients)
      splitMatmulGradients();
    for (Operation &op : llvm::make_range(backwardBegin, std::prev(step.end())))
      backwardOps.push_back(&op);
    assignBackwardStages();

    for (Operation *op : forwardOps)
      fragmentIds[op] = getFragmentId(op, Phase::Forward, Phase::SendForward);
    for (Operation *op : backwardOps)
      fragmentIds[op] = getFragmentId(op, Phase::Backward, Phase::SendBackward);
    if (settings.microBatches > 1)
      hoistToPrologue();
    if (defersWeightGradients)
      deferWeightGradients();
    fragmentIds[step.getTerminator()] = {Phase::Forward, getLastStage()};
    for (auto [op, fragmentId] : fragmentIds)
      fragmentId.attachToOp(op);
  }

  SmallVector<int32_t> getStageDevices() const {
    llvm::DenseMap<const dist::Mesh *, int32_t> deviceIndices;
    return llvm::map_to_vector(stageMeshes, [&](const dist::Mesh *mesh) {
      return deviceIndices.try_emplace(mesh, deviceIndices.size())
          .first->second;
    });
  }

private:
  int32_t getStage(Value value) const {
    return stages.at(value.getDefiningOp());
  }

  int32_t getLastStage() const {
    return static_cast<int32_t>(stageMeshes.size() - 1);
  }

  /// Returns the first stage on `mesh` that is at least `minStage`, appending a
  /// new stage if there is none.
  int32_t getOrCreateStage(const dist::Mesh *mesh, int32_t minStage) {
    const auto *found =
        std::find(stageMeshes.begin() + minStage, stageMeshes.end(), mesh);
    auto stage = static_cast<int32_t>(found - stageMeshes.begin());
    if (found == stageMeshes.end())
      stageMeshes.push_back(mesh);
    return stage;
  }

  /// Returns the last stage on `mesh` that is at most `maxStage`, or 0 if there
  /// is none.
  int32_t findLatestStage(const dist::Mesh *mesh, int32_t maxStage) const {
    int32_t stage = maxStage;
    while (stage > 0 && stageMeshes[stage] != mesh)
      --stage;
    return stage;
  }

  /// Assigns `root`, and first its unassigned transitive producers, to the
  /// earliest stages that their operands allow.
  void assignEarliestStage(Operation *root) {
    SmallVector<Operation *> worklist{root};
    while (!worklist.empty()) {
      Operation *op = worklist.back();
      int32_t minStage = 0;
      for (Value operand : op->getOperands())
        if (auto found = stages.find(operand.getDefiningOp());
            found != stages.end())
          minStage = std::max(minStage, found->second);
        else
          worklist.push_back(operand.getDefiningOp());
      if (worklist.back() == op)
        stages.try_emplace(worklist.pop_back_val(),
                           getOrCreateStage(getOpMesh(op), minStage));
    }
  }

  /// Assigns the activations to the earliest possible stages, which creates the
  /// stages, and all other forward ops to the latest possible stages.
  void assignForwardStages() {
    for (Operation *op : forwardOps)
      if (dependencies.isActivation(op->getResult(0)))
        assignEarliestStage(op);
    for (Value result : step.getTerminator()->getOperands())
      assignEarliestStage(result.getDefiningOp());
    for (Operation *op : forwardOps)
      if (!stages.contains(op) && !op->use_empty())
        assignEarliestStage(op);
    for (Operation *op : llvm::reverse(forwardOps)) {
      if (stages.contains(op) && dependencies.isActivation(op->getResult(0)))
        continue;
      int32_t maxStage = getLastStage();
      for (Operation *user : op->getUsers())
        maxStage = std::min(maxStage, stages.lookup_or(user, maxStage));
      stages[op] = findLatestStage(getOpMesh(op), maxStage);
    }
  }

  /// Assigns each op that depends on the loss gradient to the highest stage
  /// that its gradient operands and its forward op allow.
  void assignBackwardStages() {
    llvm::DenseSet<Operation *> seedDependents;
    for (Operation *op : backwardOps) {
      std::optional<int32_t> maxStage;
      if (op->hasAttr(kGradientSeedAttrName))
        maxStage = getLastStage();
      for (Value operand : op->getOperands())
        if (seedDependents.contains(operand.getDefiningOp()))
          maxStage =
              std::min(maxStage.value_or(getLastStage()), getStage(operand));
      if (!maxStage)
        continue;
      if (auto gradient = nn::GradientOp::dynCast(op);
          gradient && !gradient.getForward()->hasAttr(kRecomputedAttrName))
        maxStage = std::min(*maxStage, getStage(op->getOperands().back()));
      stages[op] = findLatestStage(getOpMesh(op), *maxStage);
      seedDependents.insert(op);
    }
    // Zero gradients and recomputed values take the stage of the user that runs
    // first, which in the backward pass is the highest stage.
    for (Operation *op : llvm::reverse(backwardOps)) {
      if (seedDependents.contains(op))
        continue;
      int32_t maxUserStage = 0;
      for (Operation *user : op->getUsers())
        maxUserStage = std::max(maxUserStage, stages.at(user));
      stages[op] = maxUserStage;
    }
  }

  /// A transfer belongs to the `sendPhase` of the stage of its operand.
  FragmentId getFragmentId(Operation *op, Phase computePhase,
                           Phase sendPhase) const {
    return isa<comm::TransferOp>(op)
               ? FragmentId{sendPhase, getStage(op->getOperand(0))}
               : FragmentId{computePhase, stages.at(op)};
  }

  /// Moves the collectives and input-dependent ops that are invariant across
  /// micro-batches, and their producers, to the prologue. Other local functions
  /// of the weights stay in their stages.
  void hoistToPrologue() {
    for (Operation *op : llvm::reverse(forwardOps)) {
      Value result = op->getResult(0);
      bool isCandidate =
          isa<comm::CommDialect>(op->getDialect()) ||
          dependencies.dependsOnInput(result) ||
          llvm::any_of(op->getUsers(), [&](Operation *user) {
            return fragmentIds.lookup(user).phase == Phase::Prologue;
          });
      if (isCandidate &&
          !dist::getLayout(result).usesAxis(dist::kMicroBatchAxis))
        fragmentIds[op] = {Phase::Prologue, 0};
    }
  }

  bool isWeightOperand(nn::GradientOp gradient, int32_t operandIndex) const {
    return dependencies.isWeight(
        gradient.getForward()->getOperand(operandIndex));
  }

  /// Splits the gradient op of each matmul-like op into one op for the input
  /// gradients and one for the weight gradients.
  void splitMatmulGradients() {
    for (Operation &op : llvm::make_early_inc_range(step)) {
      auto gradient = nn::GradientOp::dynCast(&op);
      if (!gradient || !gradient.getForward()->hasTrait<OpTrait::Multiplies>())
        continue;
      OpBuilder builder(&op);
      for (bool forWeights : {false, true}) {
        SmallVector<int32_t> operandIndices;
        SmallVector<Value> oldResults;
        for (auto [index, result] :
             llvm::zip(gradient.getOperandIndices(), op.getResults()))
          if (isWeightOperand(gradient, index) == forWeights) {
            operandIndices.push_back(index);
            oldResults.push_back(result);
          }
        if (operandIndices.empty())
          continue;
        auto splitOp = nn::GradientOp::create(
            builder, gradient.getForward(), gradient.getResultGradients(),
            operandIndices, ValueRange(oldResults).getTypes());
        for (auto [oldResult, newResult] :
             llvm::zip(oldResults, splitOp->getResults()))
          oldResult.replaceAllUsesWith(newResult);
      }
      op.erase();
    }
  }

  /// Moves to `Phase::BackwardWeight` each backward op whose results only the
  /// updates of its own stage depend on.
  void deferWeightGradients() {
    for (Operation *op : llvm::reverse(backwardOps)) {
      FragmentId weightFragment{Phase::BackwardWeight, stages.at(op)};
      auto gradient = nn::GradientOp::dynCast(op);
      bool isOnCriticalPath =
          isa<comm::TransferOp>(op) ||
          (gradient &&
           !llvm::all_of(gradient.getOperandIndices(), [&](int32_t index) {
             return isWeightOperand(gradient, index);
           }));
      if (!isOnCriticalPath &&
          llvm::all_of(op->getUsers(), [&](Operation *user) {
            return fragmentIds.at(user) == weightFragment;
          }))
        fragmentIds[op] = weightFragment;
    }
  }

  Block &step;
  ValueDependencyAnalysis dependencies;
  SmallVector<Operation *> forwardOps, backwardOps;
  /// The mesh of each stage.
  SmallVector<const dist::Mesh *> stageMeshes;
  /// The stage of each op; for a transfer, the receiving stage.
  llvm::DenseMap<Operation *, int32_t> stages;
  llvm::DenseMap<Operation *, FragmentId> fragmentIds;
};

struct SchedulePass : impl::SchedulePassBase<SchedulePass> {
  void runOnOperation() override {
    Block *step = getStepBody(getOperation());
    if (!step)
      return signalPassFailure();
    FragmentAssigner assigner(*step);
    assigner.run(Settings::fromModule(getOperation()));
    setStageDevices(getOperation(), assigner.getStageDevices());
  }
};

} // namespace
} // namespace meshwright
