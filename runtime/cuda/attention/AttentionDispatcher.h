// Selects the implementation of each attention launch: Meshwright's
// FlashAttention kernels or cuDNN. Only those that the program uses are loaded.

#ifndef MESHWRIGHT_RUNTIME_CUDA_ATTENTION_ATTENTIONDISPATCHER_H
#define MESHWRIGHT_RUNTIME_CUDA_ATTENTION_ATTENTIONDISPATCHER_H

#include "program/AttentionMethod.h"
#include "runtime/core/Backend.h"
#include "runtime/core/Elements.h"
#include "runtime/cuda/Driver.h"

#include <format>
#include <map>

namespace meshwright::runtime::cuda {

/// Returns `forBf16` or `forF16`, according to the element type of `call`.
template <typename T>
T selectByType(const program::Attention &call, T forBf16, T forF16) {
  using enum program::ElementType;
  switch (call.type) {
  case BF16:
    return forBf16;
  case F16:
    return forF16;
  case F32:
  case I64:
  case I32:
  case Bool:
  case F8E4M3:
  case F8E5M2:
    break;
  }
  throw RunError(
      std::format("attention has element type {}; expected BF16 or F16",
                  getTypeName(call.type)));
}

/// The implementation of one `program::AttentionMethod`, prepared for the calls
/// that were passed to its factory function.
class AttentionKernels {
public:
  using Calls = std::span<const program::Attention *const>;

  virtual ~AttentionKernels() = default;
  virtual int64_t getWorkspaceBytes(const program::Attention &call) const = 0;
  virtual void launch(const ResolvedLaunch &action,
                      LaunchContext context) const = 0;
};

std::unique_ptr<AttentionKernels>
makeCudnnAttention(AttentionKernels::Calls calls, const Gpu &gpu,
                   bool deterministic);
std::unique_ptr<AttentionKernels>
makeSm80FlashAttention(AttentionKernels::Calls calls);
std::unique_ptr<AttentionKernels>
makeSm90FlashAttention(AttentionKernels::Calls calls, const Gpu &gpu);
std::unique_ptr<AttentionKernels>
makeSm90RangeAttention(AttentionKernels::Calls calls);

class AttentionDispatcher {
public:
  AttentionDispatcher(std::span<const ResolvedLaunch> actions, const Gpu &gpu,
                      const program::Program &program);

  const AttentionKernels &getKernels(const program::Attention &call) const {
    return *kernelsByMethod.at(selectAttentionMethod(call, allowsHopper));
  }

private:
  bool allowsHopper;
  std::map<program::AttentionMethod, std::unique_ptr<AttentionKernels>>
      kernelsByMethod;
};

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_ATTENTION_ATTENTIONDISPATCHER_H
