// Coordinates the ranks that save a checkpoint.

#ifndef MESHWRIGHT_RUNTIME_SESSION_CHECKPOINTWRITER_H
#define MESHWRIGHT_RUNTIME_SESSION_CHECKPOINTWRITER_H

#include "runtime/Executor.h"
#include "runtime/io/CheckpointDirectory.h"
#include "runtime/session/ShardFiles.h"

#include <future>
#include <optional>

namespace meshwright::runtime {

/// Saves checkpoints to a locked directory. Every method is collective, and all
/// ranks throw the same `InputError` or `SaveError`.
class CheckpointWriter {
public:
  /// Checks that all ranks share `directory`. Unless `overwrite`, `saveState`
  /// replaces only a checkpoint that the run has fully loaded or has saved.
  CheckpointWriter(Transport &transport, Path directory, bool overwrite);

  /// Throws the `InputError` that `saveState` would throw for the directory's
  /// current content.
  void checkReplaceable(const HostState &state) const;

  /// Saves atomically: after a failure or a kill at any point, the directory
  /// holds either the old checkpoint or the new one.
  void saveState(Executor &executor);

  /// The two halves of `saveState`. If `inBackground` and the host has the
  /// memory, `beginSave` copies the state, and a thread writes it. The program
  /// must stay alive until `finishSave`, which commits the checkpoint.
  void beginSave(Executor &executor, bool inBackground);
  void finishSave(HostState &state);
  /// Local.
  bool isSaving() const { return pending.has_value(); }
  /// Local. Returns whether `finishSave` would not wait for this rank's thread.
  bool hasWrittenShards() const {
    return pending &&
           pending->checksums.wait_for(Seconds(0)) == std::future_status::ready;
  }

private:
  struct PendingSave {
    const program::Program *program;
    SaveParameters parameters;
    /// A copy, unless `finishSave` follows directly.
    std::shared_ptr<const HostState> state;
    std::future<std::vector<uint64_t>> checksums;
  };

  CheckpointFiles checkDirectory(const HostState &state) const;

  Transport &transport;
  Path directory;
  bool overwrite;
  /// Set only on rank 0.
  std::optional<CheckpointLock> lock;
  /// Its destructor joins the thread before `lock` is released.
  std::optional<PendingSave> pending;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_SESSION_CHECKPOINTWRITER_H
