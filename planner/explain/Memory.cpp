// Builds the "memory" entry of the report: the live bytes in a rank's arena
// over the simulated step, by kind of buffer.

#include "planner/cost/CommunicationCost.h"
#include "planner/explain/Report.h"

#include <array>
#include <set>
#include <utility>

using namespace meshwright::program;

namespace meshwright::planner {
namespace {

enum class BufferKind : uint8_t {
  Weights,
  Optimizer,
  Gradients,
  Inputs,
  Activations,
  Temporary
};
constexpr std::array kBufferKindNames{"weights", "optimizer",   "gradients",
                                      "inputs",  "activations", "temporary"};
using BytesByKind = std::array<int64_t, kBufferKindNames.size()>;

class MemoryTimeline {
public:
  MemoryTimeline(const RankTimeline &timeline,
                 llvm::ArrayRef<ArenaBuffer> buffers)
      : timeline(timeline), phases(timeline.getLaunchPhases()),
        fragmentExecutions(timeline.rankProgram.fragments.size()) {
    for (const TimedLaunch &timed : timeline.launches)
      if (timed.launch ==
          timeline.rankProgram.fragments[timed.task->fragmentIndex]
              .launches.data())
        fragmentExecutions[timed.task->fragmentIndex].push_back(&timed);
    for (const ArenaBuffer &buffer : buffers)
      if (!buffer.uses.empty())
        liveRangeStarts.emplace(buffer.frame, buffer.offset,
                                buffer.uses.front());
    for (const ArenaBuffer &buffer : buffers)
      addLiveRanges(buffer);
    llvm::sort(events);
  }

  /// Divides the step into `sampleCount` equal intervals, and returns the usage
  /// at the peak of each interval.
  std::vector<BytesByKind> sampleUsage(size_t sampleCount) const {
    std::vector<BytesByKind> samples;
    BytesByKind liveBytes{};
    auto event = events.begin();
    for (size_t index = 1; index <= sampleCount; ++index) {
      BytesByKind &peak = samples.emplace_back(liveBytes);
      double endTime = timeline.stepSeconds * static_cast<double>(index) /
                       static_cast<double>(sampleCount);
      for (; event != events.end() && event->time < endTime; ++event) {
        liveBytes[std::to_underlying(event->kind)] += event->deltaBytes;
        if (llvm::sum_of(liveBytes) > llvm::sum_of(peak))
          peak = liveBytes;
      }
    }
    return samples;
  }

private:
  /// At equal times, deallocations sort before allocations.
  struct AllocationEvent {
    double time;
    int64_t deltaBytes;
    BufferKind kind;

    auto operator<=>(const AllocationEvent &) const = default;
  };

  BufferKind classifyBuffer(const ArenaBuffer &buffer) const {
    if (buffer.role)
      return buffer.role == Role::Weight     ? BufferKind::Weights
             : buffer.role == Role::Gradient ? BufferKind::Gradients
             : buffer.role == Role::Input    ? BufferKind::Inputs
                                             : BufferKind::Optimizer;
    auto isUsedInPhase = [&](llvm::StringRef phase) {
      return llvm::any_of(buffer.uses, [&](LaunchIndex use) {
        return phases[use.fragment][use.launch] == phase;
      });
    };
    if (buffer.isPersistent)
      return isUsedInPhase("refresh") ? BufferKind::Weights
             : isUsedInPhase("prologue") && timeline.program.microBatchCount > 1
                 ? BufferKind::Gradients
                 : BufferKind::Optimizer;
    // The result of a bucket's all-gather is a ZeRO weight.
    LaunchIndex firstUse = buffer.uses.front();
    const Launch &producer = timeline.rankProgram.fragments[firstUse.fragment]
                                 .launches[firstUse.launch];
    const auto *collective = std::get_if<Collective>(&producer.call);
    if (collective && getChannelId(producer) < 0 &&
        collective->kind == CollectiveKind::AllGather)
      return BufferKind::Weights;
    return isUsedInPhase("forward") &&
                   (isUsedInPhase("backward") || isUsedInPhase("weights"))
               ? BufferKind::Activations
               : BufferKind::Temporary;
  }

  /// Adds a live range for each execution of the fragment that first uses
  /// `buffer`.
  void addLiveRanges(const ArenaBuffer &buffer) {
    if (buffer.isPersistent)
      return events.push_back({-1, buffer.bytes, classifyBuffer(buffer)});
    if (buffer.uses.empty())
      return;
    LaunchIndex firstUse = buffer.uses.front(), lastUse = buffer.uses.back();
    BufferKind kind = classifyBuffer(buffer);
    // If the last use is in place, `buffer` is dead once that launch starts.
    bool isReusedInPlace =
        lastUse != firstUse &&
        liveRangeStarts.contains({buffer.frame, buffer.offset, lastUse});
    for (size_t iteration :
         llvm::seq(fragmentExecutions[firstUse.fragment].size())) {
      double startTime = timeline.stepSeconds, endTime = 0;
      for (LaunchIndex use : buffer.uses) {
        llvm::ArrayRef<const TimedLaunch *> executions =
            fragmentExecutions[use.fragment];
        const TimedLaunch &timed =
            (buffer.frame < 0 || iteration >= executions.size()
                 ? executions.back()
                 : executions[iteration])[use.launch];
        startTime = std::min(startTime, timed.startTime);
        endTime = std::max(endTime, isReusedInPlace && use == lastUse
                                        ? timed.startTime
                                        : timed.endTime);
      }
      events.push_back({startTime, buffer.bytes, kind});
      events.push_back({endTime, -buffer.bytes, kind});
    }
  }

  const RankTimeline &timeline;
  LaunchPhases phases;
  /// For each fragment, the first launch of each of its executions.
  std::vector<std::vector<const TimedLaunch *>> fragmentExecutions;
  /// The frame, offset and first use of every buffer.
  std::set<std::tuple<int32_t, int64_t, LaunchIndex>> liveRangeStarts;
  std::vector<AllocationEvent> events;
};

} // namespace

Json describeMemory(const RankTimeline &timeline,
                    llvm::ArrayRef<ArenaBuffer> buffers) {
  constexpr size_t kSampleCount = 240;
  std::vector<BytesByKind> samples =
      MemoryTimeline(timeline, buffers).sampleUsage(kSampleCount);
  const BytesByKind &peak =
      *std::ranges::max_element(samples, {}, [](const BytesByKind &sample) {
        return llvm::sum_of(sample);
      });
  Json json;
  for (auto [kind, name] : llvm::enumerate(kBufferKindNames)) {
    json["at_peak"][name] = peak[kind];
    for (const BytesByKind &sample : samples)
      json["over_time"][name].push_back(sample[kind]);
  }
  json["at_peak"]["gaps"] =
      timeline.rankProgram.deviceArenaBytes - llvm::sum_of(peak);
  return json;
}

} // namespace meshwright::planner
