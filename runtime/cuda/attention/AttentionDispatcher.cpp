#include "runtime/cuda/attention/AttentionDispatcher.h"

namespace meshwright::runtime::cuda {

AttentionDispatcher::AttentionDispatcher(
    std::span<const ResolvedLaunch> actions, const Gpu &gpu,
    const program::Program &program)
    : allowsHopper(usesHopperKernels(program, gpu.isHopper())) {
  using enum program::AttentionMethod;
  std::map<program::AttentionMethod, std::vector<const program::Attention *>>
      calls;
  for (const ResolvedLaunch &action : actions)
    if (const auto *call = action.getCallAs<program::Attention>())
      calls[selectAttentionMethod(*call, allowsHopper)].push_back(call);
  kernelsByMethod[HopperFlash] =
      makeSm90FlashAttention(calls[HopperFlash], gpu);
  kernelsByMethod[HopperRanges] = makeSm90RangeAttention(calls[HopperRanges]);
  kernelsByMethod[Flash] = makeSm80FlashAttention(calls[Flash]);
  kernelsByMethod[Cudnn] =
      makeCudnnAttention(calls[Cudnn], gpu, program.deterministic);
}

} // namespace meshwright::runtime::cuda
