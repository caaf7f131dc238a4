// The CUDA back end. It runs each section of a program as one CUDA graph, which
// is captured on first use.

#include "runtime/cuda/CudaProgram.h"
#include "runtime/cuda/DeviceArena.h"
#include "runtime/cuda/Watchdog.h"
#include "support/Format.h"

#include <cstdlib>
#include <map>
#include <ranges>

using namespace meshwright::program;

namespace meshwright::runtime::cuda {
namespace {

constexpr std::array<const char *, kSectionCount> kSectionNames{
    "initializing", "refreshing compute weights", "computing gradients",
    "updating", "running a step"};

class CudaBackend final : public Backend {
public:
  CudaBackend(const RankProgram &rankProgram, const Rank &rank,
              const ExecutorOptions &options)
      : rank(rank), options(options), transport(rank.transport),
        failure(rank.failure), gpu(rank), watchdog(transport),
        deviceArena(rankProgram.deviceArenaBytes, options.switchesPrograms),
        hostArena(MemorySpace::Host, rankProgram.hostArenaBytes, "the arena") {}

  /// Collective. It is not part of the constructor, so that the destructor runs
  /// if it throws.
  void initialize(const Program &program, const RankProgram &rankProgram) {
    // NCCL cannot register a buffer that spans several physical allocations, as
    // one in a grown arena may.
    if (options.switchesPrograms)
      setenv("NCCL_GRAPH_REGISTER", "0", /*replace=*/0);
    if (findTensor(program, Role::Counter, kFp8RangesName))
      gpu.checkSupportsFp8();
    loadProgram(program, /*liveState=*/{});
    fillAsync(deviceArena.data(), rankProgram.deviceArenaBytes,
              options.getArenaFillByte(), stream.get());
    fillAsync(hostArena.data(), hostArena.size(), options.getArenaFillByte(),
              stream.get());
    wait();
  }

  void selectProgram(const Program &program) override {
    if (auto found = loadedPrograms.find(&program);
        found != loadedPrograms.end()) {
      selected = &found->second;
      return;
    }
    wait();
    failure.setOnException([&] {
      const RankProgram &rankProgram =
          *RankProgramView(program, rank.getIndex()).rankProgram;
      deviceArena.grow(rankProgram.deviceArenaBytes);
      loadProgram(program,
                  Bytes(deviceArena.data(), rankProgram.deviceStateBytes));
    });
    wait();
  }

  void unloadProgram(const Program &program) override {
    wait();
    loadedPrograms.erase(&program);
  }

  /// Waits for enqueued work, which uses the members. After a failure, that
  /// work may never finish, and the peers may never destroy their
  /// communicators.
  ~CudaBackend() override {
    bool hasFailed = failure.isSet() || failure.isCallerUnwinding();
    bool dependsOnPeers = transport.size() > 1;
    Clock::time_point deadline =
        computeDeadline(failure.isSet() || (hasFailed && dependsOnPeers)
                            ? Seconds(1)
                            : transport.getTimeout());
    CUresult state;
    while ((state = cuStreamQuery(stream.get())) == CUDA_ERROR_NOT_READY &&
           Clock::now() < deadline)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (state == CUDA_ERROR_NOT_READY)
      disableGpuCleanup();
    if (state != CUDA_SUCCESS)
      failure.set();
    if (hasFailed || state != CUDA_SUCCESS)
      communicators.leakCommunicators();
  }

  void enqueue(Section section) override {
    failure.setOnException([&] {
      if (!selected->getGraph(section))
        captureSection(section);
      operation = kSectionNames[std::to_underlying(section)];
      watchdog.runWithTimeout(operation, [&] {
        check(cuGraphLaunch(selected->getGraph(section), stream.get()),
              operation);
      });
    });
  }

  void wait() override {
    failure.setOnException(
        [&] { pollUntilReady([&] { return cuStreamQuery(stream.get()); }); });
  }

  void read(Address address, MutableBytes bytes) override {
    copyAndWait(bytes.data(), getPointer(address), bytes.size());
  }

  void write(Address address, Bytes bytes) override {
    copyAndWait(getPointer(address), bytes.data(), bytes.size());
  }

  void fillZero(const ArenaRange &range) override {
    failure.setOnException([&] {
      fillAsync(getPointer({range.space, range.offset}), range.byteCount,
                std::byte{0}, stream.get());
    });
  }

  void beginInputs() override {
    failure.setOnException([&] {
      pollUntilReady(
          [&] { return selected->getInputQueue().queryStagingBuffer(); });
    });
  }
  std::byte *getInputBuffer(Address address) override {
    return selected->getInputQueue().getStagingBuffer(address);
  }
  void endInputs() override {
    failure.setOnException(
        [&] { selected->getInputQueue().submit(stream.get()); });
  }

  void beginTrace() override {
    wait();
    tracer.value().beginTrace();
  }

  std::vector<TraceEvent> endTrace() override {
    wait();
    return tracer.value().endTrace();
  }

  int64_t getWorkspaceBytes() const override {
    int64_t bytes = 0;
    for (const CudaProgram &program : loadedPrograms | std::views::values)
      bytes += program.getWorkspaceBytes();
    return bytes;
  }

private:
  ArenaBaseAddresses getArenaAddresses() const {
    return {deviceArena.data(), hostArena.data()};
  }

