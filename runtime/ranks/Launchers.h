// Reads the environment variables of mpirun, torchrun and srun.

#ifndef MESHWRIGHT_RUNTIME_RANKS_LAUNCHERS_H
#define MESHWRIGHT_RUNTIME_RANKS_LAUNCHERS_H

#include "runtime/ranks/Rendezvous.h"

#include <map>

namespace meshwright::runtime {

using Environment = std::map<std::string, std::string>;

Environment readEnvironment();

/// The rank of this process and the size of the job that a launcher started.
struct LaunchedJob {
  int rank, size;
  /// The environment variable that `size` is from.
  std::string_view sizeVariable;
  bool usesMpi;
};

// These functions throw an `InputError` if a variable is malformed.

/// Returns the job of the innermost launcher. Returns nullopt if there is no
/// launcher or it started one process; that process then starts all ranks.
std::optional<LaunchedJob> findLaunchedJob(const Environment &environment);

/// Returns the address on which rank 0 of `job` listens, and the job ID.
RendezvousAddress getRendezvousAddress(const Environment &environment,
                                       const LaunchedJob &job);

/// Returns `LOCAL_RANK`, if it is set.
std::optional<int> getLocalRank(const Environment &environment);

/// Returns the first host of a Slurm host list: "gpu07" of "gpu[07-09],cpu1".
std::string getFirstSlurmHost(std::string_view hostList);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_RANKS_LAUNCHERS_H
