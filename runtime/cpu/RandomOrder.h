// Simulates concurrent streams on one thread by randomizing the launch order.

#ifndef MESHWRIGHT_RUNTIME_CPU_RANDOMORDER_H
#define MESHWRIGHT_RUNTIME_CPU_RANDOMORDER_H

#include "runtime/core/Backend.h"

#include <random>

namespace meshwright::runtime {

/// Returns a random topological order of `launches`, as indices. Each call
/// gives the streams new, widely varying sampling weights, so that some streams
/// run as early and others as late as their dependencies allow.
std::vector<int32_t> sampleLaunchOrder(std::span<const ResolvedLaunch> launches,
                                       std::mt19937_64 &random);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_CPU_RANDOMORDER_H
