// Verifies and serializes `exec.collective` and `exec.exchange`.

#include "dialects/exec/Exec.h"
#include "dialects/exec/OpChecker.h"

using namespace mlir;

namespace meshwright::exec {

LogicalResult CollectiveOp::verify() {
  const dist::Mesh &mesh = getMesh().getValue();
  OpChecker check(*this);
  for (int32_t axis : getAxes())
    check.require(axis >= 0 && axis < mesh.getNumAxes(), "has axis ", axis,
                  "; expected less than ", mesh.getNumAxes());
  if (failed(check))
    return failure();
  int64_t groupSize = mesh.getAxisSize(getAxes());
  check.requireSameElementType("the result", getResult(), getSource());
  if (getKind() == CollectiveKind::ReduceScatter)
    return check.requireElementCount("the source", getSource(),
                                     getElementCount(getResult()) * groupSize);
  return check.requireElementCount(
      "the result", getResult(),
      getElementCount(getSource()) *
          (getKind() == CollectiveKind::AllGather ? groupSize : 1));
}

OpOperand *CollectiveOp::getInPlaceOperand() {
  return getKind() == CollectiveKind::AllReduce ? &getSourceMutable() : nullptr;
}

std::optional<Stream> CollectiveOp::getRequiredStream() {
  return Stream::Communication;
}

void CollectiveOp::serialize(CallSerializer &serializer,
                             program::Launch &launch) {
  launch.call = program::Collective{
      toProgramEnum(getKind()), toProgramEnum(getCombiner()),
      getProgramElementType(getSource()),
      serializer.getGroupIndex(getMesh(), getAxesAttr()), getChannelId()};
  // `program::Collective` lists an in-place buffer twice.
  if (launch.operands.size() == 1) {
    launch.operands.push_back(launch.operands.front());
    launch.operands.front().isWritten = launch.operands.back().isRead = false;
  }
}

LogicalResult ExchangeOp::verify() {
  return OpChecker(*this)
      .require(!getPeers().empty(),
               "has no peers; expected at least one message")
      .requireEqual("the peer count", getPeers().size(),
                    getSent().size() + getReceived().size());
}

std::optional<Stream> ExchangeOp::getRequiredStream() {
  return Stream::Communication;
}

void ExchangeOp::serialize(CallSerializer &serializer,
                           program::Launch &launch) {
  program::Exchange call{
      {},
      getProgramElementType(getSent().empty() ? Value(getReceived().front())
                                              : getSent().front()),
      getChannelId()};
  for (auto peer : getPeers().getAsRange<RankDependentIntAttr>())
    call.peers.push_back(serializer.convertNumber(peer.getValue()));
  launch.call = std::move(call);
}

} // namespace meshwright::exec
