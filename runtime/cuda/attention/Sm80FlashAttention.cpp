// Launches the sm_80 FlashAttention kernels, for attention with dropout or key
// ranges. cuDNN's dropout depends on the parallel plan, so these kernels take a
// mask that the program has generated.

#include "kernels/attention/sm80/Parameters.h"
#include "runtime/cuda/attention/FlashAttention.h"

namespace meshwright::runtime::cuda {
namespace {

using program::Attention;

static_assert(flash::kKeysPerWord == Attention::kKeysPerMaskWord);

const char *getPtx(const Attention &call) {
  return getPtxVariant("attention_sm80", call);
}

class Sm80FlashAttention final : public EmbeddedKernels {
public:
  explicit Sm80FlashAttention(Calls calls) : EmbeddedKernels(calls, getPtx) {}

  int64_t getWorkspaceBytes(const Attention &call) const override {
    return call.isBackward
               ? 4 * call.batchSize * call.headCount * call.queryLength
               : 0;
  }

  void launch(const ResolvedLaunch &action,
              LaunchContext context) const override {
    const Attention &call = *action.getCallAs<Attention>();
    auto p = makeParameters<flash::sm80::Parameters>(
        action, [&](const flash::sm80::Parameters &, auto &view,
                    size_t operand) { bindOperand(view, action, operand); });
    zeroBiasGradient(action, context.stream);
    p.deltas = reinterpret_cast<float *>(context.workspace.data());
    auto launchOverRows = [&](const char *name, int headCount, int rowCount) {
      LaunchDimensions grid{
          p.batchSize * headCount * flash::getTileCount(rowCount),
          flash::kThreadsPerTile,
          2 * flash::sm80::getBufferBytes(getPaddedHeadDim(call))};
      launchKernel(call, name, grid, &p, context.stream);
    };
    launchOverRows(call.isBackward ? "flashBackwardQueries" : "flashForward",
                   p.headCount, p.queryLength);
    if (call.isBackward)
      launchOverRows("flashBackwardKeys", p.kvHeadCount, p.keyLength);
  }
};

} // namespace

std::unique_ptr<AttentionKernels>
makeSm80FlashAttention(AttentionKernels::Calls calls) {
  return std::make_unique<Sm80FlashAttention>(calls);
}

} // namespace meshwright::runtime::cuda
