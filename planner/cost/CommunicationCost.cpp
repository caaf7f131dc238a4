#include "planner/cost/CommunicationCost.h"

#include "planner/cost/Arithmetic.h"

#include <algorithm>
#include <cmath>
#include <set>

using namespace meshwright::program;

namespace meshwright::planner {

GroupTopology GroupTopology::fromRanks(std::span<const int32_t> ranks,
                                       const Cluster &cluster) {
  std::set<int64_t> hosts;
  for (int32_t rank : ranks)
    hosts.insert(rank / cluster.gpusPerHost);
  return {std::ssize(ranks), std::ssize(hosts)};
}

GroupTopology GroupTopology::fromStride(int64_t rankCount, int64_t stride,
                                        const Cluster &cluster) {
  return {
      rankCount,
      std::min(rankCount, (rankCount - 1) * stride / cluster.gpusPerHost + 1)};
}

double estimateRingSeconds(double bytes, GroupTopology topology,
                           const Cluster &cluster) {
  double rankCount = toDouble(topology.rankCount);
  double hostCount = toDouble(topology.hostCount);
  if (rankCount == 1)
    return 0;
  // Inter-host traffic uses the NICs of all of the group's ranks on a host.
  double bandwidth =
      hostCount == 1
          ? cluster.linkBandwidth
          : std::min(cluster.linkBandwidth,
                     cluster.networkBandwidth * rankCount / hostCount);
  return cluster.linkLatency + cluster.networkLatency * std::log2(hostCount) +
         bytes * (rankCount - 1) / rankCount / bandwidth;
}

double estimateExchangeSeconds(const Launch &launch, int32_t microBatch,
                               const RankProgram &rankProgram,
                               const Cluster &cluster) {
  // Indexed by [is inter-host][is a send].
  double bytes[2][2] = {};
  for (size_t index = 0; index < launch.operands.size(); ++index) {
    int64_t peer = rankProgram.resolveValue(
        std::get<Exchange>(launch.call).peers[index], 0, microBatch);
    bool isInterHost = peer / cluster.gpusPerHost !=
                       rankProgram.ranks.front() / cluster.gpusPerHost;
    const Operand &message = launch.operands[index];
    bytes[isInterHost][message.isRead] += toDouble(message.byteCount);
  }
  double intraHostBytes = std::ranges::max(bytes[0]);
  double interHostBytes = std::ranges::max(bytes[1]);
  return cluster.linkLatency +
         (interHostBytes > 0 ? cluster.networkLatency : 0) +
         std::max(intraHostBytes / cluster.linkBandwidth,
                  interHostBytes / cluster.networkBandwidth);
}

int64_t getChannelId(const Launch &launch) {
  const auto *collective = std::get_if<Collective>(&launch.call);
  return collective ? collective->channelId
                    : std::get<Exchange>(launch.call).channelId;
}

} // namespace meshwright::planner
