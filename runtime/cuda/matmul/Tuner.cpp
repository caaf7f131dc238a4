#include "runtime/cuda/matmul/Tuner.h"

#include "runtime/core/Elements.h"
#include "runtime/ranks/TuningAgreement.h"
#include "support/Checksum.h"
#include "support/Files.h"
#include "support/Format.h"

#include <cmath>
#include <fstream>
#include <ranges>

namespace meshwright::runtime::cuda {
namespace {

constexpr std::string_view kOperation = "timing a matmul";

/// Returns an empty path if neither XDG_CACHE_HOME nor HOME is set.
Path getCacheDirectory() {
  if (const char *cache = std::getenv("XDG_CACHE_HOME"); cache && *cache)
    return Path(cache) / "meshwright/matmul";
  const char *home = std::getenv("HOME");
  return home ? Path(home) / ".cache/meshwright/matmul" : Path();
}

class Tuner {
public:
  Tuner(const Gpu &gpu, Bytes liveState)
      : liveState(liveState),
        keyPrefix(std::format("{}, cuBLASLt {}, ", gpu.getName(),
                              cublasLtGetVersion())) {}

  size_t selectFastest(const TuningProblem &problem);

private:
  bool writesLiveState(const TuningProblem &problem) const;
  size_t measureCandidates(const TuningProblem &problem);
  void fillWithRandomData(MutableBytes operand);
  OwnedGraph captureCandidate(const TuningProblem &problem, size_t candidate,
                              int repeatCount);
  float measureMilliseconds(const OwnedGraph &graph);

  bool isLiveState(const void *address) const {
    return getDeviceAddress(address) - getDeviceAddress(liveState.data()) <
           liveState.size();
  }

