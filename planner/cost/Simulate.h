// A discrete-event simulation of one training step of a compiled program.

#ifndef MESHWRIGHT_PLANNER_COST_SIMULATE_H
#define MESHWRIGHT_PLANNER_COST_SIMULATE_H

#include "planner/cost/Cluster.h"

#include <vector>

namespace meshwright::planner {

struct TimedLaunch {
  const program::Launch *launch;
  const program::Task *task;
  /// In seconds from the start of the step.
  double startTime = 0, endTime = 0;
};

struct Simulation {
  /// For each `RankProgram`, the launches of the step in program order.
  std::vector<std::vector<TimedLaunch>> timelines;
  double stepSeconds = 0;
};

/// Simulates the first rank of each `RankProgram` as the representative of its
/// rank class. A launch waits for the same dependencies as in the runtime, and
/// communication also waits for its peers. Kernels of all streams are
/// serialized on the GPU; communication overlaps with them. The result points
/// into `program`.
Simulation simulateStep(const program::Program &program,
                        const Cluster &cluster);

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_COST_SIMULATE_H
