#include "runtime/io/Random.h"

#include "runtime/core/Elements.h"
#include "support/Checksum.h"

#include <cmath>
#include <numbers>

namespace meshwright::runtime {

/// Returns a standard normal value by the Box-Muller transform, using 24 of
/// `bits` for the radius and 24 for the angle.
static float sampleNormal(uint64_t bits) {
  float radius = (static_cast<float>(bits >> 40) + 1) * 0x1p-24F;
  float angleFraction = static_cast<float>(bits & 0xffffff) * 0x1p-24F;
  return std::sqrt(-2 * std::log(radius)) *
         std::cos(2 * std::numbers::pi_v<float> * angleFraction);
}

void fillWithRandomData(const program::Tensor &tensor, uint64_t seed,
                        const ShardRegion &region, std::byte *destination) {
  uint64_t key = splitMix64(seed) ^ computeChecksum(tensor.name);
  uint64_t limit = isIndexType(tensor.type)
                       ? std::max<int64_t>(tensor.indexLimit.value_or(2), 1)
                       : 2;
  dispatchElementType(tensor.type, [&]<typename T>(T) {
    region.forEachRun([&](ContiguousRun run) {
      for (int64_t i = 0; i < run.count; ++i) {
        uint64_t bits = splitMix64(key ^ splitMix64(run.globalIndex + i));
        if constexpr (std::is_integral_v<T>)
          storeElement(destination, run.localIndex + i,
                       static_cast<T>(bits % limit));
        else
          storeElement(destination, run.localIndex + i,
                       static_cast<T>(sampleNormal(bits)));
      }
    });
  });
}

// A Feistel network permutes the integers of 2 * `halfBitCount` bits. Cycle
// walking (reapplying it until the result is below `size`) makes that a
// permutation of [0, size).
int64_t permuteIndex(int64_t index, int64_t size, uint64_t key) {
  constexpr uint64_t kRounds = 6;
  int halfBitCount =
      (static_cast<int>(std::bit_width<uint64_t>(size - 1)) + 1) / 2;
  uint64_t mask = (uint64_t{1} << halfBitCount) - 1, value = index;
  do {
    for (uint64_t round = 0; round < kRounds; ++round) {
      uint64_t left = value >> halfBitCount, right = value & mask;
      value = right << halfBitCount |
              ((left ^ splitMix64(key + right * kRounds + round)) & mask);
    }
  } while (value >= static_cast<uint64_t>(size));
  return static_cast<int64_t>(value);
}

} // namespace meshwright::runtime
