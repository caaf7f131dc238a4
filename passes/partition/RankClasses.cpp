#include "passes/partition/RankClasses.h"

#include "passes/partition/MicroBatchGroups.h"

#include "llvm/ADT/SetVector.h"

#include <map>

using namespace mlir;
using namespace meshwright::dist;

namespace meshwright {

/// The serialized shapes of a rank's shards and messages. Two ranks are in one
/// class if and only if their signatures are equal.
using RankSignature = std::vector<int64_t>;

/// Whether `op` is lowered to the messages of a `SendRecvPlan`.
static bool usesSendRecv(Operation *op) {
  return isa<comm::AllToAllOp, comm::PermuteOp, comm::TransferOp>(op);
}

/// Appends the sizes and strides of `regions`, but not their offsets.
static void appendToSignature(RankSignature &signature,
                              ArrayRef<CopyRegion> regions) {
  signature.push_back(std::ssize(regions));
  for (const CopyRegion &region : regions)
    for (const exec::StridedIndexMap *indexMap :
         {&region.source, &region.target}) {
      signature.push_back(std::ssize(indexMap->modes));
      for (exec::StridedIndexMap::Mode mode : indexMap->modes)
        signature.insert(signature.end(), {mode.size, mode.stride});
    }
}

static void appendToSignature(RankSignature &signature,
                              const RankSendRecvPlan &rankPlan) {
  appendToSignature(signature, rankPlan.localCopies);
  for (const auto *messages : {&rankPlan.sends, &rankPlan.receives}) {
    signature.push_back(std::ssize(*messages));
    for (const Message &message : *messages)
      appendToSignature(signature, message.regions);
  }
}

std::vector<std::vector<int64_t>>
classifyRanks(Block &step, int64_t rankCount, int64_t microBatchCount,
              SendRecvPlanCache &sendRecvPlans) {
  llvm::SetVector<LayoutAttr> layouts;
  llvm::SetVector<std::pair<LayoutAttr, LayoutAttr>> sendRecvLayouts;
  for (Operation &op : step) {
    for (Value result : op.getResults())
      layouts.insert(getLayoutAttr(result));
    if (usesSendRecv(&op))
      sendRecvLayouts.insert(
          {getLayoutAttr(op.getOperand(0)), getLayoutAttr(op.getResult(0))});
  }

  std::vector<RankSignature> signatures(rankCount);
  for (Interval microBatchGroup :
       groupMicroBatchesByShape(step, microBatchCount)) {
    for (auto [layoutIndex, layout] : llvm::enumerate(layouts)) {
      const Mesh &mesh = *layout.getValue().mesh;
      SmallVector<Factor, 4> factors = layout.getValue().getFactors();
      for (int64_t rank : mesh.getRanks()) {
        Coordinate coordinate = mesh.getCoordinate(rank, microBatchGroup.begin);
        // Complemented, so that the index cannot be mistaken for a size.
        signatures[rank].push_back(~static_cast<int64_t>(layoutIndex));
        for (const Factor &factor : factors)
          signatures[rank].push_back(factor.getShard(mesh, coordinate).size());
      }
    }
    for (auto [source, target] : sendRecvLayouts)
      for (const auto &[rank, rankPlan] :
           sendRecvPlans.getPlan(source, target, microBatchGroup.begin))
        appendToSignature(signatures[rank], rankPlan);
  }

  std::map<RankSignature, size_t> classIndices;
  std::vector<std::vector<int64_t>> classes;
  for (int64_t rank : llvm::seq(rankCount)) {
    auto [entry, inserted] =
        classIndices.try_emplace(std::move(signatures[rank]), classes.size());
    if (inserted)
      classes.emplace_back();
    classes[entry->second].push_back(rank);
  }
  return classes;
}

} // namespace meshwright
