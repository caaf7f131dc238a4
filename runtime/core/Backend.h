// The interface that a device back end (CPU or CUDA) implements for `Executor`.

#ifndef MESHWRIGHT_RUNTIME_CORE_BACKEND_H
#define MESHWRIGHT_RUNTIME_CORE_BACKEND_H

#include "program/LaunchList.h"
#include "runtime/core/Shard.h"
#include "runtime/ranks/Rank.h"
#include "support/Posix.h"

#include <memory>

namespace meshwright::runtime {

using program::ArenaBaseAddresses;
using program::LaunchList;
using program::ResolvedLaunch;
using program::Section;

struct ExecutorOptions {
  /// Fills the arenas with NaN bytes at start-up, to expose uninitialized
  /// reads.
  bool poisonArenas = false;
  /// Whether `Backend::selectProgram` will be called.
  bool switchesPrograms = false;
  /// Whether `Backend::beginTrace` will be called.
  bool enableTracing = false;
  /// CUDA only: selects GEMM algorithms by timing the candidates.
  bool autotune = true;
  /// CPU only: runs launches in a random order that respects their
  /// dependencies, to expose operands whose reads and writes are declared
  /// incorrectly.
  std::optional<uint64_t> reorderSeed;
  /// With `reorderSeed`: the maximum random delay before a launch.
  std::chrono::microseconds maxDelay{0};

  std::byte getArenaFillByte() const {
    return std::byte(poisonArenas ? 0xff : 0);
  }
};

/// One executed launch. `start` and `end` are `getTraceTimestamp` values.
struct TraceEvent {
  int32_t label;
  int32_t stream;
  int64_t start, end;
};

/// Owns the arenas of one rank, and executes its launches.
class Backend {
public:
  virtual ~Backend() = default;

  /// Collective. Makes later calls use `program`, which must have the state
  /// layout of the current one. Preserves the state, and nothing else in the
  /// arenas. `program` stays loaded, and must stay alive, until
  /// `unloadProgram`.
  virtual void selectProgram(const program::Program &program) = 0;
  /// Frees the resources of `program`, which must not be selected.
  virtual void unloadProgram(const program::Program &program) = 0;

  /// Enqueues the launches of `section`, and may return before they finish.
  /// Sections run in order.
  virtual void enqueue(Section section) = 0;
  /// Blocks until all enqueued sections have finished.
  virtual void wait() = 0;

  /// `read` and `write` first wait for all enqueued sections.
  virtual void read(Address address, MutableBytes bytes) = 0;
  virtual void write(Address address, Bytes bytes) = 0;
  /// Zeroes `range` after the enqueued sections.
  virtual void fillZero(const program::ArenaRange &range) = 0;

  /// To feed a batch, call `beginInputs`, write each input shard to its
  /// `getInputBuffer`, and call `endInputs`. Only sections enqueued afterwards
  /// see the batch.
  virtual void beginInputs() {}
  virtual std::byte *getInputBuffer(Address address) = 0;
  virtual void endInputs() {}

  virtual void beginTrace() = 0;
  virtual std::vector<TraceEvent> endTrace() = 0;

  /// Returns the device memory that the back end allocates outside the arena.
  virtual int64_t getWorkspaceBytes() const = 0;
};

std::unique_ptr<Backend> createCpuBackend(const program::Program &program,
                                          const Rank &rank,
                                          const ExecutorOptions &options);

/// Loads the NVIDIA driver, whose symbols the CUDA module needs, and then that
/// module. Throws `InputError`.
SharedLibrary loadCudaModule();

/// The CUDA module's entry point. The caller owns the result.
extern "C" Backend *meshwrightMakeCudaBackend(const program::Program &program,
                                              const Rank &rank,
                                              const ExecutorOptions &options);

/// Also in the CUDA module. Sets `context` to an owner of the first GPU's
/// primary context, if that is the only GPU or if `usesFirstGpu`.
extern "C" void meshwrightRetainGpuContext(bool usesFirstGpu,
                                           std::shared_ptr<void> &context);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_CORE_BACKEND_H