  Bytes liveState;
  /// The GPU and the cuBLASLt version, which are part of every cache key.
  std::string keyPrefix;
  OwnedStream stream = makeStream();
  OwnedEvent start = makeEvent(CU_EVENT_DEFAULT),
             end = makeEvent(CU_EVENT_DEFAULT);
  /// `workspace` and `randomData` are allocated on first use.
  Memory workspace;
  std::vector<uint16_t> randomData;
};

bool Tuner::writesLiveState(const TuningProblem &problem) const {
  for (const ResolvedLaunch &action : problem.actions)
    for (auto [operand, address] :
         std::views::zip(action.launch->operands, action.operandAddresses))
      if (operand.isWritten && isLiveState(address))
        return true;
  return false;
}

// A cache entry is a candidate index, so a corrupt entry can only select a slow
// candidate. Errors in reading or writing the cache are ignored.
size_t Tuner::selectFastest(const TuningProblem &problem) {
  Path directory = getCacheDirectory();
  if (directory.empty())
    return writesLiveState(problem) ? 0 : measureCandidates(problem);
  std::string key = std::format("{}{}, of {}", keyPrefix, problem.key,
                                problem.candidateCount);
  Path entry = directory / std::format("{:x}", computeChecksum(key));
  size_t selectedIndex = 0;
  if (std::ifstream(entry) >> selectedIndex &&
      selectedIndex < problem.candidateCount)
    return selectedIndex;
  if (writesLiveState(problem))
    return 0;
  selectedIndex = measureCandidates(problem);
  std::error_code ignored;
  std::filesystem::create_directories(directory, ignored);
  std::ofstream(entry) << selectedIndex << " " << key << "\n";
  return selectedIndex;
}

/// Zeros draw less power than real data, and so would be timed at a higher
/// clock rate.
void Tuner::fillWithRandomData(MutableBytes operand) {
  size_t filledBytes =
      std::min(operand.size(), randomData.size() * sizeof randomData[0]);
  copyAsync(operand.data(), randomData.data(), filledBytes, stream.get());
  for (; filledBytes < operand.size(); filledBytes *= 2)
    copyAsync(operand.data() + filledBytes, operand.data(),
              std::min(filledBytes, operand.size() - filledBytes),
              stream.get());
}

/// Candidates are timed in a CUDA graph, like the launches of a step. The graph
/// records the events too, so that a delay of the host is not measured.
OwnedGraph Tuner::captureCandidate(const TuningProblem &problem,
                                   size_t candidate, int repeatCount) {
  return captureGraph(stream.get(), [&] {
    auto recordEvent = [&](const OwnedEvent &event) {
      check(cuEventRecordWithFlags(event.get(), stream.get(),
                                   CU_EVENT_RECORD_EXTERNAL),
            kOperation);
    };
    recordEvent(start);
    for (int i = 0; i < repeatCount; ++i)
      problem.launch(candidate, {stream.get(), workspace});
    recordEvent(end);
  });
}

float Tuner::measureMilliseconds(const OwnedGraph &graph) {
  float milliseconds = 0;
  check(cuGraphUpload(graph.get(), stream.get()), kOperation);
  check(cuGraphLaunch(graph.get(), stream.get()), kOperation);
  check(cuStreamSynchronize(stream.get()), kOperation);
  check(cuEventElapsedTime(&milliseconds, start.get(), end.get()), kOperation);
  return milliseconds;
}

size_t Tuner::measureCandidates(const TuningProblem &problem) {
  if (problem.candidateCount == 1)
    return 0;
  if (randomData.empty()) {
    workspace = Memory(program::MemorySpace::Device, kMaxMatmulWorkspaceBytes,
                       "the autotuning workspace");
    // These bit patterns have moderate magnitudes as bf16, as f16, and in pairs
    // as f32.
    for (uint64_t i = 0; i < 1 << 18; ++i)
      randomData.push_back((splitMix64(i) & 0x87ff) | 0x3800);
  }
  for (const ResolvedLaunch &action : problem.actions)
    for (size_t i = 0; i < action.operandAddresses.size(); ++i)
      if (!isLiveState(action.operandAddresses[i]))
        fillWithRandomData(action.getOperandMemory(i));

  constexpr float kSampleMilliseconds = 0.5F, kMaxRepeatCount = 24;
  OwnedGraph singleLaunch = captureCandidate(problem, 0, 1);
  float launchMilliseconds = std::min(measureMilliseconds(singleLaunch),
                                      measureMilliseconds(singleLaunch));
  int repeatCount = static_cast<int>(std::clamp(
      kSampleMilliseconds / launchMilliseconds, 1.F, kMaxRepeatCount));
  struct Measurement {
    size_t candidate;
    OwnedGraph graph;
    float bestMilliseconds = INFINITY;
  };
  std::vector<Measurement> measurements;
  for (size_t candidate = 0; candidate < problem.candidateCount; ++candidate)
    measurements.push_back(
        {candidate, captureCandidate(problem, candidate, repeatCount)});
  // Measurements are interleaved, since the clock rate drifts. Each round drops
  // the candidates slower than `margin` times the best. The last margin is the
  // timing noise.
  for (float margin : {1.3F, 1.1F, 1.05F, 1.03F, 1.005F}) {
    float fastestMilliseconds = INFINITY;
    for (Measurement &measurement : measurements) {
      measurement.bestMilliseconds = std::min(
          measurement.bestMilliseconds, measureMilliseconds(measurement.graph));
      fastestMilliseconds =
          std::min(fastestMilliseconds, measurement.bestMilliseconds);
    }
    std::erase_if(measurements, [&](const Measurement &measurement) {
      return measurement.bestMilliseconds > fastestMilliseconds * margin;
    });
  }
  return measurements.front().candidate;
}

} // namespace

void autotune(std::span<const TuningProblem> problems,
              const program::Program &program, const Gpu &gpu,
              Transport &transport, const ExecutorOptions &options,
              Bytes liveState) {
  if (program.deterministic || gpu.getSharing().byAnyRank || !options.autotune)
    return;
  Tuner tuner(gpu, liveState);
  std::vector<TuningResult> results;
  for (const TuningProblem &problem : problems)
    results.push_back({computeChecksum(problem.key), problem.candidateCount,
                       tuner.selectFastest(problem)});
  agreeOnTuningResults(results, transport);
  for (auto [problem, result] : std::views::zip(problems, results))
    problem.selectedIndex = result.selectedIndex;
}

} // namespace meshwright::runtime::cuda
