// The checksum that detects corrupt files and data that differs between ranks.

#ifndef MESHWRIGHT_SUPPORT_CHECKSUM_H
#define MESHWRIGHT_SUPPORT_CHECKSUM_H

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace meshwright {

/// Returns the 64-bit XXH3 hash of `bytes`. The hash is not cryptographic: it
/// detects accidental corruption, not tampering.
uint64_t computeChecksum(std::span<const std::byte> bytes);

inline uint64_t computeChecksum(std::string_view bytes) {
  return computeChecksum(std::as_bytes(std::span(bytes)));
}

} // namespace meshwright

#endif // MESHWRIGHT_SUPPORT_CHECKSUM_H
