#include "passes/reshard/SendRecvPlan.h"

#include "llvm/ADT/STLExtras.h"

#include <algorithm>
#include <utility>

using namespace meshwright::dist;

namespace meshwright {

int64_t Message::getElementCount() const {
  int64_t elementCount = 0;
  for (const CopyRegion &region : regions)
    elementCount += region.size();
  return elementCount;
}

/// Returns a coordinate in the replica of `source` that sends to `targetRank`,
/// the rank at `targetIndex` of the target mesh. A rank that is also in the
/// source mesh uses its own replica. Between meshes that are sharded alike, a
/// rank uses the replica at its own coordinate. Otherwise the replicas are
/// assigned round-robin.
static Coordinate selectReplica(const Layout &source, ShardRef target,
                                int64_t targetRank, int64_t targetIndex) {
  const Mesh &mesh = *source.mesh;
  int64_t microBatch = target.coordinate.microBatch;
  Coordinate replica{Shape(mesh.getNumAxes(), 0), microBatch};
  if (mesh.contains(targetRank))
    replica = mesh.getCoordinate(targetRank, microBatch);
  else if (mesh.getShape() == target.layout.mesh->getShape() &&
           source.getShardedAxes() == target.layout.getShardedAxes())
    replica = target.coordinate;
  else
    mesh.setIndexInGroup(replica, source.getReplicatedAxes(), targetIndex);
  for (Axis axis : source.getPartialAxes())
    replica.axisIndices[axis] = target.coordinate[axis];
  return replica;
}

/// For a factor of size `extent` that is sharded along `axes`, appends to
/// `owners` each coordinate whose shard intersects `required`. The appended
/// coordinates equal `coordinate` on all other axes.
static void collectOwners(const Mesh &mesh, ArrayRef<Axis> axes, int64_t extent,
                          Interval required, Coordinate coordinate,
                          SmallVector<Coordinate> &owners) {
  required = {std::max<int64_t>(required.begin, 0),
              std::min(required.end, extent)};
  if (required.size() <= 0)
    return;
  if (axes.empty())
    return owners.push_back(coordinate);
  Axis axis = axes.front();
  int64_t shardCount = mesh.getAxisSize(axis);
  int64_t shardSize = getShardInterval(extent, 0, shardCount).size();
  for (int64_t index = required.begin / shardSize;
       index * shardSize < required.end; ++index) {
    if (axis != kMicroBatchAxis)
      coordinate.axisIndices[axis] = index;
    else if (index != coordinate.microBatch)
      continue;
    Interval shard = getShardInterval(extent, index, shardCount);
    collectOwners(mesh, axes.drop_front(), shard.size(),
                  {required.begin - shard.begin, required.end - shard.begin},
                  coordinate, owners);
  }
}

/// Returns the smallest interval that contains all global indices of `shard` in
/// dimension `dim`.
static Interval getBoundingInterval(ShardRef shard, size_t dim) {
  int64_t firstIndex = 0, lastIndex = 0;
  for (const Factor &factor : shard.layout.dims[dim]) {
    Interval interval = factor.getShard(*shard.layout.mesh, shard.coordinate);
    if (interval.size() == 0)
      return {};
    firstIndex = firstIndex * factor.size + interval.begin;
    lastIndex = lastIndex * factor.size + interval.end - 1;
  }
  return {firstIndex, lastIndex + 1};
}

/// Returns the coordinates in `replica` whose `source` shards intersect
/// `target`. Tests only the shards within the bounding intervals of `target`,
/// so that planning is not quadratic in the number of ranks.
static SmallVector<Coordinate>
findSenders(const Layout &source, ShardRef target, const Coordinate &replica) {
  SmallVector<Coordinate> senders{replica};
  for (auto [dim, dimension] : llvm::enumerate(source.dims)) {
    Interval bounds = getBoundingInterval(target, dim);
    if (bounds.size() == 0)
      return {};
    int64_t stride = getElementCount(dimension);
    for (const Factor &factor : dimension) {
      stride /= factor.size;
      int64_t first = bounds.begin / stride, last = (bounds.end - 1) / stride;
      // If `bounds` crosses a more major factor, any index of `factor` may
      // occur.
      Interval factorBounds{0, factor.size};
      if (first / factor.size == last / factor.size)
        factorBounds = {first % factor.size, last % factor.size + 1};
      for (const Coordinate &sender : std::exchange(senders, {}))
        collectOwners(*source.mesh, factor.axes, factor.size, factorBounds,
                      sender, senders);
    }
    llvm::erase_if(senders, [&](const Coordinate &sender) {
      return countCommonIndices({source, sender}, target, dim) == 0;
    });
  }
  return senders;
}

SendRecvPlan planSendRecv(const Layout &source, const Layout &target,
                          int64_t microBatch) {
  SendRecvPlan plan;
  for (int64_t rank : source.mesh->getRanks())
    plan.try_emplace(rank);
  for (auto [index, rank] : llvm::enumerate(target.mesh->getRanks())) {
    RankSendRecvPlan &rankPlan = plan[rank];
    Coordinate coordinate = target.mesh->getCoordinate(rank, microBatch);
    ShardRef targetShard{target, coordinate};
    Coordinate replica =
        selectReplica(source, targetShard, rank, static_cast<int64_t>(index));
    for (const Coordinate &sender : findSenders(source, targetShard, replica)) {
      SmallVector<CopyRegion, 1> regions =
          intersectShards({source, sender}, targetShard);
      int64_t peer = source.mesh->getRank(sender);
      if (peer == rank) {
        rankPlan.localCopies = regions;
        continue;
      }
      rankPlan.receives.push_back({peer, regions});
      plan[peer].sends.push_back({rank, regions});
    }
  }
  for (auto &[rank, rankPlan] : plan)
    for (auto *messages : {&rankPlan.sends, &rankPlan.receives})
      std::ranges::sort(*messages, {}, [&](const Message &message) {
        return std::pair(message.peer < rank, message.peer);
      });
  return plan;
}

} // namespace meshwright
