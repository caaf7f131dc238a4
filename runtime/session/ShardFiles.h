// Writes the per-rank shard files of a checkpoint, and builds their index.

#ifndef MESHWRIGHT_RUNTIME_SESSION_SHARDFILES_H
#define MESHWRIGHT_RUNTIME_SESSION_SHARDFILES_H

#include "runtime/Executor.h"

#include <vector>

namespace meshwright::runtime {

/// The parameters of a save, which rank 0 broadcasts.
struct SaveParameters {
  int64_t generation = 0;
  /// Identifies a shard file of the previous checkpoint, whose mode the new
  /// files inherit.
  int64_t oldGeneration = 0;
  int32_t oldRank = 0;
  bool replacesCheckpoint = false;
};

/// Returns the shards that `rank` saves, in order.
std::vector<Shard> getSavedShards(const program::Program &program,
                                  const HostState &state, int rank);

/// Returns the contents of a shard. They stay valid until the next call.
using ShardReader = std::function<Bytes(const Shard &)>;

/// Writes the shard file of `rank`, and calls `readShard` for each of
/// `getSavedShards`. Returns the checksum of each entry. Throws `SaveError`.
std::vector<uint64_t> writeShardFile(const program::Program &program,
                                     const HostState &state, int rank,
                                     const ShardReader &readShard,
                                     const Path &directory,
                                     SaveParameters parameters);

/// Returns the index of the shard files of `generation`. `checksumsByRank`
/// holds each rank's result of `writeShardFile`.
CheckpointIndex
buildCheckpointIndex(const program::Program &program, const HostState &state,
                     int64_t generation,
                     const std::vector<std::vector<uint64_t>> &checksumsByRank);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_SESSION_SHARDFILES_H
