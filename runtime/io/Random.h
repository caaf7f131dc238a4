// Generates random input data and shuffle permutations. Both are pure functions
// of an element index, so each rank computes only its own elements, and all
// ranks get the same values.

#ifndef MESHWRIGHT_RUNTIME_IO_RANDOM_H
#define MESHWRIGHT_RUNTIME_IO_RANDOM_H

#include "runtime/core/Shard.h"

namespace meshwright::runtime {

/// Writes `region` of a random `tensor` densely to `destination`. Floats are
/// standard normal. Integers are uniform in [0, `tensor.limit`), or in [0, 2)
/// if there is no limit.
void fillWithRandomData(const program::Tensor &tensor, uint64_t seed,
                        const ShardRegion &region, std::byte *destination);

/// Returns the image of `index` under the pseudorandom permutation of [0, size)
/// that `key` selects.
int64_t permuteIndex(int64_t index, int64_t size, uint64_t key);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_IO_RANDOM_H
