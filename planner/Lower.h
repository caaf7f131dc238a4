// Runs the compiler through memory planning but skips kernel code generation,
// which dominates compile time. The result has exact launches and arena sizes.

#ifndef MESHWRIGHT_PLANNER_LOWER_H
#define MESHWRIGHT_PLANNER_LOWER_H

#include "passes/Compiler.h"

#include "mlir/IR/BuiltinOps.h"

#include <functional>
#include <optional>
#include <vector>

namespace meshwright::planner {

/// Inspects the IR between two passes.
struct PassObserver {
  /// The command-line name of the pass after which `callback` runs.
  llvm::StringRef passName;
  std::function<void(mlir::ModuleOp)> callback;
};

/// Identifies `RankProgram::fragments[fragment].launches[launch]`.
struct LaunchIndex {
  int32_t fragment = 0, launch = 0;

  auto operator<=>(const LaunchIndex &) const = default;
};

/// An allocation in a rank's device arena.
struct ArenaBuffer {
  int64_t bytes = 0, offset = 0;
  /// See `program::Operand::frame`.
  int32_t frame = -1;
  bool isPersistent = false;
  /// Set if the buffer stores a `program::Tensor`.
  std::optional<program::Role> role;
  /// The launches that access the buffer, in program order.
  std::vector<LaunchIndex> uses;
};

struct LoweredProgram {
  /// A complete program, except that its kernels have no machine code.
  program::Program program;
  /// Indexed like `program.rankPrograms`.
  std::vector<std::vector<ArenaBuffer>> buffers;
};

/// Throws `InputError` if the model or the strategy of `request` is invalid.
LoweredProgram lowerModel(mlir::MLIRContext &context,
                          const CompileRequest &request,
                          llvm::ArrayRef<PassObserver> observers = {});

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_LOWER_H
