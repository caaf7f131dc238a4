// Launches the sm_90a FlashAttention kernels for key ranges.

#include "kernels/attention/sm90/RangeParameters.h"
#include "runtime/cuda/attention/FlashAttention.h"

namespace meshwright::runtime::cuda {
namespace {

using flash::sm90::RangeParameters;
using flash::sm90::RangeStatistics;
using program::Attention;

const char *getRangePtx(const Attention &call) {
  return getPtxVariant("attention_sm90_ranges", call);
}

class Sm90RangeAttention final : public EmbeddedKernels {
public:
  explicit Sm90RangeAttention(Calls calls)
      : EmbeddedKernels(calls, getRangePtx) {}

  int64_t getWorkspaceBytes(const Attention &call) const override {
    return call.isBackward
               ? call.batchSize *
                     flash::getTileCount(static_cast<int>(call.queryLength)) *
                     (call.headCount * int64_t{sizeof(RangeStatistics)} +
                      int64_t{sizeof(flash::KeyRange)})
               : 0;
  }

  void launch(const ResolvedLaunch &action,
              LaunchContext context) const override {
    using namespace flash::sm90;
    const Attention &call = *action.getCallAs<Attention>();
    auto p = makeSm90Parameters<RangeParameters>(action);
    int boxCount = getPaddedHeadDim(call) / kBoxColumns;
    auto launchOverRows = [&](const char *name, RingShape ring,
                              int blocksPerTile, int rowCount) {
      launchKernel(call, name,
                   {p.batchSize * blocksPerTile * flash::getTileCount(rowCount),
                    flash::kThreadsPerTile, ring.getSharedBytes(boxCount)},
                   &p, context.stream);
    };
    if (!call.isBackward)
      return launchOverRows("flashForward", kForwardRing, p.headCount,
                            p.queryLength);
    zeroBiasGradient(action, context.stream);
    bindWorkspace(p, context.workspace.data());
    launchOverRows("flashBackwardQueries", kBackwardQueriesRing, p.headCount,
                   p.queryLength);
    launchOverRows("flashBackwardKeys", kBackwardKeysRing,
                   p.kvHeadCount * std::max(1, boxCount / kMaxKeyGradientBoxes),
                   p.keyLength);
  }

private:
  static void bindWorkspace(RangeParameters &p, std::byte *workspace) {
    // An entry is two rows of the widest box.
    constexpr int64_t kRowElements =
        sizeof(RangeStatistics) / 2 / sizeof(uint16_t);
    int64_t tileCount = flash::getTileCount(p.queryLength),
            headCount = int64_t{p.batchSize} * p.headCount;
    p.statistics = reinterpret_cast<RangeStatistics *>(workspace);
    p.tileKeys = reinterpret_cast<flash::KeyRange *>(p.statistics +
                                                     headCount * tileCount);
    p.statisticsMap = std::bit_cast<flash::sm90::TensorMap>(makeTensorMap(
        workspace, {kRowElements, 2, tileCount, headCount},
        {kRowElements, 2 * kRowElements, 2 * kRowElements * tileCount},
        {kRowElements, 2, 1, 1}));
  }
};

} // namespace

std::unique_ptr<AttentionKernels>
makeSm90RangeAttention(AttentionKernels::Calls calls) {
  return std::make_unique<Sm90RangeAttention>(calls);
}

} // namespace meshwright::runtime::cuda
