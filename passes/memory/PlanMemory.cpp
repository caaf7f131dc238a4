// `--plan-memory` assigns each buffer a static offset in the device or the host
// arena, so that the runtime allocates nothing during a step.
//
//  1. Compute the live range of each non-persistent buffer, in launches.
//  2. Coalesce the ranges of a launch's `reusable` result and operand if the
//     operand dies at that launch.
//  3. Number the launches of all tasks of the schedule consecutively.
//  4. A fragment that runs once per micro-batch needs one instance of its
//  buffers
//     per run. Group such buffers into frames, by the set of fragments that use
//     them, and pack each frame separately. Their offsets are relative to the
//     frame, and each task records the offsets of its frame instances.
//  5. Pack the persistent buffers, the remaining live ranges and the frame
//     instances into the arena (Arena.h).

#include "dialects/exec/Exec.h"
#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/memory/Arena.h"
#include "passes/optimizer/ShareWeights.h"
#include "passes/verify/LaunchLimit.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

#include <deque>
#include <functional>
#include <map>

using namespace mlir;
using namespace meshwright::exec;

namespace meshwright {
#define GEN_PASS_DEF_PLANMEMORYPASS
#include "passes/Passes.h.inc"

namespace {

/// A use on a stream other than compute extends the live range by this many
/// launches, so that reuse of the memory rarely blocks the compute stream.
constexpr int64_t kStreamLagLaunches = 6;
/// Outside frames, a buffer up to this size has dedicated memory: reuse would
/// save little and add synchronization between streams.
constexpr int64_t kMaxDedicatedBytes = 4096;
constexpr int64_t kHostAlignment = 4096;
constexpr int64_t kEndOfSchedule = INT64_MAX;

/// The index of a fragment, and of a launch within it.
struct ProgramPoint {
  int32_t fragmentIndex = 0;
  int64_t launchIndex = 0;

  auto operator<=>(const ProgramPoint &) const = default;
};

/// The live range of a buffer, or of a chain of buffers coalesced in place.
struct LiveRange {
  /// Empty once this range has been coalesced into another.
  SmallVector<BufferOp, 1> buffers;
  ProgramPoint firstUse;
  /// Maps the index of each fragment that uses the range to the index of the
  /// last launch that does.
  std::map<int32_t, int64_t> lastUses;
  /// Whether `exec.bind_tensor` names the buffer, which is then live until the
  /// end of the schedule.
  bool isBoundToTensor = false;

  int64_t getByteCount() const {
    return getSizeInBytes(BufferOp(buffers.front()));
  }
  bool isOnHost() const { return BufferOp(buffers.front()).getHost(); }
};

/// The live ranges that exactly `fragments` use. Each micro-batch has its own
/// instance.
struct Frame {
  std::vector<int32_t> fragments;
  std::vector<LiveRange *> liveRanges;
  bool isOnHost = false;
};

bool isState(BufferOp buffer) {
  return buffer.getPersistent() && !buffer.getLocal();
}

/// The start times of the allocations that last for the whole schedule. They
/// are placed in this order, so that the offsets of each kind do not depend on
/// the later kinds.
enum StartTime : int8_t {
  Weights = -5,
  Reserved,
  OtherState,
  Accumulator,
  Local
};

StartTime getStartTime(BufferOp buffer) {
  if (!isState(buffer))
    return Local;
  if (buffer.getWeights())
    return Weights;
  return buffer.getAccumulator() ? Accumulator : OtherState;
}

class MemoryPlanner {
public:
  explicit MemoryPlanner(func::FuncOp function)
      : function(function), schedule(*function.getOps<ScheduleOp>().begin()),
        tasks(schedule.getTasks()), builder(function) {}

