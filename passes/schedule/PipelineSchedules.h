// Builds pipeline-parallel schedules: the order in which the stages run the
// forward and backward passes of their micro-batches. Reads no IR.
//
// A pipeline device is one mesh. It runs one stage, or several under the
// interleaved and ZB-V schedules.

#ifndef MESHWRIGHT_PASSES_SCHEDULE_PIPELINESCHEDULES_H
#define MESHWRIGHT_PASSES_SCHEDULE_PIPELINESCHEDULES_H

#include "dialects/dist/Dist.h"

#include "llvm/ADT/ArrayRef.h"

#include <cstdint>
#include <vector>

namespace meshwright {

using dist::ScheduleKind;

/// Returns the device that runs `stage`. Stages are assigned round-robin, or
/// under ZB-V in ascending and then descending device order.
inline int64_t getStageDevice(ScheduleKind schedule, int64_t stage,
                              int64_t deviceCount) {
  return schedule == ScheduleKind::ZeroBubbleV && stage >= deviceCount
             ? 2 * deviceCount - 1 - stage
             : stage % deviceCount;
}

/// Whether `schedule` computes weight gradients and input gradients in separate
/// tasks.
inline bool hasSplitBackward(ScheduleKind schedule) {
  return schedule == ScheduleKind::ZeroBubble ||
         schedule == ScheduleKind::ZeroBubbleV;
}

enum class Phase : uint8_t {
  /// Runs once per step, before all micro-batches.
  Prologue,
  Forward,
  /// Transfers the results of `Forward` to the stages that use them.
  SendForward,
  Backward,
  /// Transfers the results of `Backward` to the stages that use them.
  SendBackward,
  /// The weight gradients, if `hasSplitBackward`.
  BackwardWeight
};

/// One execution of a fragment on one micro-batch.
struct PipelineTask {
  Phase phase = Phase::Forward;
  int32_t stage = 0, microBatch = 0;
};

/// A task with its simulated start and end times.
struct TimedPipelineTask : PipelineTask {
  int64_t startTime = 0, endTime = 0;
};

/// Returns the tasks of all devices in one topological order. Each rank runs a
/// subsequence of that order, so the ranks cannot deadlock. `stageDevices` has
/// the device index of each stage.
///
/// In the simulated times, the forward pass, the input gradients and the weight
/// gradients of a stage each take 1 unit, and a send takes 0.
std::vector<TimedPipelineTask>
buildPipelineSchedule(ScheduleKind schedule,
                      llvm::ArrayRef<int32_t> stageDevices,
                      int32_t microBatchCount);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_SCHEDULE_PIPELINESCHEDULES_H
