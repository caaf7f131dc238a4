// Small models whose step time depends mainly on one cost-model parameter.

#ifndef MESHWRIGHT_TOOLS_MESHWRIGHT_MEASURE_MICROBENCHMARKS_H
#define MESHWRIGHT_TOOLS_MESHWRIGHT_MEASURE_MICROBENCHMARKS_H

#include "planner/cost/Cluster.h"

#include <vector>

namespace meshwright::tool {

struct Microbenchmark {
  /// The parameter that is fitted to this benchmark.
  double planner::Cluster::*parameter;
  std::string description;
  /// The contents of a model file and a strategy file.
  std::string model, strategy;
};

/// Includes benchmarks of the intra-host links if `rankCount` is greater
/// than 1.
std::vector<Microbenchmark> createMicrobenchmarks(program::Device device,
                                                  int64_t rankCount);

} // namespace meshwright::tool

#endif // MESHWRIGHT_TOOLS_MESHWRIGHT_MEASURE_MICROBENCHMARKS_H
