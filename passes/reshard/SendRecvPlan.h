// Plans the point-to-point messages of an all-to-all, permute or transfer. Each
// rank receives exactly the elements of its target shard that are not in its
// source shard.

#ifndef MESHWRIGHT_PASSES_RESHARD_SENDRECVPLAN_H
#define MESHWRIGHT_PASSES_RESHARD_SENDRECVPLAN_H

#include "passes/reshard/ShardIntersection.h"

#include <map>
#include <vector>

namespace meshwright {

/// A message to or from the rank `peer`.
struct Message {
  int64_t peer = 0;
  /// The payload is the concatenation of these regions.
  SmallVector<CopyRegion, 1> regions;

  /// Returns the number of elements in the payload.
  int64_t getElementCount() const;
};

/// The copies and messages of one rank.
struct RankSendRecvPlan {
  /// The regions that the rank copies from its own source shard.
  SmallVector<CopyRegion, 1> localCopies;
  /// Sorted by peer in cyclic order, starting after the rank itself.
  std::vector<Message> sends, receives;
};

/// Has an entry for each rank of the source mesh and of the target mesh.
using SendRecvPlan = std::map<int64_t, RankSendRecvPlan>;

/// `source` and `target` must be partial along the same axes. Their meshes may
/// otherwise differ in shape and in ranks.
SendRecvPlan planSendRecv(const dist::Layout &source,
                          const dist::Layout &target, int64_t microBatch = 0);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_RESHARD_SENDRECVPLAN_H
