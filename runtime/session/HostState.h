// The part of a run's state that is stored outside the program's arenas.

#ifndef MESHWRIGHT_RUNTIME_SESSION_HOSTSTATE_H
#define MESHWRIGHT_RUNTIME_SESSION_HOSTSTATE_H

#include "runtime/io/BaseModel.h"

namespace meshwright::runtime {

/// A weight that was loaded, but that the program does not have.
struct UnusedWeight {
  StoredType type;
  std::vector<int64_t> shape;
  /// Empty except on rank 0.
  std::vector<std::byte> bytes;
};

/// Equal on all ranks, except for `UnusedWeight::bytes`.
struct HostState {
  /// Saved unchanged, so that a checkpoint contains every weight that was
  /// loaded.
  std::map<std::string, UnusedWeight> unusedWeights;
  AliasMap aliases;
  /// Only rank 0 has its checksums.
  BaseModel base;
  std::optional<int64_t> dataPosition;
  /// The external weights that have not been assigned values yet.
  std::set<std::string> missingWeights;

  /// The `CheckpointIndex::checksum` of the checkpoint that the run loaded.
  std::optional<uint64_t> loadedCheckpoint;
  /// Describes a trained tensor of that checkpoint that the program does not
  /// have, if there is one.
  std::optional<std::string> droppedTensor;
  /// The checksum of the latest save to each directory.
  std::map<Path, uint64_t> savedCheckpoints;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_SESSION_HOSTSTATE_H
