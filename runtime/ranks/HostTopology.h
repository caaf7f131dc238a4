// Determines which ranks of a job share a machine, a CPU affinity mask and a
// loopback interface.

#ifndef MESHWRIGHT_RUNTIME_RANKS_HOSTTOPOLOGY_H
#define MESHWRIGHT_RUNTIME_RANKS_HOSTTOPOLOGY_H

#include <cstdint>
#include <optional>
#include <span>

namespace meshwright::runtime {

/// Identifies the machine, container and cores of a process.
struct ProcessLocation {
  /// Checksum of the kernel's boot ID, which all containers of a machine share.
  uint64_t machineId;
  /// Checksum of the network namespace and the host name; unique within a
  /// machine.
  uint64_t containerId;
  /// Checksum of the CPU affinity mask.
  uint64_t affinityId;
  /// The value of `LOCAL_RANK`, or -1 if it is unset.
  int64_t localRank = -1;
};

ProcessLocation getProcessLocation(std::optional<int> localRank);

struct HostTopology {
  /// Unique among the ranks of a machine. Equals `LOCAL_RANK` if those values
  /// are unique; otherwise the ranks are numbered consecutively, container by
  /// container.
  int indexOnHost;
  /// Whether all ranks can reach each other through the loopback interface.
  bool allOnOneHost;
  /// The number of ranks, including this one, with the same affinity mask.
  int ranksSharingCores;
};

/// Returns the topology as seen from `rank`. `locations` is indexed by rank.
HostTopology getHostTopology(std::span<const ProcessLocation> locations,
                             int rank);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_RANKS_HOSTTOPOLOGY_H
