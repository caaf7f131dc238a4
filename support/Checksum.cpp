#include "support/Checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

uint64_t meshwright::computeChecksum(std::span<const std::byte> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}
