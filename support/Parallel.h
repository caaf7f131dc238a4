// Runs parallel loops on libgomp's thread pool, which oneDNN also uses.

#ifndef MESHWRIGHT_SUPPORT_PARALLEL_H
#define MESHWRIGHT_SUPPORT_PARALLEL_H

#include <cstdint>
#include <optional>

namespace meshwright {

/// Returns `OMP_NUM_THREADS`, unless it is unset or is the 1 that torchrun
/// gives to several workers by default. Throws an `InputError` if it is
/// malformed.
std::optional<int> getRequestedThreadCount();

/// Returns the number of threads that this process should use: the cores in
/// this thread's affinity mask, capped by `OMP_THREAD_LIMIT` and
/// `getRequestedThreadCount`.
int getAvailableCoreCount();

/// Sets the team size of the OpenMP regions, such as oneDNN's, that this thread
/// starts.
void setOpenMpThreadCount(int threadCount);

using RangeFunction = void (*)(const void *context, int64_t first,
                               int64_t last);
void parallelFor(int threadCount, int64_t count, RangeFunction function,
                 const void *context);

/// Calls `body(first, last)` on `threadCount` equal subranges of [0, count), or
/// inline if `threadCount` is 1. Does not allocate. `body` must not throw.
template <typename Body>
void parallelFor(int threadCount, int64_t count, const Body &body) {
  auto invokeBody = [](const void *context, int64_t first, int64_t last) {
    (*static_cast<const Body *>(context))(first, last);
  };
  parallelFor(threadCount, count, invokeBody, &body);
}

} // namespace meshwright

#endif // MESHWRIGHT_SUPPORT_PARALLEL_H
