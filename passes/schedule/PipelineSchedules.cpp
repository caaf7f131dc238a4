#include "passes/schedule/PipelineSchedules.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"

#include <algorithm>
#include <deque>
#include <utility>

namespace meshwright {
namespace {

/// One device, and the dimensions of its pipeline.
struct PipelineDevice {
  int32_t index, deviceCount, microBatchCount, totalStageCount;
  /// The stages that this device runs, in ascending order.
  std::vector<int32_t> stages;
};

/// The compute tasks of one device, in its preferred order.
using TaskQueue = std::deque<PipelineTask>;

/// GPipe: all forward passes, then all backward passes.
TaskQueue buildGPipeQueue(const PipelineDevice &device) {
  TaskQueue queue;
  for (int32_t stage : device.stages)
    for (int32_t microBatch : llvm::seq(device.microBatchCount))
      queue.push_back({Phase::Forward, stage, microBatch});
  for (int32_t stage : llvm::reverse(device.stages))
    for (int32_t microBatch : llvm::seq(device.microBatchCount))
      queue.push_back({Phase::Backward, stage, microBatch});
  return queue;
}

/// Returns the index of `task` in the dependency chain of its micro-batch,
/// which runs forward through all `stageCount` stages and then backward.
int32_t getChainIndex(PipelineTask task, int32_t stageCount) {
  return task.phase == Phase::Forward ? task.stage
                                      : 2 * stageCount - 1 - task.stage;
}

/// 1F1B: a stage runs one warm-up forward pass per later stage, then alternates
/// forward and backward passes.
TaskQueue buildOneForwardOneBackwardQueue(const PipelineDevice &device) {
  TaskQueue queue = buildGPipeQueue(device);
  std::ranges::stable_sort(queue, {}, [&](PipelineTask task) {
    return 2 * task.microBatch + getChainIndex(task, device.totalStageCount);
  });
  return queue;
}

/// Interleaved 1F1B: runs a group of micro-batches through each stage of the
/// device before starting the next group. Group sizes differ by at most 1, and
/// are at least `deviceCount` if there are that many micro-batches.
TaskQueue buildInterleavedQueue(const PipelineDevice &device) {
  int32_t groupCount = std::max(device.microBatchCount / device.deviceCount, 1);
  auto getGroupStart = [&](int32_t group) {
    return group * (device.microBatchCount / groupCount) +
           std::min(group, device.microBatchCount % groupCount);
  };
  TaskQueue forwardTasks, backwardTasks, queue;
  for (int32_t group : llvm::seq(groupCount))
    for (auto [forwardStage, backwardStage] :
         llvm::zip(device.stages, llvm::reverse(device.stages)))
      for (int32_t microBatch :
           llvm::seq(getGroupStart(group), getGroupStart(group + 1))) {
        forwardTasks.push_back({Phase::Forward, forwardStage, microBatch});
        backwardTasks.push_back({Phase::Backward, backwardStage, microBatch});
      }
  size_t warmupCount = 2UZ * (device.deviceCount - 1 - device.index) +
                       (device.stages.size() - 1) * getGroupStart(1);
  for (size_t index : llvm::seq(forwardTasks.size() + warmupCount)) {
    if (index < forwardTasks.size())
      queue.push_back(forwardTasks[index]);
    if (index >= warmupCount)
      queue.push_back(backwardTasks[index - warmupCount]);
  }
  return queue;
}

/// ZB-H1 of Qi et al., "Zero Bubble Pipeline Parallelism": 1F1B, in which a
/// device defers up to `device.index` weight-gradient tasks.
TaskQueue buildZeroBubbleQueue(const PipelineDevice &device) {
  TaskQueue queue, deferredTasks;
  for (PipelineTask task : buildOneForwardOneBackwardQueue(device)) {
    queue.push_back(task);
    if (task.phase == Phase::Backward)
      deferredTasks.push_back(
          {Phase::BackwardWeight, task.stage, task.microBatch});
    if (std::cmp_greater(deferredTasks.size(), device.index)) {
      queue.push_back(deferredTasks.front());
      deferredTasks.pop_front();
    }
  }
  llvm::append_range(queue, deferredTasks);
  return queue;
}

/// ZB-V of Qi et al., "Zero Bubble Pipeline Parallelism". A micro-batch visits
/// the devices in ascending and then descending order, so each device has two
/// stages. May append tasks for micro-batches beyond `microBatchCount`.
TaskQueue buildZeroBubbleVQueue(const PipelineDevice &device) {
  if (device.stages.size() != 2)
    return buildZeroBubbleQueue(device);
  // The next task of each phase, for the device's stages 0 and 1.
  PipelineTask forward0{Phase::Forward, device.stages[0]};
  PipelineTask forward1{Phase::Forward, device.stages[1]};
  PipelineTask backward0{Phase::Backward, device.stages[0]};
  PipelineTask backward1{Phase::Backward, device.stages[1]};
  PipelineTask weight0{Phase::BackwardWeight, device.stages[0]};
  PipelineTask weight1{Phase::BackwardWeight, device.stages[1]};
  TaskQueue queue;
  auto appendCycles = [&](int32_t count,
                          std::initializer_list<PipelineTask *> cycle) {
    for (; count > 0; --count)
      for (PipelineTask *next : cycle) {
        queue.push_back(*next);
        ++next->microBatch;
      }
  };
  int32_t precedingDevices = device.index;
  int32_t remainingDevices = device.deviceCount - device.index;
  int32_t paddedCount =
      std::max(device.microBatchCount, 2 * device.deviceCount - 1);
  // Warm-up.
  appendCycles(2 * remainingDevices - 1, {&forward0});
  appendCycles(precedingDevices, {&forward1, &forward0});
  appendCycles(remainingDevices, {&forward1, &backward1, &weight1});
  // Steady state.
  appendCycles(
      paddedCount - forward1.microBatch,
      {&forward0, &backward0, &weight0, &forward1, &backward1, &weight1});
  // Cool-down.
  appendCycles(precedingDevices, {&backward0, &backward1});
  appendCycles(remainingDevices, {&backward0, &weight0});
  appendCycles(paddedCount - weight1.microBatch, {&weight1});
  appendCycles(paddedCount - weight0.microBatch, {&weight0});
  return queue;
}

TaskQueue buildTaskQueue(ScheduleKind schedule, const PipelineDevice &device) {
  switch (schedule) {
  case ScheduleKind::GPipe:
    return buildGPipeQueue(device);
  case ScheduleKind::OneForwardOneBackward:
    return buildOneForwardOneBackwardQueue(device);
  case ScheduleKind::Interleaved:
    return buildInterleavedQueue(device);
  case ScheduleKind::ZeroBubble:
    return buildZeroBubbleQueue(device);
  case ScheduleKind::ZeroBubbleV:
    return buildZeroBubbleVQueue(device);
  }
  std::unreachable();
}

/// Merges the queues of all devices by simulating their execution. If the first
/// task of every queue is blocked, which an irregular assignment of stages can
/// cause, one device runs its first ready task out of order.
class PipelineSimulator {
public:
  PipelineSimulator(std::vector<TaskQueue> deviceQueues, int32_t stageCount,
                    int32_t microBatchCount, int64_t backwardDuration)
      : queues(std::move(deviceQueues)), deviceReadyTimes(queues.size()),
        stageCount(stageCount), backwardDuration(backwardDuration),
        endTimes(microBatchCount,
                 std::vector<int64_t>(2UZ * stageCount, kNotScheduled)) {}

