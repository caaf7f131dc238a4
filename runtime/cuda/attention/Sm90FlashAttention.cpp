// Launches the sm_90a FlashAttention kernels, which are faster than cuDNN's for
// head dimensions up to 64.

#include "kernels/attention/sm90/Parameters.h"
#include "runtime/cuda/attention/FlashAttention.h"

#include <bit>
#include <numeric>

namespace meshwright::runtime::cuda {
namespace {

using namespace flash::sm90;
using program::Attention;

static_assert(kMaxHeadDim == program::kMaxHopperHeadDim);

const char *getPtx(const Attention &call) {
  return getEmbeddedPtx(
      std::format("attention_sm90_{}{}", getHalfTypeName(call),
                  call.dropoutProbability > 0 ? "_dropout" : ""));
}

Parameters bindWorkspace(const ResolvedLaunch &action, LaunchContext context) {
  auto parameters = makeSm90Parameters<Parameters>(action);
  parameters.statistics =
      reinterpret_cast<QueryStatistics *>(context.workspace.data());
  if (action.getCallAs<Attention>()->isBackward) {
    constexpr int64_t kElementsPerTile =
        sizeof(QueryStatistics) / sizeof(uint16_t);
    int64_t headCount = parameters.headCount,
            tileCount = flash::getTileCount(parameters.queryLength);
    parameters.statisticsMap = std::bit_cast<TensorMap>(makeTensorMap(
        parameters.statistics,
        {kElementsPerTile, headCount, tileCount, parameters.batchSize},
        {tileCount * kElementsPerTile, kElementsPerTile,
         headCount * tileCount * kElementsPerTile},
        {kElementsPerTile, 1, 1, 1}));
  }
  return parameters;
}

/// Under a causal mask, every block gets equal work in two consecutive waves if
/// those waves contain complete heads. That is worth leaving up to an eighth of
/// the SMs idle.
int chooseBlockCount(int smCount, int itemsPerHead, bool causal) {
  int idleSmCount =
      causal ? smCount % (itemsPerHead / std::gcd(itemsPerHead, 2)) : 0;
  return smCount - (idleSmCount <= smCount / 8 ? idleSmCount : 0);
}

class Sm90FlashAttention final : public EmbeddedKernels {
public:
  Sm90FlashAttention(Calls calls, const Gpu &gpu)
      : EmbeddedKernels(calls, getPtx), smCount(gpu.getSmCount()) {}

  int64_t getWorkspaceBytes(const Attention &call) const override {
    int64_t tileCount = call.batchSize * call.headCount *
                        flash::getTileCount(static_cast<int>(call.queryLength));
    return call.isBackward ? tileCount * int64_t{sizeof(QueryStatistics)} : 0;
  }

  void launch(const ResolvedLaunch &action,
              LaunchContext context) const override {
    const Attention &call = *action.getCallAs<Attention>();
    Parameters p = bindWorkspace(action, context);
    auto launchOverRows = [&](const char *name, BlockShape shape, int headCount,
                              int rowCount) {
      int itemsPerHead = shape.getWorkItemCount(rowCount);
      int blockCount =
          std::min(p.batchSize * headCount * itemsPerHead,
                   chooseBlockCount(smCount, itemsPerHead, p.causal));
      launchKernel(call, name,
                   {blockCount, shape.getThreadCount(), sizeof(SharedLayout)},
                   &p, context.stream);
    };
    if (call.isBackward) {
      launchOverRows("flashBackwardQueries", kBackwardQueriesShape, p.headCount,
                     p.queryLength);
      launchOverRows("flashBackwardKeys", kBackwardKeysShape, p.kvHeadCount,
                     p.keyLength);
    } else if (isSmallProblem(p)) {
      launchOverRows("flashForwardSmall", kSmallForwardShape, p.headCount,
                     p.queryLength);
    } else {
      launchOverRows("flashForward", kForwardShape, p.headCount, p.queryLength);
    }
  }

private:
  /// Returns whether `kForwardShape` would leave half of the SMs idle. Under a
  /// causal mask, the average item takes half the time of the longest.
  bool isSmallProblem(const Parameters &p) const {
    return p.batchSize * p.headCount *
               kForwardShape.getWorkItemCount(p.queryLength) <=
           (p.causal ? smCount : smCount / 2);
  }

  int smCount;
};

} // namespace

std::unique_ptr<AttentionKernels>
makeSm90FlashAttention(AttentionKernels::Calls calls, const Gpu &gpu) {
  return std::make_unique<Sm90FlashAttention>(calls, gpu);
}

} // namespace meshwright::runtime::cuda
