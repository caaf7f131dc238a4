// Feeds a rank the packed batches of a dataset, and selects a program for each.

#ifndef MESHWRIGHT_RUNTIME_SESSION_PACKEDFEEDER_H
#define MESHWRIGHT_RUNTIME_SESSION_PACKEDFEEDER_H

#include "runtime/PackingSelector.h"
#include "runtime/Train.h"
#include "runtime/session/ProgramCache.h"
#include "runtime/session/RankSession.h"

namespace meshwright::runtime {

/// Every rank reads the whole batch, so all select the same programs.
class PackedFeeder {
public:
  /// `padded` is the program whose inputs the dataset has. If `reloads`, each
  /// switch unloads the previous program, as tracing requires.
  PackedFeeder(const program::Program &padded, const PackedCompiler &compiler,
               bool reloads)
      : padded(padded), compiler(compiler), selector(compiler.description),
        reloads(reloads) {}

  /// Returns whether the first batch of `dataset` should be packed. Programs
  /// cannot share constants, so `padded` must have none.
  static bool paysOff(const program::Program &padded,
                      const PackedCompiler &compiler, const Dataset &dataset);

  /// Local. Reads the batch of `step`, and returns the program for it.
  const program::Program &selectProgram(const Dataset &dataset, int64_t step);

  /// Collective. Feeds the batch of `step`. If that needs another program, and
  /// not `maySwitch`, returns false instead.
  bool feedStep(RankSession &session, int64_t step, bool maySwitch);

  /// Returns the programs that have been selected.
  std::vector<const program::Program *> listPrograms() const;

private:
  std::optional<program::PackingSize> readBatch(const Dataset &dataset,
                                                int64_t step);

  const program::Program &padded;
  const PackedCompiler &compiler;
  PackingSelector selector;
  bool reloads;
  /// A pending save may use any of these, so they are never freed.
  std::map<std::optional<program::PackingSize>, ProgramHandle> programs;
  ProgramCache loadedPrograms;
  ProgramHandle selected, loaded;
  TensorViews batch;
  std::map<std::string, std::vector<std::byte>> buffers;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_SESSION_PACKEDFEEDER_H