  std::byte *getPointer(Address address) const {
    return getArenaAddresses()[std::to_underlying(address.space)] +
           address.offset;
  }

  /// Collective. Loads and selects `program`, and connects its process groups.
  void loadProgram(const Program &program, Bytes liveState) {
    selected =
        &loadedPrograms
             .try_emplace(&program, program, rank, gpu, getArenaAddresses(),
                          liveState, communicators, tracer, options)
             .first->second;
    if (options.enableTracing && !tracer)
      tracer.emplace();
    transport.barrier("loading the program");
    watchdog.runWithTimeout("starting NCCL", [&] {
      communicators.connect(program, selected->getLaunches(), rank, gpu,
                            stream.get());
    });
  }

  /// Copies synchronously. A copy with pageable memory blocks without a
  /// timeout, so this first waits for the stream with one.
  void copyAndWait(void *destination, const void *source, size_t bytes) {
    wait();
    failure.setOnException(
        [&] { copyAsync(destination, source, bytes, stream.get()); });
    wait();
  }

  /// Throws if a peer is lost or NCCL has failed. NCCL may detect a closed
  /// connection before the transport does, but only the transport can name the
  /// peer, so it gets two seconds to do so.
  void checkPeers(std::string_view operation) {
    auto throwIfPeerLost = [&] {
      if (std::optional<int> peer = transport.findDisconnectedPeer())
        transport.throwPeerDisconnected(*peer, operation);
    };
    throwIfPeerLost();
    try {
      communicators.checkAsyncErrors();
    } catch (const RunError &) {
      for (Seconds elapsed{0}; elapsed < Seconds(2); elapsed += Seconds(0.02)) {
        throwIfPeerLost();
        std::this_thread::sleep_for(Seconds(0.02));
      }
      throw;
    }
  }

  /// Calls `query` until the GPU is ready or the timeout expires. Spins at
  /// first, since even the shortest sleep is a significant fraction of a step.
  void pollUntilReady(auto query) {
    constexpr Seconds kSpinDuration{0.25};
    Clock::time_point start = Clock::now();
    CUresult state;
    while ((state = query()) == CUDA_ERROR_NOT_READY) {
      Seconds elapsed = Clock::now() - start;
      if (elapsed < kSpinDuration) {
        std::this_thread::yield();
        continue;
      }
      checkPeers(operation);
      if (elapsed > transport.getTimeout())
        throw RunError(std::format("rank {} waited {:g} s for its GPU in '{}'",
                                   transport.getRank(),
                                   transport.getTimeout().count(), operation));
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    if (state != CUDA_SUCCESS)
      check(state, std::format("rank {} was executing '{}'",
                               transport.getRank(), operation));
  }

  /// Capturing may load code, which would block behind a waiting NCCL kernel.
  /// So no rank runs anything until all have captured.
  void captureSection(Section section) {
    wait();
    watchdog.runWithTimeout("capturing a graph",
                            [&] { selected->captureGraph(section); });
    transport.barrier("capturing a graph");
  }

  const Rank &rank;
  ExecutorOptions options;
  Transport &transport;
  FailureFlag failure;
  /// Names the last enqueued section, for error messages.
  const char *operation = "start-up";
  Gpu gpu;
  Watchdog watchdog;
  OwnedStream stream = makeStream();
  DeviceArena deviceArena;
  Memory hostArena;
  Communicators communicators;
  std::optional<Tracer> tracer;
  /// Declared after `communicators`, because destroying a communicator waits
  /// until its graphs are destroyed.
  std::map<const Program *, CudaProgram> loadedPrograms;
  CudaProgram *selected = nullptr;
};

} // namespace
} // namespace meshwright::runtime::cuda

namespace meshwright::runtime {

[[gnu::visibility("default")]] void
meshwrightRetainGpuContext(bool usesFirstGpu, std::shared_ptr<void> &context) {
  int count = 0;
  CUdevice device = 0;
  CUcontext primary = nullptr;
  if (cuInit(0) == CUDA_SUCCESS && cuDeviceGetCount(&count) == CUDA_SUCCESS &&
      (usesFirstGpu || count == 1) && cuDeviceGet(&device, 0) == CUDA_SUCCESS &&
      cuDevicePrimaryCtxRetain(&primary, device) == CUDA_SUCCESS)
    context.reset(primary,
                  [device](CUcontext) { cuDevicePrimaryCtxRelease(device); });
}

[[gnu::visibility("default")]] Backend *
meshwrightMakeCudaBackend(const Program &program, const Rank &rank,
                          const ExecutorOptions &options) {
  return rank.failure.setOnException([&] {
    const RankProgram &rankProgram =
        *RankProgramView(program, rank.getIndex()).rankProgram;
    auto backend =
        std::make_unique<cuda::CudaBackend>(rankProgram, rank, options);
    // The destructor must find the flag set, so it is set before unwinding.
    rank.failure.setOnException(
        [&] { backend->initialize(program, rankProgram); });
    return backend.release();
  });
}

} // namespace meshwright::runtime
