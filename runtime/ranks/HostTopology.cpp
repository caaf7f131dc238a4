#include "runtime/ranks/HostTopology.h"

#include "support/Checksum.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <map>
#include <sched.h>
#include <set>
#include <unistd.h>
#include <vector>

namespace meshwright::runtime {

ProcessLocation getProcessLocation(std::optional<int> localRank) {
  std::array<char, 256> hostName{};
  gethostname(hostName.data(), hostName.size() - 1);
  // If /proc is not mounted, the host name identifies the machine.
  std::string bootId = hostName.data();
  std::ifstream("/proc/sys/kernel/random/boot_id") >> bootId;
  std::error_code ignored;
  std::string networkNamespace =
      std::filesystem::read_symlink("/proc/self/ns/net", ignored);
  cpu_set_t affinity{};
  sched_getaffinity(0, sizeof affinity, &affinity);
  return {computeChecksum(bootId),
          computeChecksum(networkNamespace + hostName.data()),
          computeChecksum(std::as_bytes(std::span(&affinity, 1))),
          localRank.value_or(-1)};
}

HostTopology getHostTopology(std::span<const ProcessLocation> locations,
                             int rank) {
  const ProcessLocation &self = locations[rank];
  HostTopology topology{.allOnOneHost = true};
  std::map<uint64_t, int> firstRankByContainer;
  // One (first rank of the container, rank) pair for each rank on this machine.
  std::vector<std::pair<int, int>> sortKeys;
  std::set<int64_t> localRanks;
  for (int peer = 0; peer < std::ssize(locations); ++peer) {
    const ProcessLocation &other = locations[peer];
    topology.allOnOneHost &= other.machineId == self.machineId &&
                             other.containerId == self.containerId;
    if (other.machineId != self.machineId)
      continue;
    topology.ranksSharingCores += other.affinityId == self.affinityId;
    sortKeys.emplace_back(
        firstRankByContainer.try_emplace(other.containerId, peer).first->second,
        peer);
    if (other.localRank >= 0)
      localRanks.insert(other.localRank);
  }
  std::pair selfKey(firstRankByContainer.at(self.containerId), rank);
  topology.indexOnHost =
      static_cast<int>(localRanks.size() == sortKeys.size()
                           ? self.localRank
                           : std::ranges::count_if(sortKeys, [&](auto key) {
                               return key < selfKey;
                             }));
  return topology;
}

} // namespace meshwright::runtime
