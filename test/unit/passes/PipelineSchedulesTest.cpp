// Tests the bubble size and the dependency order of each pipeline schedule.

#include "passes/schedule/PipelineSchedules.h"

#include <algorithm>
#include <catch2/catch.hpp>
#include <map>
#include <utility>

namespace meshwright {
namespace {

/// Returns the device of each stage, with `chunkCount` stages per device. If
/// `isVShaped`, odd chunks visit the devices in descending order.
std::vector<int32_t> assignStageDevices(int32_t deviceCount, int32_t chunkCount,
                                        bool isVShaped) {
  std::vector<int32_t> stageDevices;
  for (int32_t chunk = 0; chunk < chunkCount; ++chunk)
    for (int32_t device = 0; device < deviceCount; ++device)
      stageDevices.push_back(isVShaped && chunk % 2 ? deviceCount - 1 - device
                                                    : device);
  return stageDevices;
}

struct Timeline {
  Timeline(ScheduleKind schedule, int32_t deviceCount, int32_t microBatchCount,
           int32_t chunkCount = 1)
      : stageDevices(assignStageDevices(deviceCount, chunkCount,
                                        schedule == ScheduleKind::ZeroBubbleV)),
        tasks(buildPipelineSchedule(schedule, stageDevices, microBatchCount)),
        busyTime(3 * microBatchCount * chunkCount) {}

  int64_t getMakespan() const {
    return std::ranges::max(tasks, {}, &TimedPipelineTask::endTime).endTime;
  }
  int64_t getIdleTime() const { return getMakespan() - busyTime; }

  /// Returns the maximum number of micro-batches whose activations are live in
  /// one stage, if `releasePhase` frees them.
  int32_t getMaxLiveMicroBatches(Phase releasePhase) const {
    std::map<int32_t, int32_t> liveCounts;
    int32_t maxLiveCount = 0;
    for (const TimedPipelineTask &task : tasks) {
      liveCounts[task.stage] +=
          (task.phase == Phase::Forward) - (task.phase == releasePhase);
      maxLiveCount = std::max(maxLiveCount, liveCounts[task.stage]);
    }
    return maxLiveCount;
  }

  std::vector<int32_t> stageDevices;
  std::vector<TimedPipelineTask> tasks;
  /// The total duration of the tasks of one device.
  int64_t busyTime;
};

TEST_CASE("pipeline bubble sizes match the published formulas") {
  int32_t deviceCount = GENERATE(2, 3, 4, 8);
  int32_t microBatchCount =
      GENERATE_COPY(range(2 * deviceCount, 4 * deviceCount + 1));
  CAPTURE(deviceCount, microBatchCount);

  Timeline oneForwardOneBackward(ScheduleKind::OneForwardOneBackward,
                                 deviceCount, microBatchCount);
  CHECK(oneForwardOneBackward.getIdleTime() *
            (microBatchCount + deviceCount - 1) ==
        (deviceCount - 1) * oneForwardOneBackward.getMakespan());
  CHECK(oneForwardOneBackward.getMaxLiveMicroBatches(Phase::Backward) ==
        deviceCount);
  CHECK(Timeline(ScheduleKind::GPipe, deviceCount, microBatchCount)
            .getIdleTime() == oneForwardOneBackward.getIdleTime());

  Timeline zeroBubble(ScheduleKind::ZeroBubble, deviceCount, microBatchCount);
  CHECK(3 * zeroBubble.getIdleTime() == oneForwardOneBackward.getIdleTime());
  CHECK(zeroBubble.getMaxLiveMicroBatches(Phase::BackwardWeight) <=
        deviceCount);

  Timeline zeroBubbleV(ScheduleKind::ZeroBubbleV, deviceCount, microBatchCount,
                       2);
  CHECK(zeroBubbleV.getIdleTime() * (6 * microBatchCount + deviceCount - 1) ==
        (deviceCount - 1) * zeroBubbleV.getMakespan());

  // The time unit is one chunk's forward pass, which is 1 / `chunkCount` of the
  // 1F1B unit. Equal values mean that the bubble shrinks by `chunkCount`.
  for (int32_t chunkCount : {2, 3, 4}) {
    CAPTURE(chunkCount);
    Timeline interleaved(ScheduleKind::Interleaved, deviceCount,
                         microBatchCount, chunkCount);
    CHECK(interleaved.getIdleTime() == oneForwardOneBackward.getIdleTime());
  }
}

TEST_CASE("a pipeline schedule runs each task once, after its dependencies") {
  ScheduleKind schedule =
      GENERATE(ScheduleKind::GPipe, ScheduleKind::OneForwardOneBackward,
               ScheduleKind::Interleaved, ScheduleKind::ZeroBubble,
               ScheduleKind::ZeroBubbleV);
  int32_t deviceCount = GENERATE(1, 2, 5);
  int32_t microBatchCount = GENERATE(1, 3, 11);
  int32_t chunkCount = GENERATE(1, 2, 3);
  CAPTURE(schedule, deviceCount, microBatchCount, chunkCount);

  Timeline timeline(schedule, deviceCount, microBatchCount, chunkCount);
  int32_t stageCount = deviceCount * chunkCount;
  std::map<std::tuple<Phase, int32_t, int32_t>, int64_t> endTimes;
  std::map<int32_t, int64_t> deviceReadyTimes;
  for (const TimedPipelineTask &task : timeline.tasks) {
    auto startsAfter = [&](Phase phase, int32_t stage) {
      auto found = endTimes.find({phase, stage, task.microBatch});
      return found != endTimes.end() && found->second <= task.startTime;
    };
    if (task.phase == Phase::Forward && task.stage > 0)
      REQUIRE(startsAfter(Phase::SendForward, task.stage - 1));
    if (task.phase == Phase::SendForward || task.phase == Phase::Backward)
      REQUIRE(startsAfter(Phase::Forward, task.stage));
    if (task.phase == Phase::Backward && task.stage + 1 < stageCount)
      REQUIRE(startsAfter(Phase::SendBackward, task.stage + 1));
    if (task.phase == Phase::SendBackward ||
        task.phase == Phase::BackwardWeight)
      REQUIRE(startsAfter(Phase::Backward, task.stage));
    if (task.endTime > task.startTime)
      REQUIRE(std::exchange(deviceReadyTimes[timeline.stageDevices[task.stage]],
                            task.endTime) <= task.startTime);
    REQUIRE(endTimes
                .try_emplace({task.phase, task.stage, task.microBatch},
                             task.endTime)
                .second);
  }
  Phase releasePhase =
      hasSplitBackward(schedule) ? Phase::BackwardWeight : Phase::Backward;
  CHECK(
      std::ranges::count(timeline.tasks, releasePhase, &PipelineTask::phase) ==
      stageCount * microBatchCount);
}

} // namespace
} // namespace meshwright