  void planMemory() {
    computeLiveRanges();
    coalesceInPlaceRanges();
    computeTaskStartTimes();
    groupIntoFrames();
    taskFrameOffsets.assign(taskStartTimes.size(),
                            std::vector<int64_t>(frames.size()));
    schedule.setDeviceArenaBytes(planArena(/*isHostArena=*/false));
    schedule.setHostArenaBytes(planArena(/*isHostArena=*/true));
    int64_t stateBytes = 0;
    for (auto buffer : function.getOps<BufferOp>())
      if (isState(buffer) && !buffer.getHost())
        stateBytes = std::max(stateBytes, buffer.getOffsetAttr().getInt() +
                                              getSizeInBytes(buffer));
    schedule.setDeviceStateBytes(stateBytes);
    SmallVector<Attribute> plannedTasks;
    for (auto [task, offsets] : llvm::zip(tasks, taskFrameOffsets))
      plannedTasks.push_back(builder.getAttr<TaskAttr>(
          task.getFragment(), task.getMicroBatch(),
          offsets.empty() ? nullptr : builder.getDenseI64ArrayAttr(offsets)));
    schedule.setTasks(plannedTasks);
  }

private:
  void addUses(LaunchOp launch, ProgramPoint point) {
    int64_t lag =
        launch.getStream() == Stream::Compute ? 0 : kStreamLagLaunches;
    for (Value operand : launch.getOperands()) {
      auto buffer = operand.getDefiningOp<BufferOp>();
      if (buffer.getPersistent())
        continue;
      LiveRange *&liveRange = liveRangesByBuffer[buffer];
      if (!liveRange)
        liveRange = &liveRanges.emplace_back(LiveRange{{buffer}, point});
      int64_t &lastUse = liveRange->lastUses[point.fragmentIndex];
      lastUse = std::max(lastUse, point.launchIndex + lag);
    }
  }

  void computeLiveRanges() {
    for (auto fragment : function.getOps<FragmentOp>()) {
      auto fragmentIndex = static_cast<int32_t>(fragments.size());
      for (auto [index, launch] :
           llvm::enumerate(fragments.emplace_back(fragment.getLaunches())))
        addUses(launch, {fragmentIndex, static_cast<int64_t>(index)});
    }
    for (auto bindOp : function.getOps<BindTensorOp>())
      if (LiveRange *liveRange = liveRangesByBuffer.lookup(bindOp.getStorage()))
        liveRange->isBoundToTensor = true;
  }

  /// Coalesces each `reusable` result with its operand, if the launch is the
  /// first use of the result and the last use of the operand. The operand must
  /// be defined in the same fragment, unless all fragments run once and in
  /// order.
  void coalesceInPlaceRanges() {
    bool isStraightLine =
        tasks.size() == fragments.size() &&
        std::ranges::is_sorted(tasks, {}, &TaskAttr::getFragment);
    for (auto [fragment, launches] : llvm::enumerate(fragments))
      for (auto [index, launch] : llvm::enumerate(launches)) {
        ProgramPoint point{static_cast<int32_t>(fragment),
                           static_cast<int64_t>(index)};
        for (ArrayRef pairs = launch.getReusable(); !pairs.empty();
             pairs = pairs.drop_front(2)) {
          LiveRange *result =
              liveRangesByBuffer.lookup(launch.getOperand(pairs[0]));
          LiveRange *source =
              liveRangesByBuffer.lookup(launch.getOperand(pairs[1]));
          if (!result || !source || result->firstUse != point ||
              source->isBoundToTensor ||
              source->buffers.back().getResult() !=
                  launch.getOperand(pairs[1]) ||
              (!isStraightLine &&
               source->firstUse.fragmentIndex != point.fragmentIndex) ||
              *source->lastUses.rbegin() !=
                  std::pair<const int32_t, int64_t>(point.fragmentIndex,
                                                    point.launchIndex))
            continue;
          for (auto [user, lastUse] : result->lastUses)
            source->lastUses[user] = lastUse;
          source->isBoundToTensor = result->isBoundToTensor;
          source->buffers.push_back(result->buffers.pop_back_val());
          liveRangesByBuffer[source->buffers.back()] = source;
        }
      }
  }

