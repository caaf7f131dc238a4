// A latency-bandwidth model of ring collectives and point-to-point exchanges.

#ifndef MESHWRIGHT_PLANNER_COST_COMMUNICATIONCOST_H
#define MESHWRIGHT_PLANNER_COST_COMMUNICATIONCOST_H

#include "planner/cost/Cluster.h"

#include <span>

namespace meshwright::planner {

/// The number of ranks in a process group, and of hosts that they occupy.
struct GroupTopology {
  int64_t rankCount = 1, hostCount = 1;

  static GroupTopology fromRanks(std::span<const int32_t> ranks,
                                 const Cluster &cluster);
  /// Returns the topology of the ranks 0, `stride`, 2 * `stride`, ...
  static GroupTopology fromStride(int64_t rankCount, int64_t stride,
                                  const Cluster &cluster);
};

/// Returns the duration of a ring all-gather or reduce-scatter whose unsharded
/// buffer has `bytes`. An all-reduce takes twice as long.
double estimateRingSeconds(double bytes, GroupTopology topology,
                           const Cluster &cluster);

/// Returns the duration of the `program::Exchange` `launch` on the first rank
/// of `rankProgram`.
double estimateExchangeSeconds(const program::Launch &launch,
                               int32_t microBatch,
                               const program::RankProgram &rankProgram,
                               const Cluster &cluster);

/// Returns the ID that matches `launch`, a collective or an exchange, with its
/// counterparts on other ranks. It is negative for the communication of
/// gradient and ZeRO buckets.
int64_t getChannelId(const program::Launch &launch);

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_COST_COMMUNICATIONCOST_H
