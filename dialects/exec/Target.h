// The description of the device that code is generated for.

#ifndef MESHWRIGHT_DIALECTS_EXEC_TARGET_H
#define MESHWRIGHT_DIALECTS_EXEC_TARGET_H

#include "program/Program.h"

namespace meshwright::exec {

struct Target {
  program::Device device = program::Device::Cpu;
  program::GpuArchitecture gpuArchitecture = program::GpuArchitecture::Sm90;
  /// Whether results must be bitwise equal across runs, ZeRO stages and bucket
  /// sizes.
  bool deterministic = false;
  /// The size limit of a mask that fused attention materializes.
  int64_t maxMaskBytes = 0;

  bool isGpu() const { return device == program::Device::Cuda; }
  int64_t getSmCount() const { return getGpuTarget(gpuArchitecture).smCount; }
  /// Whether a GEMM can be fused with its epilogue, which needs sm_90a.
  bool supportsFusedGemm() const {
    return isGpu() && gpuArchitecture == program::GpuArchitecture::Sm90;
  }
};

} // namespace meshwright::exec

#endif // MESHWRIGHT_DIALECTS_EXEC_TARGET_H
