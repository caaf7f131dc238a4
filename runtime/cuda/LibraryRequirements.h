// The version and environment requirements of NCCL and cuDNN. This header
// includes no CUDA header, so that it can be tested without a GPU.

#ifndef MESHWRIGHT_RUNTIME_CUDA_LIBRARYREQUIREMENTS_H
#define MESHWRIGHT_RUNTIME_CUDA_LIBRARYREQUIREMENTS_H

#include "support/Format.h"

#include <format>
#include <map>

namespace meshwright::runtime::cuda {

/// Both libraries encode a version as major * 10000 + minor * 100 + patch.
inline std::string formatVersion(int version) {
  return std::format("{}.{}.{}", version / 10000, version / 100 % 100,
                     version % 100);
}

/// Throws an `InputError` if `version` is less than `minVersion`.
inline void requireVersion(std::string_view library, int version,
                           int minVersion, std::string_view reason) {
  if (version < minVersion)
    throwInputError(
        kNoLocation, "the loaded {} is version {}; expected {} or later, {}",
        library, formatVersion(version), formatVersion(minVersion), reason);
}

inline void checkNcclVersion(int version) {
  requireVersion("NCCL", version, 22707, "the first release for CUDA 13");
}

/// Throws an `InputError` if cuDNN `version` is too old for a GPU of
/// `computeCapabilityMajor`.
inline void checkCudnnVersion(int version, int computeCapabilityMajor,
                              bool hasDeterministicBackward) {
  requireVersion("cuDNN", version, 91002,
                 "since attention has known bugs in 9.10.0 and 9.10.1");
  if (hasDeterministicBackward && computeCapabilityMajor == 10)
    requireVersion("cuDNN", version, 91800,
                   "for the deterministic backward pass of attention on "
                   "compute capability 10");
}

/// Which ranks of a job run on the same GPU as another rank.
struct GpuSharing {
  bool byThisRank = false, byAnyRank = false;
};

/// Returns the variables to set for NCCL, unless the user has set them.
inline std::map<std::string, std::string> getNcclDefaults(bool allOnOneHost,
                                                          GpuSharing sharing) {
  std::map<std::string, std::string> variables;
  if (allOnOneHost)
    variables["NCCL_SOCKET_IFNAME"] = "lo";
  // All ranks of a communicator must select the same network.
  if (allOnOneHost && sharing.byAnyRank)
    variables["NCCL_IB_DISABLE"] = "1";
  return variables;
}

/// Returns a hint that explains NCCL's error `message`, or "".
inline std::string_view getNcclErrorHint(std::string_view message) {
  if (!message.contains("invalid device ordinal"))
    return "";
  return ". A rank cannot open a peer's GPU, as when Slurm's --gpus-per-task "
         "or --gpu-bind confines each task to one GPU with cgroups; use "
         "--gpus-per-node instead, or set NCCL_P2P_DISABLE=1";
}

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_LIBRARYREQUIREMENTS_H
