// The size limits of a compiled program, and multiplication that enforces them.

#ifndef MESHWRIGHT_PROGRAM_LIMITS_H
#define MESHWRIGHT_PROGRAM_LIMITS_H

#include <cstdint>
#include <optional>
#include <span>

namespace meshwright::program {

constexpr int64_t kMaxRanks = 1 << 16;
constexpr int64_t kMaxMicroBatches = 1 << 16;
constexpr int64_t kMaxLaunchesPerRank = 1 << 26;
/// The upper bound of every size and offset. It is small enough that adding a
/// few of them cannot overflow `int64_t`.
constexpr int64_t kMaxSize = int64_t{1} << 48;

/// Returns the product of `extents`, or `std::nullopt` if an extent is negative
/// or a partial product exceeds `kMaxSize`.
inline std::optional<int64_t>
computeCheckedProduct(std::span<const int64_t> extents) {
  int64_t product = 1;
  for (int64_t extent : extents)
    if (extent < 0 || __builtin_mul_overflow(product, extent, &product) ||
        product > kMaxSize)
      return std::nullopt;
  return product;
}

} // namespace meshwright::program

#endif // MESHWRIGHT_PROGRAM_LIMITS_H
