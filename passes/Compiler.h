// The compiler's entry point. This header needs neither MLIR nor LLVM.

#ifndef MESHWRIGHT_PASSES_COMPILER_H
#define MESHWRIGHT_PASSES_COMPILER_H

#include "program/Program.h"

#include <map>
#include <string>

namespace meshwright {

/// The contents of a file, and its name for error messages.
struct Source {
  std::string name;
  std::string text;
};

struct CompileRequest {
  Source model;
  Source strategy{"strategy", "{}"};
  program::Device device = program::Device::Cpu;
  /// Ignores all placements and parallelism settings. `verify` compares a plan
  /// with this program.
  bool oneDevice = false;
  /// Compiles only the forward pass, without dropout, and keeps the named
  /// results.
  bool evaluate = false;
  /// See `Program::accumulates`.
  bool accumulate = false;
  /// With `evaluate`: a training program whose weights the result reads in
  /// place, if it can use their layout.
  const program::Program *trainingProgram = nullptr;
  /// Compiles for packed inputs of this size. An evaluation then has no
  /// outputs.
  std::optional<program::PackingSize> packingSize;
  /// Entries to add to the strategy's `optimizer.update_offsets`.
  std::map<std::string, int64_t> updateOffsets;
};

/// Throws `InputError`. No thread is running on return, so the caller may fork.
program::Program compile(const CompileRequest &request);

/// Returns how the batches of the model can be packed, with an unset size.
/// Throws an `InputError` that names the obstacle if they cannot.
program::TokenPacking describeTokenPacking(const CompileRequest &request);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_COMPILER_H
