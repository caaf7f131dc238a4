// A roofline model of the duration of one launch.

#ifndef MESHWRIGHT_PLANNER_COST_LAUNCHCOST_H
#define MESHWRIGHT_PLANNER_COST_LAUNCHCOST_H

#include "planner/cost/Cluster.h"

namespace meshwright::planner {

/// Returns the FLOPs of a GEMM or attention launch, and 0 for other launches.
double countFlops(const program::Launch &launch);

/// Returns the bytes that `launch` reads plus the bytes that it writes. For
/// communication and host-device copies, returns the larger of the two.
int64_t getTransferredBytes(const program::Launch &launch);

/// Returns how long `launch` occupies the GPU or the interconnect, on the first
/// rank of `rankProgram`. `launch` must be an element of one of its fragments.
double estimateLaunchSeconds(const program::Launch &launch, int32_t microBatch,
                             const program::RankProgram &rankProgram,
                             const program::Program &program,
                             const Cluster &cluster);

/// Returns the term of `estimateLaunchSeconds` that is independent of the
/// operand sizes.
double estimateLaunchLatency(const program::Launch &launch,
                             const Cluster &cluster);

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_COST_LAUNCHCOST_H