  std::vector<TimedPipelineTask> run() {
    while (scheduleInOrder() || scheduleOutOfOrder()) {
    }
    std::ranges::stable_sort(timeline, {}, [](const TimedPipelineTask &task) {
      return std::pair(task.startTime, task.endTime);
    });
    return std::move(timeline);
  }

private:
  static constexpr int64_t kNotScheduled = INT64_MAX;

  /// Returns the end time of the task that `task` depends on. A weight-gradient
  /// task depends on the backward task of its own stage.
  int64_t getReadyTime(PipelineTask task) const {
    int32_t dependency =
        getChainIndex(task, stageCount) - (task.phase != Phase::BackwardWeight);
    return dependency < 0 ? 0 : endTimes[task.microBatch][dependency];
  }

  bool isReady(PipelineTask task) const {
    return getReadyTime(task) != kNotScheduled;
  }

  /// Moves the task at `position` from the queue of `device` to the timeline,
  /// followed by its send.
  void scheduleTask(size_t device, const TaskQueue::iterator &position) {
    PipelineTask task = *position;
    queues[device].erase(position);
    int64_t startTime = std::max(deviceReadyTimes[device], getReadyTime(task));
    int64_t endTime =
        startTime + (task.phase == Phase::Backward ? backwardDuration : 1);
    deviceReadyTimes[device] = endTime;
    timeline.push_back({task, startTime, endTime});
    if (task.phase == Phase::BackwardWeight)
      return;
    endTimes[task.microBatch][getChainIndex(task, stageCount)] = endTime;
    task.phase =
        task.phase == Phase::Forward ? Phase::SendForward : Phase::SendBackward;
    timeline.push_back({task, endTime, endTime});
  }

  /// Schedules the ready prefix of each queue. Returns whether there was any.
  bool scheduleInOrder() {
    size_t previousSize = timeline.size();
    for (auto [device, queue] : llvm::enumerate(queues))
      while (!queue.empty() && isReady(queue.front()))
        scheduleTask(device, queue.begin());
    return timeline.size() > previousSize;
  }

  /// Schedules one ready task of any queue. Returns whether there was one.
  bool scheduleOutOfOrder() {
    for (auto [device, queue] : llvm::enumerate(queues))
      if (auto position = llvm::find_if(
              queue, [&](PipelineTask task) { return isReady(task); });
          position != queue.end()) {
        scheduleTask(device, position);
        return true;
      }
    return false;
  }

  std::vector<TaskQueue> queues;
  /// The end time of the last scheduled task of each device.
  std::vector<int64_t> deviceReadyTimes;
  int32_t stageCount;
  int64_t backwardDuration;
  /// Indexed by micro-batch and then by `getChainIndex`.
  std::vector<std::vector<int64_t>> endTimes;
  std::vector<TimedPipelineTask> timeline;
};

} // namespace

std::vector<TimedPipelineTask>
buildPipelineSchedule(ScheduleKind schedule,
                      llvm::ArrayRef<int32_t> stageDevices,
                      int32_t microBatchCount) {
  auto stageCount = static_cast<int32_t>(stageDevices.size());
  int32_t deviceCount = *llvm::max_element(stageDevices) + 1;
  std::vector<TaskQueue> queues;
  for (int32_t index : llvm::seq(deviceCount)) {
    PipelineDevice device{index, deviceCount, microBatchCount, stageCount, {}};
    for (int32_t stage : llvm::seq(stageCount))
      if (stageDevices[stage] == index)
        device.stages.push_back(stage);
    queues.push_back(buildTaskQueue(schedule, device));
    std::erase_if(queues.back(), [&](PipelineTask task) {
      return task.microBatch >= microBatchCount;
    });
  }
  int64_t backwardDuration = hasSplitBackward(schedule) ? 1 : 2;
  return PipelineSimulator(std::move(queues), stageCount, microBatchCount,
                           backwardDuration)
      .run();
}

} // namespace meshwright
