// Runs CPU kernels, such as an offloaded optimizer, as host nodes of a graph.

#ifndef MESHWRIGHT_RUNTIME_CUDA_HOSTFUNCTIONS_H
#define MESHWRIGHT_RUNTIME_CUDA_HOSTFUNCTIONS_H

#include "runtime/cuda/Driver.h"

#include <deque>
#include <mutex>

namespace meshwright::runtime::cuda {

/// CUDA may run all host functions of a process on one thread, NCCL's among
/// them. That delays them but cannot deadlock, as long as no function calls
/// CUDA or waits for the GPU or a peer.
class HostFunctions {
public:
  HostFunctions() = default;
  HostFunctions(const HostFunctions &) = delete;
  HostFunctions &operator=(const HostFunctions &) = delete;

  /// After a failure, a blocked graph may still resume, so this turns its host
  /// nodes into no-ops and leaks their state.
  ~HostFunctions() {
    if (isGpuCleanupEnabled())
      return;
    State *leaked = state.release();
    std::scoped_lock lock(leaked->mutex);
    leaked->isCancelled = true;
  }

  void launch(std::function<void()> function, CUstream stream) {
    Call &call = state->calls.emplace_back(state.get(), std::move(function));
    check(cuLaunchHostFunc(stream, runCall, &call), "capturing a host kernel");
  }

private:
  struct State;
  struct Call {
    State *state;
    std::function<void()> function;
  };
  struct State {
    std::mutex mutex;
    bool isCancelled = false;
    std::deque<Call> calls;
  };

  static void runCall(void *context) {
    const Call &call = *static_cast<Call *>(context);
    std::scoped_lock lock(call.state->mutex);
    if (!call.state->isCancelled)
      call.function();
  }

  std::unique_ptr<State> state = std::make_unique<State>();
};

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_HOSTFUNCTIONS_H
