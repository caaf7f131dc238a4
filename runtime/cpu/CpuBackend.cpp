// The CPU back end. It runs a rank's launches sequentially on the rank's
// thread.

#include "runtime/core/Backend.h"
#include "runtime/core/Elements.h"
#include "runtime/core/HostKernels.h"
#include "runtime/cpu/Collectives.h"
#include "runtime/cpu/Gemm.h"
#include "runtime/cpu/RandomOrder.h"
#include "support/Error.h"
#include "support/Overloaded.h"

#include <algorithm>
#include <map>
#include <thread>
#include <utility>

using namespace meshwright::program;

namespace meshwright::runtime {
namespace {

/// A program whose launches are resolved to the addresses of the arenas.
struct LoadedCpuProgram {
  LoadedCpuProgram(const Program &program, const Rank &rank,
                   ArenaBaseAddresses arenas)
      : launches(program, rank.getIndex(), arenas),
        kernels(program, rank.threadCount),
        collectives(program, rank.transport, launches.getAllLaunches()) {
    if (std::ranges::any_of(launches.getAllLaunches(),
                            [](const ResolvedLaunch &launch) {
                              return launch.getCallAs<Matmul>() ||
                                     launch.getCallAs<GroupedMatmul>();
                            }))
      loadGemmLibrary();
    for (size_t i = 0; i < kSectionCount; ++i)
      hasParallelGemm[i] = std::ranges::any_of(
          launches.getSectionLaunches(static_cast<Section>(i)), isParallelGemm);
  }

  LaunchList launches;
  HostKernels kernels;
  Collectives collectives;
  /// Indexed by `Section`.
  std::array<bool, kSectionCount> hasParallelGemm{};
};

class CpuBackend final : public Backend {
public:
  CpuBackend(const Program &program, const RankProgram &rankProgram,
             const Rank &rank, const ExecutorOptions &options)
      : options(options), rank(rank),
        arenas{allocateArena(rankProgram.deviceArenaBytes),
               allocateArena(rankProgram.hostArenaBytes)} {
    if (options.reorderSeed)
      random.emplace(splitMix64(*options.reorderSeed) + rank.getIndex());
    selectProgram(program);
  }

  void selectProgram(const Program &program) override {
    const RankProgram &rankProgram =
        *RankProgramView(program, rank.getIndex()).rankProgram;
    MemoryMapping &arena = arenas[std::to_underlying(MemorySpace::Device)];
    if (std::cmp_less(arena.size(), rankProgram.deviceArenaBytes)) {
      MemoryMapping larger = allocateArena(rankProgram.deviceArenaBytes);
      std::copy_n(arena.data(),
                  std::min<size_t>(arena.size(), rankProgram.deviceStateBytes),
                  larger.data());
      // The loaded programs point into the old arena.
      loadedPrograms.clear();
      arena = std::move(larger);
    }
    selected = &loadedPrograms
                    .try_emplace(
                        &program, program, rank,
                        ArenaBaseAddresses{arenas[0].data(), arenas[1].data()})
                    .first->second;
  }

  void unloadProgram(const Program &program) override {
    loadedPrograms.erase(&program);
  }

  void enqueue(Section section) override {
    std::span<const ResolvedLaunch> sectionLaunches =
        selected->launches.getSectionLaunches(section);
    if (selected->hasParallelGemm[std::to_underlying(section)])
      blockSignalsInGemmWorkers(rank.threadCount);
    SignalBlocker signalBlocker;
    if (!random) {
      for (const ResolvedLaunch &resolvedLaunch : sectionLaunches)
        runAndTrace(resolvedLaunch, signalBlocker);
      return;
    }
    for (int32_t index : sampleLaunchOrder(sectionLaunches, *random)) {
      if (options.maxDelay.count() > 0 && (*random)() % 8 == 0)
        std::this_thread::sleep_for(
            std::chrono::microseconds((*random)() % options.maxDelay.count()));
      runAndTrace(sectionLaunches[index], signalBlocker);
    }
  }

