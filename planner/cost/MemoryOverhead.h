// Estimates the device memory that a rank needs outside its arena.

#ifndef MESHWRIGHT_PLANNER_COST_MEMORYOVERHEAD_H
#define MESHWRIGHT_PLANNER_COST_MEMORYOVERHEAD_H

#include "planner/cost/Cluster.h"

namespace meshwright::planner {

/// Returns the size of the library workspaces, the input queue, and the
/// allocations of CUDA and NCCL, for one rank of `rankProgram`. Returns 0 for a
/// CPU program.
int64_t estimateOverheadBytes(const program::RankProgram &rankProgram,
                              const program::Program &program,
                              const Cluster &cluster);

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_COST_MEMORYOVERHEAD_H
