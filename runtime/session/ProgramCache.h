// The programs that a `Session` has loaded, in order of last use.

#ifndef MESHWRIGHT_RUNTIME_SESSION_PROGRAMCACHE_H
#define MESHWRIGHT_RUNTIME_SESSION_PROGRAMCACHE_H

#include "program/Program.h"
#include "support/Files.h"

#include <memory>
#include <vector>

namespace meshwright::runtime {

struct CachedProgram {
  /// Identifies the file's contents.
  uint64_t checksum = 0;
  program::Program program;
  uint64_t stateLayoutChecksum = 0;
};
using ProgramHandle = std::shared_ptr<const CachedProgram>;

/// Loading a program is collective, so all processes must evict the same ones.
/// The cache therefore changes only after they have agreed on a selection.
class ProgramCache {
public:
  /// On a GPU, each loaded program holds kernels, graphs and library
  /// workspaces.
  static constexpr size_t kMaxProgramCount = 16;

  /// Returns the cached program with the contents of `path`, or else decodes
  /// the file. Throws an `InputError` if it is invalid.
  ProgramHandle findOrRead(const Path &path) const;
  /// Makes `program` the most recently used entry. If the cache is then too
  /// large, removes and returns the least recently used entry that is not in
  /// `pinned`.
  ProgramHandle markUsed(const ProgramHandle &program,
                         std::span<const ProgramHandle> pinned = {});

private:
  /// The least recently used comes first.
  std::vector<ProgramHandle> entries;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_SESSION_PROGRAMCACHE_H
