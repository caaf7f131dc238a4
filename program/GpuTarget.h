// The GPU architectures that programs are compiled for, and their parameters.

#ifndef MESHWRIGHT_PROGRAM_GPUTARGET_H
#define MESHWRIGHT_PROGRAM_GPUTARGET_H

#include <cstdint>
#include <utility>

namespace meshwright::program {

/// A program for `Sm80` has only generic kernels, which run on Ampere and every
/// later GPU. A program for `Sm90` adds kernels that only Hopper GPUs use.
enum class GpuArchitecture : uint8_t { Sm80, Sm90 };

struct GpuTarget {
  /// The PTX target.
  const char *name;
  /// Of the architecture's largest GPU. It sizes grids, and affects only speed.
  int64_t smCount;
  int64_t maxSharedMemoryBytesPerBlock;
};

constexpr GpuTarget getGpuTarget(GpuArchitecture architecture) {
  switch (architecture) {
  case GpuArchitecture::Sm80:
    return {"sm_80", 108, 163 << 10};
  case GpuArchitecture::Sm90:
    return {"sm_90a", 132, 227 << 10};
  }
  std::unreachable();
}

} // namespace meshwright::program

#endif // MESHWRIGHT_PROGRAM_GPUTARGET_H
