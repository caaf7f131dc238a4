// Verifiers of the ops in Training.td.

#include "dialects/exec/Exec.h"
#include "dialects/exec/OpChecker.h"

using namespace mlir;

namespace meshwright::exec {

/// Checks that each of `buckets` is an `exec.bucket`, with an update rule if
/// `requiresRule`.
static LogicalResult verifyBuckets(Operation *op, ValueRange buckets,
                                   bool requiresRule) {
  for (Value value : buckets) {
    auto bucket = value.getDefiningOp<BucketOp>();
    if (!bucket)
      return op->emitOpError(
          "has a bucket operand that is not the result of 'exec.bucket'");
    if (requiresRule && !bucket.isUpdated())
      return op->emitOpError()
             << "uses bucket " << bucket.getIndex()
             << ", which is frozen; expected a bucket with an update rule";
  }
  return success();
}

static LogicalResult verifyFp8Slot(auto op) {
  return OpChecker(op).template requireEqual<size_t>(
      "the number of FP8 buffers", op.getFp8Buffers().size(),
      op.getFp8Index() ? 2 : 0);
}

LogicalResult BucketOp::verify() {
  if (failed(verifyFp8Slot(*this)))
    return failure();
  OpChecker check(*this);
  check.require(!getMembers().empty(), "has no members; expected at least one");
  for (Operation *user : getResult().getUsers())
    check.require(isa<InitializeWeightsOp, RefreshWeightsOp, ReadWeightsOp,
                      ZeroGradientsOp, AddGradientOp, AssignWeightOp,
                      ReduceTotalsOp, OptimizerStepOp>(user),
                  "is used by '", user->getName(),
                  "'; expected an op that takes a bucket");
  if (ArrayAttr rules = getMemberRulesAttr())
    check.requireEqual("the member rule count", rules.size(),
                       getMembers().size());
  int64_t end = 0;
  for (auto member : getMembers().getAsRange<BucketMemberAttr>()) {
    check.require(
        member.getOffset() >= end && member.getOffset() % kAlignment == 0,
        "has ", member.getLabel(), " at offset ", member.getOffset(),
        "; expected a multiple of ", kAlignment, " that is at least ", end);
    end = member.getOffset() + member.getSize();
  }
  return check.require(end <= getElementCount(getResult()),
                       "has members up to element ", end, " of ",
                       getElementCount(getResult()),
                       "; expected all members within the bucket");
}

LogicalResult InitializeWeightsOp::verify() {
  if (failed(verifyBuckets(*this, getBucket(), /*requiresRule=*/false)))
    return failure();
  ArrayAttr members = getBucket().getDefiningOp<BucketOp>().getMembers();
  OpChecker check(*this);
  check.requireEqual("the value count", getValues().size(), members.size());
  for (auto [value, member] :
       llvm::zip(getValues(), members.getAsRange<BucketMemberAttr>()))
    check.requireElementCount(member.getLabel().getValue(), value,
                              member.getSize());
  return check;
}

LogicalResult RefreshWeightsOp::verify() {
  return verifyBuckets(*this, getBucket(), /*requiresRule=*/false);
}

LogicalResult ReadWeightsOp::verify() {
  if (failed(verifyBuckets(*this, getBucket(), /*requiresRule=*/false)))
    return failure();
  OpChecker check(*this);
  for (Value result : getResults())
    check.requireElementCount("a result", result, getElementCount(getBucket()));
  return check.requireSameElementType("the weights", getWeights(), getBucket());
}

LogicalResult ZeroGradientsOp::verify() {
  return verifyBuckets(*this, getBucket(), /*requiresRule=*/true);
}

/// Checks that `value` has the size of the member that `op` accesses.
static LogicalResult verifyMemberValue(auto op, StringRef description,
                                       Value value) {
  auto bucket = op.getBucket().template getDefiningOp<BucketOp>();
  if (op.getMember() < 0 ||
      std::cmp_greater_equal(op.getMember(), bucket.getMembers().size()))
    return op.emitOpError()
           << "has member " << op.getMember() << "; expected less than "
           << bucket.getMembers().size();
  return OpChecker(op).requireElementCount(
      description, value, bucket.getMember(op.getMember()).getSize());
}

LogicalResult AddGradientOp::verify() {
  if (failed(verifyBuckets(*this, getBucket(), /*requiresRule=*/true)))
    return failure();
  return verifyMemberValue(*this, "the gradient", getGradient());
}

LogicalResult AssignWeightOp::verify() {
  if (failed(verifyBuckets(*this, getBucket(), /*requiresRule=*/false)))
    return failure();
  if (getBucket().getDefiningOp<BucketOp>().isUpdated())
    return emitOpError("assigns to a trained bucket; expected a frozen one");
  return verifyMemberValue(*this, "the value", getValue());
}

LogicalResult ReduceTotalsOp::verify() {
  if (failed(verifyBuckets(*this, getBuckets(), /*requiresRule=*/true)))
    return failure();
  return OpChecker(*this)
      .requireElementCount("the loss", getLocalLoss(), 1)
      .requireElementCount("the result", getTotals(), 2);
}

LogicalResult OptimizerStepOp::verify() {
  if (getOps<UpdateTensorOp>().empty())
    for (Operation &op : *getBody())
      if (!isa<UpdateOp>(op))
        return emitOpError() << "contains '" << op.getName()
                             << "'; expected only 'exec.update'";
  return verifyBuckets(*this, getBuckets(), /*requiresRule=*/true);
}

LogicalResult UpdateOp::verify() {
  OpChecker check(*this);
  for (auto [index, operand] :
       llvm::enumerate(getOperands().drop_back(getFp8Buffers().size())))
    check.requireElementCount("operand " + Twine(index), operand,
                              getElementCount(getWeights()));
  return failed(check) ? failure() : verifyFp8Slot(*this);
}

/// Checks that `op` names a rule with `stateCount` states.
static LogicalResult verifyRuleUse(auto op, size_t stateCount,
                                   SymbolTableCollection &symbols) {
  auto rule =
      symbols.lookupNearestSymbolFrom<UpdateRuleOp>(op, op.getRuleAttr());
  if (!rule)
    return op.emitOpError() << "refers to " << op.getRuleAttr()
                            << ", which is not an 'exec.update_rule'";
  return OpChecker(op).requireEqual("the state count", stateCount,
                                    rule.getStateNames().size());
}

LogicalResult UpdateOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyRuleUse(*this, getStates().size(), symbols);
}

LogicalResult UpdateTensorOp::verifySymbolUses(SymbolTableCollection &symbols) {
  if (getValues().empty() ||
      !llvm::equal(getValues().getTypes(), getResultTypes()))
    return emitOpError("must have a weight, and a result for each value");
  return verifyRuleUse(*this, getValues().size() - 1, symbols);
}

LogicalResult UpdateRuleOp::verify() {
  OpChecker check(*this);
  if (ArrayAttr shapes = getStateShapesAttr())
    check.requireEqual("the state shape count", shapes.size(),
                       getStateNames().size());
  else
    for (Operation &op : *getBody())
      check.require(isa<ConstantOp, HyperparameterOp, MapOp, YieldOp>(op),
                    "contains '", op.getName(),
                    "'; expected only element-wise ops");
  return check.requireEqual<size_t>("the argument count",
                                    getBody()->getNumArguments(),
                                    FirstState + getStateNames().size());
}

LogicalResult YieldOp::verify() {
  return OpChecker(*this).requireEqual(
      "the value count", getValues().size(),
      1 + getParentOp().getStateNames().size());
}

} // namespace meshwright::exec
