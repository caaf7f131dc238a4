// Manages the files in a checkpoint directory: the lock file, the generations
// of shard files, and the remnants of interrupted saves.

#ifndef MESHWRIGHT_RUNTIME_IO_CHECKPOINTDIRECTORY_H
#define MESHWRIGHT_RUNTIME_IO_CHECKPOINTDIRECTORY_H

#include "runtime/io/CheckpointIndex.h"

namespace meshwright::runtime {

/// Exclusive write access to a checkpoint's directory. The kernel releases it
/// if the process dies.
class CheckpointLock {
public:
  /// Creates `directory` if needed. Throws an `InputError` if another run holds
  /// the lock, or if the directory is not writable.
  explicit CheckpointLock(const Path &directory);
  CheckpointLock(const CheckpointLock &) = delete;
  CheckpointLock &operator=(const CheckpointLock &) = delete;
  ~CheckpointLock();

  /// Returns the random token that is stored in the lock file.
  uint64_t getToken() const { return token; }
  /// Returns whether this host sees a lock file with `token` in `directory`,
  /// and therefore shares `directory` with the lock's holder.
  static bool isVisible(const Path &directory, uint64_t token);

private:
  Path path;
  FileDescriptor file;
  uint64_t token;
};

/// A summary of the existing files in a checkpoint directory.
struct CheckpointFiles {
  /// Throws an `InputError` if `directory` cannot be listed.
  explicit CheckpointFiles(const Path &directory);

  bool hasIndex = false;
  /// Whether the first save to the directory began, and was interrupted.
  bool hasUnfinishedSave = false;
  /// The highest generation of any shard file, committed or not; 0 if there is
  /// none.
  int64_t lastGeneration = 0;
  /// The generation and rank of one committed shard file; 0 if there is none.
  int64_t shardGeneration = 0;
  int32_t shardRank = 0;
  /// The name of a file that is not part of a checkpoint; empty if there is
  /// none.
  Path unrelatedFile;
};

/// Each save uses a new `generation`, so it never overwrites a file of the
/// previous checkpoint.
std::string getShardFileName(int64_t generation, int rank);

/// Creates a marker file that distinguishes the shards of an interrupted first
/// save from those of a checkpoint whose index was deleted.
void markUnfinishedSave(const Path &directory);

/// Removes the shard files of all generations except `generation`, and the
/// remnants of interrupted saves.
void removeStaleFiles(const Path &directory, int64_t generation);
/// Removes the shard files of `generation`, after a failed save.
void removeGeneration(const Path &directory, int64_t generation);

/// Throws an `InputError` if `output` is the index or a shard of a checkpoint.
void rejectOverwritingCheckpoint(const Path &output);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_IO_CHECKPOINTDIRECTORY_H
