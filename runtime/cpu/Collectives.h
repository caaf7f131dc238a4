// Implements collectives and send/receive exchanges on the CPU, over any
// `Transport`.

#ifndef MESHWRIGHT_RUNTIME_CPU_COLLECTIVES_H
#define MESHWRIGHT_RUNTIME_CPU_COLLECTIVES_H

#include "runtime/core/Backend.h"
#include "runtime/ranks/Transport.h"

namespace meshwright::runtime {

/// Reductions combine the ranks in group order and accumulate half precision in
/// f32, so results are bitwise independent of the collective's kind and size.
class Collectives {
public:
  Collectives(const program::Program &program, Transport &transport,
              std::span<const program::ResolvedLaunch> launches);

  void runCollective(const program::ResolvedLaunch &resolvedLaunch);
  void runExchange(const program::ResolvedLaunch &resolvedLaunch);

  int64_t getScratchBytes() const {
    return static_cast<int64_t>(scratch.size());
  }

private:
  struct Call;

  void reducePartitions(const Call &call, Bytes source, bool isPartitioned,
                        std::byte *result);
  void gatherPartitions(const Call &call, MutableBytes result);
  void exchangeMessages(std::string_view operation);

  const program::Program &program;
  Transport &transport;
  MemoryMapping scratch;
  // Reused across calls, so that a step does not allocate.
  std::vector<Send> sends;
  std::vector<Receive> receives;
  std::vector<const std::byte *> inputs;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_CPU_COLLECTIVES_H
