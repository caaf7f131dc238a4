// Fits the parameters of the cost model to the local machine.

#ifndef MESHWRIGHT_TOOLS_MESHWRIGHT_MEASURE_CALIBRATION_H
#define MESHWRIGHT_TOOLS_MESHWRIGHT_MEASURE_CALIBRATION_H

#include "planner/cost/Cluster.h"

#include <functional>

namespace meshwright::tool {

/// Times one microbenchmark per parameter, then adjusts the parameters until
/// the simulated step times match the measured ones. A parameter that one host
/// cannot measure keeps its default value, as `Cluster::provenance` records.
/// Calls `printLine` to report progress.
planner::Cluster
calibrateCluster(program::Device device,
                 const std::function<void(const std::string &)> &printLine);

} // namespace meshwright::tool

#endif // MESHWRIGHT_TOOLS_MESHWRIGHT_MEASURE_CALIBRATION_H
