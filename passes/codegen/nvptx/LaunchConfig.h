// Chooses how the rows and columns of a kernel map to GPU threads and blocks.

#ifndef MESHWRIGHT_PASSES_CODEGEN_NVPTX_LAUNCHCONFIG_H
#define MESHWRIGHT_PASSES_CODEGEN_NVPTX_LAUNCHCONFIG_H

#include "passes/codegen/KernelAnalysis.h"
#include "passes/codegen/nvptx/Nvptx.h"

namespace meshwright {

/// The grid has `groupCount * tileCount` blocks of `rowsPerBlock *
/// threadsPerRow` threads. Each thread processes vectors of `laneCount`
/// elements.
struct LaunchConfig {
  unsigned laneCount = 8;
  int64_t threadsPerRow = 1, rowsPerBlock = 1;
  int64_t vectorsPerThread = 1;
  /// Whether a row stays in registers between passes. Otherwise each pass
  /// reloads it, and the first pass is unrolled by `unrollFactor`.
  bool keepsRowInRegisters = true;
  int64_t unrollFactor = 1;
  int64_t tileCount = 1, groupCount = 1;
  /// The number of rows that each thread group processes in sequence.
  int64_t rowsPerThreadGroup = 1;
  /// For a scatter without atomics: every block reads all source rows, and
  /// updates only the table rows that it owns.
  bool partitionsTableRows = false;
  /// Whether the kernel is a small in-place update, whose accesses all stream.
  bool isSmallUpdate = false;
};

/// The launch configuration determines the order of every sum, so if
/// `deterministic`, it does not depend on which other ops were fused into the
/// kernel.
LaunchConfig chooseLaunchConfig(const KernelAnalysis &analysis,
                                bool deterministic);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_CODEGEN_NVPTX_LAUNCHCONFIG_H
