// Reads arbitrary regions of the tensors in a checkpoint or in plain weight
// files.

#ifndef MESHWRIGHT_RUNTIME_IO_SAVEDTENSORS_H
#define MESHWRIGHT_RUNTIME_IO_SAVEDTENSORS_H

#include "runtime/io/Arrays.h"
#include "runtime/io/CheckpointIndex.h"

namespace meshwright::runtime {

/// Every method may throw `InputError`. A checkpoint's shard files are opened,
/// and their checksums verified, only when a read needs them. Copies share only
/// the immutable index, so each thread can use its own copy.
class SavedTensors {
public:
  /// `path` is a checkpoint, a safetensors file, a Hugging Face shard index, or
  /// a directory written by `save_pretrained` or `export`. Plain weights are
  /// renamed by `savedNames`, which maps a model's name to the file's, and the
  /// others to `modelNames` by `matchWeightNames`.
  explicit SavedTensors(const Path &path,
                        const std::set<std::string> &modelNames = {},
                        const AliasMap &savedNames = {});

  /// Returns false for plain weight files, which have no optimizer state.
  bool isCheckpoint() const { return indexPath.filename() == kIndexName; }
  const Path &getPath() const { return path; }
  std::vector<Path> listFiles() const;
  Path getShardPath(const IndexedTensor &tensor,
                    const IndexedShard &shard) const;
  /// Returns a checksum of the tensors that does not depend on the path. For a
  /// checkpoint it is `CheckpointIndex::checksum`.
  uint64_t getFingerprint() const { return contents->fingerprint; }

  using Key = std::pair<program::Role, std::string>;
  const std::map<Key, IndexedTensor> &getTensors() const {
    return contents->tensors;
  }
  const CheckpointMetadata &getMetadata() const { return contents->metadata; }
  /// Returns the tensor with `role` and `name`, or null. Resolves weight
  /// aliases.
  const IndexedTensor *findTensor(program::Role role,
                                  const std::string &name) const;

  /// Writes `region` of `tensor` densely to `destination`, converted to `type`
  /// unless that is nullopt.
  void readRegion(const IndexedTensor &tensor, const ShardRegion &region,
                  std::optional<ElementType> type, std::byte *destination);
  /// Returns whether `first` and `second` have equal shapes and values.
  bool areEqual(const IndexedTensor &first, const IndexedTensor &second);

private:
  struct Contents {
    std::map<Key, IndexedTensor> tensors;
    CheckpointMetadata metadata;
    uint64_t fingerprint = 0;
    Path baseDirectory;
  };

  Contents readCheckpoint() const;
  Contents readPlainWeights(const std::set<std::string> &modelNames,
                            const AliasMap &savedNames);
  Path getFilePath(const std::string &file) const;
  const ArrayMap &getArrays(const Path &file);
  const Array &getArray(const Path &file, const std::string &key);
  const Array &getCheckedArray(const IndexedTensor &tensor,
                               const IndexedShard &shard);

  Path path;
  /// The file that lists the tensors. All data files are in the same directory.
  Path indexPath;
  std::shared_ptr<const Contents> contents;
  std::map<Path, ArrayMap> files;
  std::set<const IndexedShard *> checkedShards;
};

/// Calls `visit` with consecutive flat regions of bounded size that cover
/// `tensor`.
void forEachChunk(const IndexedTensor &tensor, auto &&visit) {
  constexpr int64_t kChunkElements = 1 << 20;
  int64_t count = getElementCount(tensor.shape);
  for (int64_t begin = 0; begin < count; begin += kChunkElements)
    visit(ShardRegion::createFlat(count, begin,
                                  std::min(count, begin + kChunkElements)));
}

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_IO_SAVEDTENSORS_H
