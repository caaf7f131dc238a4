// The --partition pass: replaces the step function, whose types have global
// shapes, with one function per rank class, whose types have local shapes.
//
// A function contains only the ops on the meshes of its ranks. A
// `comm.transfer` becomes a `comm.send` on ranks that are only in the source
// mesh, and a `comm.recv` on ranks that are only in the target mesh.

#include "dialects/comm/Comm.h"
#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/import/StepResults.h"
#include "passes/partition/RankClasses.h"
#include "passes/strategy/Settings.h"

#include "mlir/IR/IRMapping.h"

#include <format>

using namespace mlir;
using namespace meshwright::dist;

namespace meshwright {
#define GEN_PASS_DEF_PARTITIONPASS
#include "passes/Passes.h.inc"

namespace {

/// Creates the function that `rank` executes. Its local shapes are those of
/// micro-batch 0.
class RankFunctionBuilder {
public:
  RankFunctionBuilder(func::FuncOp step, int64_t rank,
                      SendRecvPlanCache &sendRecvPlans)
      : step(step), rank(rank), sendRecvPlans(sendRecvPlans), builder(step) {}

  func::FuncOp run() {
    auto function = func::FuncOp::create(builder, step.getLoc(),
                                         std::format("rank_{}", rank),
                                         builder.getFunctionType({}, {}));
    builder.setInsertionPointToStart(function.addEntryBlock());
    for (Operation &op : step.front().without_terminator())
      if (auto transfer = dyn_cast<comm::TransferOp>(op))
        cloneTransfer(transfer);
      else if (isOnLocalRank(op.getNumResults() > 0 ? op.getResult(0)
                                                    : op.getOperand(0)))
        cloneOp(&op);
    cloneReturn(function);
    return function;
  }

private:
  bool isOnLocalRank(Value value) const {
    return getDeviceMesh(value).contains(rank);
  }

  Type getLocalType(Value value) {
    Type &type = localTypes[value.getType()];
    if (!type)
      type = cast<RankedTensorType>(value.getType())
                 .clone(getLayout(value).getLocalShape(
                     getDeviceMesh(value).getCoordinate(rank)));
    return type;
  }

  void cloneOp(Operation *op) {
    Operation *localOp = builder.clone(*op, mapping);
    for (Value result : localOp->getResults())
      result.setType(getLocalType(result));
    if (comm::isCollective(op))
      localOp->setAttr("ranks",
                       builder.getDenseI64ArrayAttr(
                           getDeviceMesh(op->getResult(0))
                               .getGroup(rank, comm::getMeshAxes(op))));
  }

  static std::vector<int64_t> getPeerRanks(ArrayRef<Message> messages) {
    std::vector<int64_t> peers;
    for (const Message &message : messages)
      peers.push_back(message.peer);
    llvm::sort(peers);
    return peers;
  }

  void cloneTransfer(comm::TransferOp op) {
    bool isSender = isOnLocalRank(op.getInput()),
         isReceiver = isOnLocalRank(op);
    if (isSender == isReceiver)
      return isSender ? cloneOp(op) : void();
    LayoutAttr source = getLayoutAttr(op.getInput()),
               target = getLayoutAttr(op);
    const RankSendRecvPlan &rankPlan =
        sendRecvPlans.getPlan(source, target, 0).at(rank);
    Operation *localOp =
        isSender ? comm::SendOp::create(builder, op.getLoc(),
                                        mapping.lookup(op.getInput()), target,
                                        getPeerRanks(rankPlan.sends))
                 : comm::RecvOp::create(builder, op.getLoc(), getLocalType(op),
                                        source, getPeerRanks(rankPlan.receives))
                       .getOperation();
    localOp->setDiscardableAttrs(op->getDiscardableAttrDictionary());
    if (isReceiver)
      mapping.map(op.getResult(), localOp->getResult(0));
  }

  /// Returns from `function` those results that are on a mesh of `rank`: the
  /// loss (result 0), without a name, the outputs and the assignments.
  void cloneReturn(func::FuncOp function) {
    Operation *terminator = step.front().getTerminator();
    SmallVector<Value> results;
    SmallVector<DictionaryAttr> resultAttrs;
    for (auto [index, value] : llvm::enumerate(terminator->getOperands())) {
      if (!isOnLocalRank(value) || (index > 0 && !getOutputName(step, index) &&
                                    !getAssignedName(step, index)))
        continue;
      results.push_back(mapping.lookup(value));
      resultAttrs.push_back(index == 0 ? builder.getDictionaryAttr({})
                                       : step.getResultAttrDict(index));
    }
    func::ReturnOp::create(builder, terminator->getLoc(), results)
        ->setDiscardableAttrs(terminator->getDiscardableAttrDictionary());
    function.setType(
        builder.getFunctionType({}, ValueRange(results).getTypes()));
    function.setAllResultAttrs(resultAttrs);
  }

  func::FuncOp step;
  int64_t rank;
  SendRecvPlanCache &sendRecvPlans;
  OpBuilder builder;
  IRMapping mapping;
  /// Maps a type with a global shape to the type with its local shape.
  llvm::DenseMap<Type, Type> localTypes;
};

struct PartitionPass : impl::PartitionPassBase<PartitionPass> {
  using Base::Base;

  void runOnOperation() override {
    Block *step = getStepBody(getOperation());
    if (!step)
      return signalPassFailure();
    int64_t rankCount = countRanks(getOperation());
    if (rank >= rankCount) {
      emitError(getOperation().getLoc())
          << "rank is " << rank.getValue() << "; expected less than "
          << rankCount << ", the number of ranks in the meshes";
      return signalPassFailure();
    }
    // Channel IDs are assigned before cloning, so that all ranks agree on them.
    Builder builder(&getContext());
    int64_t nextChannelId = 0;
    for (Operation &op : *step)
      if (isa<comm::CommDialect>(op.getDialect()))
        op.setAttr(kChannelIdAttrName,
                   builder.getI64IntegerAttr(nextChannelId++));

    SendRecvPlanCache sendRecvPlans;
    std::vector<std::vector<int64_t>> rankClasses{{rank}};
    if (rank < 0)
      rankClasses = classifyRanks(
          *step, rankCount, Settings::fromModule(getOperation()).microBatches,
          sendRecvPlans);
    auto stepFunction = cast<func::FuncOp>(step->getParentOp());
    for (const std::vector<int64_t> &classRanks : rankClasses)
      RankFunctionBuilder(stepFunction, classRanks.front(), sendRecvPlans)
          .run()
          ->setAttr(kRanksAttrName, builder.getDenseI64ArrayAttr(classRanks));
    stepFunction.erase();
  }
};

} // namespace
} // namespace meshwright
