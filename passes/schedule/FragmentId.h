// Reads and writes the attributes that record the result of --schedule:
//
//   module attributes {exec.stage_devices = array<i32: 0, 1>} {
//     ...
//     nn.linear_grad ... {exec.fragment_id = ["backward", 1]}

#ifndef MESHWRIGHT_PASSES_SCHEDULE_FRAGMENTID_H
#define MESHWRIGHT_PASSES_SCHEDULE_FRAGMENTID_H

#include "passes/schedule/PipelineSchedules.h"

#include "mlir/IR/BuiltinOps.h"

#include <string>

namespace meshwright {

/// Identifies a fragment: the ops of one phase of one pipeline stage.
struct FragmentId {
  Phase phase = Phase::Forward;
  int32_t stage = 0;

  /// Returns the fragment of `op`, or the default ID if `op` has no well-formed
  /// `exec.fragment_id`.
  static FragmentId getFromOp(mlir::Operation *op);
  /// Sets the `exec.fragment_id` of `op`.
  void attachToOp(mlir::Operation *op) const;
  /// Returns the phase and the stage, for example "backward 2".
  std::string getName() const;

  auto operator<=>(const FragmentId &) const = default;
};

/// Returns the pipeline device of each stage. A device is a mesh, and devices
/// are numbered from 0 in order of first use. Empty before --schedule.
llvm::ArrayRef<int32_t> getStageDevices(mlir::ModuleOp module);
void setStageDevices(mlir::ModuleOp module,
                     llvm::ArrayRef<int32_t> stageDevices);

/// Whether `value` is a parameter, input or constant, or a short chain of casts
/// and views of one. Each fragment recomputes such a value instead of receiving
/// it from another fragment.
bool isRematerializableSource(mlir::Value value);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_SCHEDULE_FRAGMENTID_H
