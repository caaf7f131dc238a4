#include "runtime/io/Trace.h"

#include "runtime/io/Json.h"

#include <format>

namespace meshwright::runtime {

std::string
formatTrace(const program::Program &program,
            const std::vector<std::vector<TraceEvent>> &eventsByRank) {
  constexpr std::array<const char *, program::kStreamCount> kStreamNames{
      "compute", "auxiliary compute", "small kernels", "communication", "copy",
      "host"};
  int64_t startTime = INT64_MAX;
  for (const std::vector<TraceEvent> &events : eventsByRank)
    for (const TraceEvent &event : events)
      startTime = std::min(startTime, event.start);
  auto toMicroseconds = [](int64_t nanoseconds) {
    return static_cast<double>(nanoseconds) / 1000;
  };

  std::string lines;
  auto appendEvent = [&](const Json &event) {
    lines += (lines.empty() ? "" : ",\n") + serializeJson(event);
  };
  for (size_t rank = 0; rank < eventsByRank.size(); ++rank) {
    appendEvent({{"ph", "M"},
                 {"name", "process_name"},
                 {"pid", rank},
                 {"args", {{"name", std::format("rank {}", rank)}}}});
    for (size_t stream = 0; stream < kStreamNames.size(); ++stream)
      appendEvent({{"ph", "M"},
                   {"name", "thread_name"},
                   {"pid", rank},
                   {"tid", stream},
                   {"args", {{"name", kStreamNames[stream]}}}});
    for (const TraceEvent &event : eventsByRank[rank])
      appendEvent({{"ph", "X"},
                   {"name", program.launchLabels[event.label]},
                   {"pid", rank},
                   {"tid", event.stream},
                   {"ts", toMicroseconds(event.start - startTime)},
                   {"dur", toMicroseconds(event.end - event.start)}});
  }
  return "{\"traceEvents\":[\n" + lines + "\n]}\n";
}

} // namespace meshwright::runtime
