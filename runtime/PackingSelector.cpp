#include "runtime/PackingSelector.h"

#include "program/Encoding.h"
#include "runtime/session/ProgramCache.h"
#include "runtime/session/TokenPacker.h"

#include <algorithm>
#include <bit>

using namespace meshwright::program;

namespace meshwright::runtime {

/// The numbers of sizes per doubling. A batch that fits no loaded size gets a
/// coarse one, which later batches are likely to fit too.
static constexpr int64_t kFineSizeCount = 16, kCoarseSizeCount = 4;
/// The time of a compilation, in steps. It is multiplied by the number of
/// earlier ones, so that their total time grows sublinearly.
static constexpr double kCompilationSteps = 4;
/// Packing pays if it removes this fraction of the work.
static constexpr double kMinSavedFraction = 0.1;

PackingSelector::PackingSelector(std::string_view description)
    : packing(decodeTokenPacking(description, "the packing description")) {}

double PackingSelector::estimateCost(const PackingSize &size) const {
  return static_cast<double>(size.rowCount) *
         (static_cast<double>(size.rowLength) *
              (size.isDense ? 1 - kMinSavedFraction : 1) +
          static_cast<double>(size.labelCount) * packing.labelCost);
}

PackingSize PackingSelector::roundSize(PackingSize size,
                                       int64_t stepsPerDoubling) const {
  auto roundUp = [&](int64_t count) {
    int64_t step = std::max<int64_t>(
        packing.skipsMaskedKeys ? 128 : 16,
        static_cast<int64_t>(std::bit_floor<uint64_t>(count)) /
            stepsPerDoubling);
    return (count + step - 1) / step * step;
  };
  if (!size.isDense)
    size.rowLength = roundUp(size.rowLength);
  size.labelCount = std::min(roundUp(size.labelCount), size.rowLength);
  return size;
}

/// Unless attention skips masked keys, its cost is quadratic in the row length.
static int64_t selectRowCount(const TokenPacking &packing,
                              const TokenPacker &packer) {
  constexpr int64_t kMinRowLength = 256;
  if (packing.skipsMaskedKeys)
    return packing.partCount;
  int64_t rowsPerPart = packer.getLiveTokenCount() / packing.partCount /
                        std::max(kMinRowLength, packer.getMaxSequenceLength());
  return packing.partCount * static_cast<int64_t>(std::bit_floor<uint64_t>(
                                 std::max<int64_t>(1, rowsPerPart)));
}

std::optional<PackingSize>
PackingSelector::selectSize(const TensorViews &batch) {
  lastSelection.reset();
  TokenPacker packer(packing, batch);
  if (!packer.isPackable())
    return std::nullopt;
  PackingSize required = packer.computeSize(selectRowCount(packing, packer));
  PackingSize closest = roundSize(required, kFineSizeCount);
  if (std::optional<PackingSize> dense = packer.computeDenseSize();
      dense && dense->rowCount >= packing.partCount)
    closest = std::ranges::min(
        closest, roundSize(*dense, kFineSizeCount), {},
        [&](const PackingSize &size) { return estimateCost(size); });
  // Without a mask, the unpacked program has the same attention kernels.
  if (packing.keyMaskInput.empty() && packing.positionInput.empty() &&
      estimateCost(closest) >
          (1 - kMinSavedFraction) *
              estimateCost({packer.getBatchSize(), packer.getLength(),
                            packer.getLength(), /*isDense=*/true}))
    return std::nullopt;

  std::optional<PackingSize> best;
  for (const PackingSize &size : loadedSizes)
    if ((!best || estimateCost(size) < estimateCost(*best)) &&
        packer.fitsIn(size))
      best = size;
  if (!best) {
    lastSelection = {
        loadedSizes.empty() ? closest : roundSize(required, kCoarseSizeCount),
        closest};
    return lastSelection->size;
  }
  double wastedSteps =
      std::max(0.0, estimateCost(*best) / estimateCost(closest) - 1);
  auto saved = savedSteps.find(closest);
  bool paysOff =
      wastedSteps + (saved == savedSteps.end() ? 0 : saved->second) >=
      kCompilationSteps * static_cast<double>(loadCount + 1);
  lastSelection = {paysOff ? closest : *best, closest, wastedSteps};
  return lastSelection->size;
}

void PackingSelector::commitSelection() {
  if (std::optional<Selection> selection =
          std::exchange(lastSelection, std::nullopt)) {
    savedSteps[selection->closestSize] += selection->wastedSteps;
    markUsed(selection->size);
  }
}

void PackingSelector::markUsed(const PackingSize &size) {
  loadCount += std::erase(loadedSizes, size) == 0;
  loadedSizes.push_back(size);
  savedSteps.erase(size);
  // A session also keeps the programs of other modes.
  if (loadedSizes.size() > ProgramCache::kMaxProgramCount / 2)
    loadedSizes.erase(loadedSizes.begin());
}

} // namespace meshwright::runtime
