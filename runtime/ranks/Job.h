// Joins the job that a launcher started.

#ifndef MESHWRIGHT_RUNTIME_RANKS_JOB_H
#define MESHWRIGHT_RUNTIME_RANKS_JOB_H

#include "runtime/ranks/Rank.h"

#include <memory>

namespace meshwright::runtime {

struct JoinedRank {
  std::unique_ptr<Transport> transport;
  Rank rank;
};

/// Connects to the other ranks and returns this process's rank. Returns nullopt
/// unless a launcher started more than one process.
std::optional<JoinedRank> joinJob(const program::Program &program,
                                  Seconds timeout);

/// Collective. Returns the `message` of every process that the launcher
/// started, over a temporary connection.
std::vector<std::string> allGatherInJob(std::string_view message,
                                        Seconds timeout);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_RANKS_JOB_H
