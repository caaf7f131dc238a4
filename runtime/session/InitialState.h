// Initializes a program's state, and loads weights or a checkpoint into it.

#ifndef MESHWRIGHT_RUNTIME_SESSION_INITIALSTATE_H
#define MESHWRIGHT_RUNTIME_SESSION_INITIALSTATE_H

#include "runtime/Executor.h"
#include "runtime/io/SavedTensors.h"

#include <mutex>

namespace meshwright::runtime {

/// Loads the initial state. The ranks of one process may share a loader, which
/// then reads the index only once.
class InitialStateLoader {
public:
  struct Options {
    /// The checkpoint or weights; see `SavedTensors`. Empty to load nothing.
    Path path;
    /// Whether `path` may be a checkpoint that does not exist yet.
    bool isOptional = false;
    /// Whether to keep the weights in `path` that the program does not have.
    bool keepsUnusedWeights = true;
    /// The weights that `path` may lack, because the caller writes them.
    std::set<std::string> providedWeights;
    /// See `SessionOptions::savedNames`.
    AliasMap savedNames;
  };

  InitialStateLoader(const program::Program &program, Options options)
      : program(program), options(std::move(options)) {}

  /// Opens the files on the first call. Returns null if there is nothing to
  /// load. Throws an `InputError` unless the tensors match the program's.
  const SavedTensors *openSavedTensors() const;

  /// Collective. Opens the files, checks that all ranks see the same content,
  /// and returns the host state. Throws `InputError`.
  HostState prepareHostState(Transport &transport) const;

  /// Collective. Runs the initializers, overwrites their values from the files,
  /// and refreshes the compute weights. An evaluation program loads only
  /// weights.
  void initializeExecutor(Executor &executor, HostState preparedState) const;

private:
  const IndexedTensor *findSource(const SavedTensors &source,
                                  const program::Tensor &tensor) const;
  void checkUpdateOffsets(const SavedTensors &source) const;
  void checkTiedWeights(SavedTensors &source) const;
  HostState buildHostState(const SavedTensors *source) const;

  const program::Program &program;
  Options options;
  mutable std::once_flag openFlag;
  mutable std::optional<SavedTensors> saved;
  /// The weights that have optimizer state in `saved`.
  mutable std::set<std::string> trainedWeights;
  mutable HostState hostState;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_SESSION_INITIALSTATE_H
