// The host code that the sm_80 and sm_90a FlashAttention launchers share.

#ifndef MESHWRIGHT_RUNTIME_CUDA_ATTENTION_FLASHATTENTION_H
#define MESHWRIGHT_RUNTIME_CUDA_ATTENTION_FLASHATTENTION_H

#include "kernels/attention/sm90/Parameters.h"
#include "runtime/cuda/EmbeddedPtx.h"
#include "runtime/cuda/attention/AttentionDispatcher.h"

#include <bit>

namespace meshwright::runtime::cuda {

inline const char *getHalfTypeName(const program::Attention &call) {
  return selectByType<const char *>(call, "bf16", "f16");
}

inline int getPaddedHeadDim(const program::Attention &call) {
  return std::max(64, static_cast<int>(std::bit_ceil<uint64_t>(call.headDim)));
}

/// Returns the variant for `call` of kernels that support all head sizes.
inline const char *getPtxVariant(std::string_view prefix,
                                 const program::Attention &call) {
  return getEmbeddedPtx(
      std::format("{}_{}_{}_{}", prefix, getHalfTypeName(call),
                  getPaddedHeadDim(call), call.modifiesScores()));
}

/// The kernels write the bias gradient only in the tiles that they visit.
inline void zeroBiasGradient(const ResolvedLaunch &action, CUstream stream) {
  if (action.getCallAs<program::Attention>()->hasBiasGradient)
    check(cuMemsetD8Async(
              reinterpret_cast<CUdeviceptr>(action.operandAddresses.back()), 0,
              action.launch->operands.back().byteCount, stream),
          "zeroing the gradient of an attention bias");
}

template <typename Element, typename Stride>
void bindOperand(flash::TensorView<Element, Stride> &view,
                 const ResolvedLaunch &action, size_t operand) {
  auto [batch, head, position] =
      action.getCallAs<program::Attention>()->strides[operand];
  view = {static_cast<Element *>(action.operandAddresses[operand]),
          static_cast<Stride>(batch), static_cast<Stride>(head),
          static_cast<Stride>(position)};
}

/// Returns the kernel parameters of `action`. Calls `bindTensor(parameters,
/// tensor, operand)` for each tensor other than the masks and the log-sum-exp.
template <typename Parameters>
Parameters makeParameters(const ResolvedLaunch &action, auto bindTensor) {
  const auto &call = *action.getCallAs<program::Attention>();
  Parameters p{{.batchSize = static_cast<int>(call.batchSize),
                .headCount = static_cast<int>(call.headCount),
                .kvHeadCount = static_cast<int>(call.kvHeadCount),
                .queryLength = static_cast<int>(call.queryLength),
                .keyLength = static_cast<int>(call.keyLength),
                .headDim = static_cast<int>(call.headDim),
                .scale = call.scale,
                .dropoutScale = 1 / (1 - call.dropoutProbability),
                .causal = call.isCausal}};
  size_t operand = 0;
  if (call.hasKeyRanges) {
    bindOperand(p.keyRanges, action, operand++);
    // The strides count the two integers of each range.
    p.keyRanges.batchStride /= 2;
    p.keyRanges.positionStride /= 2;
  }
  p.softCap = call.softCap;
  if (call.hasBias)
    bindOperand(p.bias, action, operand++);
  if (call.hasMask)
    bindOperand(p.attentionMask, action, operand++);
  if (call.dropoutProbability > 0)
    bindOperand(p.keepMask, action, operand++);
  for (auto *tensor : {&p.q, &p.k, &p.v, &p.out})
    bindTensor(p, *tensor, operand++);
  p.logSumExp = static_cast<float *>(action.operandAddresses[operand++]);
  if (call.isBackward)
    for (auto *tensor : {&p.dOut, &p.dQ, &p.dK, &p.dV})
      bindTensor(p, *tensor, operand++);
  if (call.hasBiasGradient)
    bindOperand(p.biasGradient, action, operand);
  return p;
}

/// Like `makeParameters`, for the sm_90a kernels, whose tensors are tensor
/// maps.
template <typename Parameters>
Parameters makeSm90Parameters(const ResolvedLaunch &action) {
  using namespace flash::sm90;
  return makeParameters<Parameters>(
      action, [&](const Parameters &p, TensorMap &map, size_t operand) {
        auto [batch, head, position] =
            action.getCallAs<program::Attention>()->strides[operand];
        bool isKeyOrValue =
            &map == &p.k || &map == &p.v || &map == &p.dK || &map == &p.dV;
        uint32_t rowCount = action.launch->operands[operand].isWritten
                                ? kStoreBoxRows
                                : flash::kTileRows;
        map = std::bit_cast<TensorMap>(makeTensorMap(
            action.operandAddresses[operand],
            {p.headDim, isKeyOrValue ? p.kvHeadCount : p.headCount,
             isKeyOrValue ? p.keyLength : p.queryLength, p.batchSize},
            {head, position, batch}, {kMaxHeadDim, 1, rowCount, 1}));
      });
}

/// Loads and launches kernels whose PTX is embedded in this library.
class EmbeddedKernels : public AttentionKernels {
protected:
  using PtxSelector = const char *(*)(const program::Attention &);

  EmbeddedKernels(Calls calls, PtxSelector selectPtx) : selectPtx(selectPtx) {
    for (const program::Attention *call : calls)
      if (OwnedModule &module = modules[selectPtx(*call)]; !module)
        module = loadModule(selectPtx(*call), "loading the attention kernels");
  }

  void launchKernel(const program::Attention &call, const char *name,
                    LaunchDimensions grid, void *parameters,
                    CUstream stream) const {
    launchEmbeddedKernel(modules.at(selectPtx(call)), name, grid, parameters,
                         stream);
  }

private:
  PtxSelector selectPtx;
  std::map<const char *, OwnedModule> modules;
};

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_ATTENTION_FLASHATTENTION_H
