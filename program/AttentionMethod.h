// Selects the GPU implementation of an attention call. The runtime and the
// planner's cost model share this choice.

#ifndef MESHWRIGHT_PROGRAM_ATTENTIONMETHOD_H
#define MESHWRIGHT_PROGRAM_ATTENTIONMETHOD_H

#include "program/Program.h"

#include <cstdint>

namespace meshwright::program {

/// All but `Cudnn` are Meshwright's own FlashAttention kernels: two sets for
/// sm_90a, and one for sm_80 and later.
enum class AttentionMethod : uint8_t {
  HopperFlash,
  HopperRanges,
  Flash,
  Cudnn
};

/// The largest `headDim` that `HopperFlash` supports.
constexpr int64_t kMaxHopperHeadDim = 64;

/// Returns whether `program` uses its sm_90a kernels on a GPU that `isHopper`.
inline bool usesHopperKernels(const Program &program, bool isHopper) {
  return isHopper && program.gpuArchitecture == GpuArchitecture::Sm90;
}

/// `allowsHopper` is the result of `usesHopperKernels`.
inline AttentionMethod selectAttentionMethod(const Attention &call,
                                             bool allowsHopper) {
  // In the Hopper backward kernel, one block processes a tile of keys for all
  // query heads that share a KV head. Grouped-query attention with fewer keys
  // than this in total would leave most SMs idle.
  constexpr int64_t kMinTotalKeyCount = int64_t{96} * 128;
  if (call.hasKeyRanges)
    return allowsHopper ? AttentionMethod::HopperRanges
                        : AttentionMethod::Flash;
  bool hasDropout = call.dropoutProbability > 0;
  if (allowsHopper && !call.modifiesScores() &&
      call.headDim <= kMaxHopperHeadDim &&
      (!call.isBackward || call.headCount == call.kvHeadCount ||
       call.batchSize * call.kvHeadCount * call.keyLength >= kMinTotalKeyCount))
    return AttentionMethod::HopperFlash;
  return hasDropout ? AttentionMethod::Flash : AttentionMethod::Cudnn;
}

} // namespace meshwright::program

#endif // MESHWRIGHT_PROGRAM_ATTENTIONMETHOD_H
