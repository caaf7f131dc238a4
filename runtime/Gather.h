// Gathers sharded tensors on rank 0, and checks that replicas are identical.

#ifndef MESHWRIGHT_RUNTIME_GATHER_H
#define MESHWRIGHT_RUNTIME_GATHER_H

#include "runtime/Executor.h"

#include <expected>

namespace meshwright::runtime {

struct GatheredTensor {
  std::vector<std::byte> bytes;
  /// An error if replicas differ or some elements have no owner. `bytes` is
  /// filled in either case.
  std::expected<void, std::string> consistency;
};

class Gatherer {
public:
  explicit Gatherer(Executor &executor);

  /// Collective; only rank 0 gets a result. The owner of each shard sends its
  /// elements, and the other replicas send a checksum.
  GatheredTensor gather(int32_t tensor);
  /// Like `gather`, but throws a `RunError` if the shards are inconsistent.
  std::vector<std::byte> gatherGlobalTensor(int32_t tensor);

private:
  void sendShards(int32_t tensor);
  void receiveShard(int rank, const Shard &shard, std::byte *destination);
  uint64_t computeShardChecksum(const Shard &shard);

  Executor &executor;
  /// The shard table of every rank; empty except on rank 0.
  std::vector<ShardTable> shardsByRank;
  std::vector<std::byte> buffer;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_GATHER_H