  void wait() override {}

  void read(Address address, MutableBytes bytes) override {
    std::copy_n(getPointer(address), bytes.size(), bytes.data());
  }

  void write(Address address, Bytes bytes) override {
    std::copy_n(bytes.data(), bytes.size(), getPointer(address));
  }

  void fillZero(const ArenaRange &range) override {
    std::fill_n(getPointer({range.space, range.offset}), range.byteCount,
                std::byte{0});
  }

  std::byte *getInputBuffer(Address address) override {
    return getPointer(address);
  }

  void beginTrace() override { isTracing = true; }

  std::vector<TraceEvent> endTrace() override {
    isTracing = false;
    return std::exchange(trace, {});
  }

  int64_t getWorkspaceBytes() const override {
    return selected->collectives.getScratchBytes();
  }

private:
  MemoryMapping allocateArena(int64_t bytes) const {
    MemoryMapping arena = MemoryMapping::allocate(bytes);
    if (options.poisonArenas)
      std::fill_n(arena.data(), arena.size(), options.getArenaFillByte());
    return arena;
  }

  std::byte *getPointer(Address address) const {
    return arenas[static_cast<size_t>(address.space)].data() + address.offset;
  }

  void runAndTrace(const ResolvedLaunch &resolvedLaunch,
                   SignalBlocker &signalBlocker) {
    if (!isTracing)
      return runLaunch(resolvedLaunch, signalBlocker);
    int64_t start = getTraceTimestamp();
    runLaunch(resolvedLaunch, signalBlocker);
    trace.push_back({resolvedLaunch.launch->labelIndex,
                     static_cast<int32_t>(resolvedLaunch.getStreamIndex()),
                     start, getTraceTimestamp()});
  }

  void runLaunch(const ResolvedLaunch &resolvedLaunch,
                 SignalBlocker &signalBlocker) {
    // Communication can wait until the timeout, and must stay interruptible.
    if (resolvedLaunch.launch->stream == Stream::Communication)
      signalBlocker.unblockSignals();
    std::visit(
        Overloaded{
            [&](const KernelCall &) {
              selected->kernels.runKernel(resolvedLaunch);
            },
            [&](const Matmul &) {
              runGemm(resolvedLaunch, rank.threadCount, signalBlocker);
            },
            [&](const GroupedMatmul &) {
              runGroupedGemm(resolvedLaunch, rank.threadCount, signalBlocker);
            },
            [&](const Attention &) {
              throw RunError("the CPU program has a fused attention launch, "
                             "which only the CUDA back end supports");
            },
            [&](const Collective &) {
              selected->collectives.runCollective(resolvedLaunch);
            },
            [&](const Exchange &) {
              selected->collectives.runExchange(resolvedLaunch);
            },
            [&](const Copy &) {
              std::copy_n(resolvedLaunch.getOperandMemory(0).data(),
                          resolvedLaunch.getOperandByteCount(0),
                          resolvedLaunch.getOperandMemory(1).data());
            },
            [&](const ZeroFill &) {
              std::fill_n(resolvedLaunch.getOperandMemory(0).data(),
                          resolvedLaunch.getOperandByteCount(0), std::byte{});
            }},
        resolvedLaunch.launch->call);
  }

  ExecutorOptions options;
  const Rank &rank;
  std::array<MemoryMapping, 2> arenas;
  std::map<const Program *, LoadedCpuProgram> loadedPrograms;
  LoadedCpuProgram *selected = nullptr;
  std::optional<std::mt19937_64> random;
  bool isTracing = false;
  std::vector<TraceEvent> trace;
};

} // namespace

std::unique_ptr<Backend> createCpuBackend(const Program &program,
                                          const Rank &rank,
                                          const ExecutorOptions &options) {
  return std::make_unique<CpuBackend>(
      program, *RankProgramView(program, rank.getIndex()).rankProgram, rank,
      options);
}

} // namespace meshwright::runtime
