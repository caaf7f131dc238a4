#include "runtime/io/Arrays.h"

#include "support/Checksum.h"

#include <algorithm>

namespace meshwright::runtime {

uint64_t Array::computeFingerprint(size_t maxBytes) const {
  constexpr size_t kBlockBytes = 64 << 10;
  size_t blockBytes = std::min(kBlockBytes, maxBytes);
  size_t stride = std::max(blockBytes, bytes.size() / (maxBytes / blockBytes));
  uint64_t fingerprint = bytes.size();
  file->guardRead([&] {
    for (size_t start = 0; start < bytes.size(); start += stride)
      fingerprint = splitMix64(fingerprint) ^
                    computeChecksum(bytes.subspan(
                        start, std::min(blockBytes, bytes.size() - start)));
  });
  return fingerprint;
}

} // namespace meshwright::runtime
