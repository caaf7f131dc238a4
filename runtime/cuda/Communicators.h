// Runs collectives and point-to-point exchanges with NCCL.

#ifndef MESHWRIGHT_RUNTIME_CUDA_COMMUNICATORS_H
#define MESHWRIGHT_RUNTIME_CUDA_COMMUNICATORS_H

#include "runtime/core/Backend.h"
#include "runtime/cuda/Driver.h"

#include <map>
#include <nccl.h>

namespace meshwright::runtime::cuda {

class Communicators {
public:
  /// Creates the communicators that `actions` use, unless they exist.
  /// Collective. NCCL connects peers on their first message, so this also
  /// enqueues one operation of each kind, which overwrites their results in the
  /// arena's scratch memory.
  void connect(const program::Program &program,
               std::span<const ResolvedLaunch> actions, const Rank &rank,
               const Gpu &gpu, CUstream stream);

  void launch(const program::Program &program, const ResolvedLaunch &action,
              CUstream stream) const;

  /// Throws a `RunError` if a communicator has an asynchronous error.
  void checkAsyncErrors() const;

  /// Skips `ncclCommDestroy`, which waits without a timeout for the other ranks
  /// on this host to call it.
  void leakCommunicators();

private:
  using Communicator = Owned<ncclComm_t, ncclCommDestroy>;

  static Communicator createCommunicator(std::span<const int32_t> members,
                                         Transport &transport);
  void warmUpSendRecv(std::span<const ResolvedLaunch> actions, CUstream stream);
  void warmUpCollectives(const program::Program &program,
                         std::span<const ResolvedLaunch> actions,
                         CUstream stream) const;

  Memory warmUpBuffer;
  /// Keyed by the member ranks. The empty key is the communicator of all ranks
  /// that carries the exchanges.
  std::map<std::vector<int32_t>, Communicator> communicators;
};

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_COMMUNICATORS_H