  /// Sets `tasksByFragment` and `taskStartTimes`.
  void computeTaskStartTimes() {
    tasksByFragment.resize(fragments.size());
    int64_t launchCount = 0;
    for (auto [index, task] : llvm::enumerate(tasks)) {
      int32_t fragment = task.getFragment();
      tasksByFragment[fragment].push_back(index);
      taskStartTimes.push_back(launchCount);
      launchCount += std::ssize(fragments[fragment]);
    }
  }

  void groupIntoFrames() {
    std::map<std::pair<std::vector<int32_t>, bool>, size_t> frameIndices;
    for (LiveRange &liveRange : liveRanges) {
      if (liveRange.buffers.empty())
        continue;
      if (tasksByFragment[liveRange.firstUse.fragmentIndex].size() == 1) {
        unframedRanges.push_back(&liveRange);
        continue;
      }
      std::vector<int32_t> users;
      llvm::append_range(users, llvm::make_first_range(liveRange.lastUses));
      auto [found, isNew] = frameIndices.try_emplace(
          {users, liveRange.isOnHost()}, frames.size());
      if (isNew)
        frames.push_back({users, {}, liveRange.isOnHost()});
      frames[found->second].liveRanges.push_back(&liveRange);
    }
  }

  /// Returns the size and the time interval of `liveRange`, which is in no
  /// frame.
  Allocation getAllocation(const LiveRange &liveRange) const {
    if (liveRange.getByteCount() <= kMaxDedicatedBytes)
      return {liveRange.getByteCount(), 0, kEndOfSchedule};
    Allocation allocation{liveRange.getByteCount(), kEndOfSchedule,
                          liveRange.isBoundToTensor ? kEndOfSchedule : 0};
    for (auto [fragment, launch] : liveRange.lastUses) {
      int64_t firstLaunch = fragment == liveRange.firstUse.fragmentIndex
                                ? liveRange.firstUse.launchIndex
                                : 0;
      allocation.firstUse = std::min(
          allocation.firstUse,
          taskStartTimes[tasksByFragment[fragment].front()] + firstLaunch);
      allocation.lastUse =
          std::max(allocation.lastUse,
                   taskStartTimes[tasksByFragment[fragment].back()] + launch);
    }
    return allocation;
  }

  void assignOffset(const LiveRange &liveRange, int64_t offset,
                    std::optional<size_t> frame = {}) {
    for (BufferOp buffer : liveRange.buffers) {
      buffer.setOffset(offset);
      buffer.setFrame(frame);
    }
  }

  /// Assigns offsets within frame `index`, and returns its size in bytes.
  int64_t packFrame(size_t index, int64_t alignment) {
    const Frame &frame = frames[index];
    std::vector<Allocation> allocations;
    for (const LiveRange *liveRange : frame.liveRanges)
      allocations.push_back(
          {liveRange->getByteCount(), liveRange->firstUse.launchIndex,
           frame.fragments.size() > 1 ? kEndOfSchedule
                                      : liveRange->lastUses.begin()->second});
    int64_t bytes = assignArenaOffsets(allocations, alignment);
    for (auto [liveRange, allocation] :
         llvm::zip(frame.liveRanges, allocations))
      assignOffset(*liveRange, allocation.offset, index);
    return bytes;
  }

  /// Returns the indices of the tasks that use instance `instanceIndex` of
  /// `frame`.
  SmallVector<size_t> getFrameInstanceTasks(const Frame &frame,
                                            size_t instanceIndex) const {
    return llvm::map_to_vector(frame.fragments, [&](int32_t fragment) {
      return tasksByFragment[fragment][instanceIndex];
    });
  }

  /// Returns the size of the training program's state after the device weights,
  /// if this program shares them.
  int64_t getReservedBytesAfterWeights() {
    auto bytesByRank =
        function->getParentOp()->getAttrOfType<DenseI64ArrayAttr>(
            kReservedBytesAttrName);
    auto ranks = function->getAttrOfType<DenseI64ArrayAttr>(kRanksAttrName);
    if (!bytesByRank || !ranks)
      return 0;
    int64_t bytes = 0;
    for (auto [rank, rankBytes] : llvm::enumerate(bytesByRank.asArrayRef()))
      if (llvm::is_contained(ranks.asArrayRef(), rank))
        bytes = std::max(bytes, rankBytes);
    for (auto buffer : function.getOps<BufferOp>())
      if (buffer.getWeights() && !buffer.getHost())
        bytes -= static_cast<int64_t>(
            llvm::alignTo(getSizeInBytes(buffer), kBufferAlignment));
    return bytes;
  }

