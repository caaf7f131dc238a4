// Queries the CUDA driver for the properties of the GPUs that a run would use.

#ifndef MESHWRIGHT_TOOLS_MESHWRIGHT_MEASURE_VISIBLEGPUS_H
#define MESHWRIGHT_TOOLS_MESHWRIGHT_MEASURE_VISIBLEGPUS_H

#include <cstddef>

namespace meshwright::tool {

/// The GPUs that `CUDA_VISIBLE_DEVICES` selects. The members other than `count`
/// describe the first, which rank 0 uses.
struct VisibleGpus {
  int count = 0;
  char name[256] = {};
  int smCount = 0, computeCapabilityMajor = 0, computeCapabilityMinor = 0;
  size_t memoryBytes = 0;
};

/// Queries in a child process, because a process that has initialized CUDA
/// cannot fork ranks. Throws an `InputError` if there is no GPU.
VisibleGpus queryVisibleGpus();

/// Returns the free memory of the first visible GPU. Call it only in the
/// process of a rank.
size_t queryFreeGpuBytes();

} // namespace meshwright::tool

#endif // MESHWRIGHT_TOOLS_MESHWRIGHT_MEASURE_VISIBLEGPUS_H
