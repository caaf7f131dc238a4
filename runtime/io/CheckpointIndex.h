// Reads and writes a checkpoint's index.json; docs/reference/formats.md has the
// layout.

#ifndef MESHWRIGHT_RUNTIME_IO_CHECKPOINTINDEX_H
#define MESHWRIGHT_RUNTIME_IO_CHECKPOINTINDEX_H

#include "runtime/core/Shard.h"
#include "runtime/io/StoredType.h"
#include "support/Files.h"

#include <map>
#include <set>

namespace meshwright::runtime {

constexpr const char *kIndexName = "index.json";
/// If a checkpoint has this entry, it replaces
/// `CheckpointMetadata::baseDirectory`.
constexpr const char *kBaseLinkName = "base";

/// The index entry of one saved shard.
struct IndexedShard {
  /// The name of a safetensors file in the checkpoint directory, and the name
  /// of the array in that file.
  std::string file, key;
  ShardRegion region;
  uint64_t checksum = 0;
};

/// The index entry of one saved tensor.
struct IndexedTensor {
  std::string name;
  program::Role role = program::Role::Weight;
  StoredType type;
  std::vector<int64_t> shape;
  std::vector<IndexedShard> shards;
  /// Whether the files are in the base directory instead.
  bool isInBase = false;
};

/// Maps each alias to the name of its weight.
using AliasMap = std::map<std::string, std::string>;

/// The fields that were added in format version 2.
struct CheckpointMetadata {
  AliasMap aliases;
  /// The weights that the saving program loaded and saved unchanged, but did
  /// not use.
  std::set<std::string> unusedWeights;
  /// The weights that belong to the saving program's input shapes, and that a
  /// program for other shapes may lack.
  std::set<std::string> constants;
  /// See `Dataset::getPosition`.
  std::optional<int64_t> dataPosition;
  /// The nonzero `Tensor::updateOffset`s, by weight name.
  std::map<std::string, int64_t> updateOffsets;
  /// Since version 3: the pretrained model that has the frozen weights, if any.
  std::string baseDirectory;
};

struct CheckpointIndex {
  std::vector<IndexedTensor> tensors;
  CheckpointMetadata metadata;
  /// The checksum of `tensors` and `metadata`, which identifies the checkpoint.
  /// Set by `readIndex`.
  uint64_t checksum = 0;
};

/// Returns whether `directory` has an index. Throws an `InputError` if the
/// lookup fails for any other reason than a missing file.
bool hasIndex(const Path &directory);
/// Reads and validates the index: every region lies within its tensor. Throws
/// `InputError`.
CheckpointIndex readIndex(const Path &directory);
/// Atomically replaces the index, which commits the checkpoint. Returns the new
/// checksum.
uint64_t writeIndex(const Path &directory, const CheckpointIndex &index);

/// Returns the path of the file `name` that `index` lists. Throws an
/// `InputError` unless it is in the same directory.
Path getAdjacentPath(const Path &index, const std::string &name);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_IO_CHECKPOINTINDEX_H