  /// Assigns all offsets in the host or the device arena, and returns its size
  /// in bytes.
  int64_t planArena(bool isHostArena) {
    int64_t alignment = isHostArena ? kHostAlignment : kBufferAlignment;
    std::vector<Allocation> allocations;
    std::vector<std::function<void(int64_t)>> offsetSetters;
    for (auto buffer : function.getOps<BufferOp>())
      if (buffer.getHost() == isHostArena &&
          !liveRangesByBuffer.contains(buffer)) {
        allocations.push_back(
            {getSizeInBytes(buffer), getStartTime(buffer), kEndOfSchedule});
        offsetSetters.emplace_back(
            [buffer](int64_t offset) { BufferOp(buffer).setOffset(offset); });
      }
    if (int64_t bytes = isHostArena ? 0 : getReservedBytesAfterWeights();
        bytes > 0) {
      allocations.push_back({bytes, Reserved, kEndOfSchedule});
      offsetSetters.emplace_back([](int64_t) {});
    }
    for (const LiveRange *liveRange : unframedRanges)
      if (liveRange->isOnHost() == isHostArena) {
        allocations.push_back(getAllocation(*liveRange));
        offsetSetters.emplace_back(
            [=, this](int64_t offset) { assignOffset(*liveRange, offset); });
      }
    for (size_t index : llvm::seq(frames.size())) {
      if (frames[index].isOnHost != isHostArena)
        continue;
      int64_t bytes = packFrame(index, alignment);
      for (size_t instanceIndex :
           llvm::seq(tasksByFragment[frames[index].fragments.front()].size())) {
        SmallVector<size_t> users =
            getFrameInstanceTasks(frames[index], instanceIndex);
        size_t lastTask = *llvm::max_element(users);
        allocations.push_back(
            {bytes, taskStartTimes[users.front()],
             taskStartTimes[lastTask] +
                 std::ssize(fragments[tasks[lastTask].getFragment()]) - 1});
        offsetSetters.emplace_back([=, this](int64_t offset) {
          for (size_t task : users)
            taskFrameOffsets[task][index] = offset;
        });
      }
    }
    int64_t bytes = assignArenaOffsets(allocations, alignment);
    for (auto [setOffset, allocation] : llvm::zip(offsetSetters, allocations))
      setOffset(allocation.offset);
    return bytes;
  }

  func::FuncOp function;
  ScheduleOp schedule;
  SmallVector<TaskAttr> tasks;
  OpBuilder builder;
  std::vector<std::vector<LaunchOp>> fragments;
  std::deque<LiveRange> liveRanges;
  llvm::DenseMap<Value, LiveRange *> liveRangesByBuffer;
  /// The task indices of each fragment. Every schedule runs a fragment's
  /// micro-batches in order.
  std::vector<std::vector<size_t>> tasksByFragment;
  /// The number of launches that precede each task.
  std::vector<int64_t> taskStartTimes;
  /// The ranges whose first fragment runs once.
  std::vector<LiveRange *> unframedRanges;
  std::vector<Frame> frames;
  /// Indexed by task and then by frame.
  std::vector<std::vector<int64_t>> taskFrameOffsets;
};

struct PlanMemoryPass : impl::PlanMemoryPassBase<PlanMemoryPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      if (function.getOps<ScheduleOp>().empty() ||
          function.getOps<FragmentOp>().empty()) {
        emitError(function.getLoc())
            << "this pass needs the output of --fuse: expected @"
            << function.getSymName()
            << " to contain exec.fragment and exec.schedule";
        return signalPassFailure();
      }
      if (failed(verifyLaunchCount(function)))
        return signalPassFailure();
      MemoryPlanner(function).planMemory();
    }
  }
};

} // namespace
} // namespace meshwright
