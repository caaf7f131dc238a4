#include "runtime/cuda/Tracer.h"

#include "support/Format.h"

#include <cupti.h>
#include <mutex>

namespace meshwright::runtime::cuda {
namespace {

const SharedLibrary &getCupti() {
  static SharedLibrary library(
      std::format("libcupti.so.{}", CUDA_VERSION / 1000),
      "--trace on a GPU needs CUPTI, from the CUDA toolkit");
  return library;
}

#define CUPTI(function) getCupti().findSymbol<decltype(function)>(#function)

void check(CUptiResult result) {
  if (result == CUPTI_SUCCESS)
    return;
  const char *description = "unknown error";
  CUPTI(cuptiGetResultString)(result, &description);
  throw RunError(std::format("CUPTI error while tracing: {}", description));
}

constexpr std::array kActivityKinds{CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
                                    CUPTI_ACTIVITY_KIND_MEMCPY,
                                    CUPTI_ACTIVITY_KIND_MEMSET};

/// The high 32 bits of `nodeId` identify the graph. The low 32 bits are equal
/// in the captured graph and in its instance.
uint32_t getNodeIndex(uint64_t nodeId) { return static_cast<uint32_t>(nodeId); }

uint32_t getNodeIndex(CUgraphNode node) {
  uint64_t id = 0;
  check(CUPTI(cuptiGetGraphNodeId)(node, &id));
  return getNodeIndex(id);
}

struct NodeActivity {
  uint32_t node;
  int64_t start, end;
};

/// Global, because CUPTI's callbacks have no user pointer.
struct ActivityLog {
  std::mutex mutex;
  bool isRecording = false;
  std::vector<NodeActivity> activities;
} activityLog;

void allocateActivityBuffer(uint8_t **buffer, size_t *size,
                            size_t *maxRecords) {
  *size = 4 << 20;
  *buffer = new uint8_t[*size];
  *maxRecords = 0;
}

template <typename Record>
void appendActivity(const CUpti_Activity *activity) {
  const auto &record = *reinterpret_cast<const Record *>(activity);
  if (record.graphNodeId != 0)
    activityLog.activities.push_back({getNodeIndex(record.graphNodeId),
                                      static_cast<int64_t>(record.start),
                                      static_cast<int64_t>(record.end)});
}

void processActivityBuffer(CUcontext, uint32_t, uint8_t *buffer, size_t,
                           size_t validBytes) {
  std::unique_ptr<uint8_t[]> owner(buffer);
  std::scoped_lock lock(activityLog.mutex);
  auto *getNextRecord = CUPTI(cuptiActivityGetNextRecord);
  CUpti_Activity *activity = nullptr;
  while (activityLog.isRecording &&
         getNextRecord(buffer, validBytes, &activity) == CUPTI_SUCCESS) {
    if (activity->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
      appendActivity<CUpti_ActivityKernel10>(activity);
    else if (activity->kind == CUPTI_ACTIVITY_KIND_MEMCPY)
      appendActivity<CUpti_ActivityMemcpy6>(activity);
    else if (activity->kind == CUPTI_ACTIVITY_KIND_MEMSET)
      appendActivity<CUpti_ActivityMemset4>(activity);
  }
}

void flushAndSetRecording(bool isRecording) {
  check(CUPTI(cuptiActivityFlushAll)(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
  std::scoped_lock lock(activityLog.mutex);
  activityLog.isRecording = isRecording;
}

TraceEvent createTraceEvent(const ResolvedLaunch &action, int64_t start,
                            int64_t end) {
  return {action.launch->labelIndex,
          static_cast<int32_t>(action.getStreamIndex()), start, end};
}

} // namespace

Tracer::Tracer() {
  check(CUPTI(cuptiActivityRegisterCallbacks)(allocateActivityBuffer,
                                              processActivityBuffer));
  for (CUpti_ActivityKind kind : kActivityKinds)
    check(CUPTI(cuptiActivityEnable)(kind));
}

// Only a missing symbol throws, and the constructor has already used CUPTI.
// NOLINTNEXTLINE(bugprone-exception-escape)
Tracer::~Tracer() {
  for (CUpti_ActivityKind kind : kActivityKinds)
    if (isGpuCleanupEnabled())
      CUPTI(cuptiActivityDisable)(kind);
}

void Tracer::recordCapture(const ResolvedLaunch &action,
                           std::span<const CUgraphNode> endNodes) {
  for (CUgraphNode node : endNodes)
    actionByLastNode.try_emplace(getNodeIndex(node), &action);
}

/// `replacement` has a higher index than all captured nodes, so it needs its
/// own entry.
void Tracer::recordReplacement(CUgraphNode original, CUgraphNode replacement) {
  if (auto owner = actionByLastNode.lower_bound(getNodeIndex(original));
      owner != actionByLastNode.end())
    actionByLastNode.try_emplace(getNodeIndex(replacement), owner->second);
}

void Tracer::recordHostKernel(const ResolvedLaunch &action, int64_t start,
                              int64_t end) {
  std::scoped_lock lock(activityLog.mutex);
  if (activityLog.isRecording)
    hostEvents.push_back(createTraceEvent(action, start, end));
}

void Tracer::beginTrace() { flushAndSetRecording(true); }

std::vector<TraceEvent> Tracer::endTrace() {
  flushAndSetRecording(false);
  std::vector<TraceEvent> events = std::exchange(hostEvents, {});
  for (NodeActivity activity : std::exchange(activityLog.activities, {}))
    if (auto owner = actionByLastNode.lower_bound(activity.node);
        owner != actionByLastNode.end())
      events.push_back(
          createTraceEvent(*owner->second, activity.start, activity.end));
  std::ranges::sort(events, {}, &TraceEvent::start);
  return events;
}

} // namespace meshwright::runtime::cuda
