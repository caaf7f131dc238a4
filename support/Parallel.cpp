#include "support/Parallel.h"

#include "support/Format.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>

// This file calls libgomp's documented ABI, as GCC's `#pragma omp` does,
// because the lint and sanitizer presets compile it with clang. Clang
// implements the pragma only for LLVM's libomp, whose threads would be a second
// pool beside oneDNN's; with -fopenmp=libgomp it ignores the pragma.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
void GOMP_parallel(void (*function)(void *), void *data, unsigned threadCount,
                   unsigned flags);
int omp_get_num_procs();
int omp_get_num_threads();
int omp_get_thread_limit();
int omp_get_thread_num();
void omp_set_dynamic(int dynamic);
void omp_set_num_threads(int threadCount);
}
// NOLINTEND(readability-identifier-naming)

namespace meshwright {

static std::string_view getEnvironmentVariable(const char *name) {
  const char *value = std::getenv(name);
  return value ? value : "";
}

// `omp_get_max_threads` would return what `setOpenMpThreadCount` last set.
std::optional<int> getRequestedThreadCount() {
  std::string_view value = getEnvironmentVariable("OMP_NUM_THREADS");
  if (value.empty())
    return std::nullopt;
  // Later items of the list apply to nested parallel regions.
  std::istringstream firstItem(std::string(value.substr(0, value.find(','))));
  int count = 0;
  if (char trailingCharacter = 0;
      !(firstItem >> count) || firstItem >> trailingCharacter || count < 1)
    throwInputError(kNoLocation,
                    "OMP_NUM_THREADS is \"{}\"; expected a positive integer",
                    value);
  bool isTorchrunDefault =
      count == 1 && !getEnvironmentVariable("TORCHELASTIC_RUN_ID").empty() &&
      getEnvironmentVariable("LOCAL_WORLD_SIZE") != "1";
  return isTorchrunDefault ? std::nullopt : std::optional(count);
}

int getAvailableCoreCount() {
  int coreCount = std::min(omp_get_num_procs(), omp_get_thread_limit());
  return std::min(coreCount, getRequestedThreadCount().value_or(coreCount));
}

// oneDNN computes only part of its result if a parallel region has fewer
// threads than `omp_get_max_threads` returned.
void setOpenMpThreadCount(int threadCount) {
  omp_set_dynamic(0);
  omp_set_num_threads(std::min(threadCount, omp_get_thread_limit()));
}

void parallelFor(int threadCount, int64_t count, RangeFunction function,
                 const void *context) {
  if (threadCount <= 1 || count <= 1) {
    if (count > 0)
      function(context, 0, count);
    return;
  }
  struct Loop {
    int64_t count;
    RangeFunction function;
    const void *context;
  } loop{count, function, context};
  auto runThreadRange = [](void *data) {
    const Loop &loop = *static_cast<Loop *>(data);
    int64_t teamSize = omp_get_num_threads(),
            threadIndex = omp_get_thread_num();
    int64_t first = loop.count * threadIndex / teamSize;
    int64_t last = loop.count * (threadIndex + 1) / teamSize;
    if (first < last)
      loop.function(loop.context, first, last);
  };
  // Request all threads even if `count` is smaller: libgomp terminates the
  // threads that a smaller team omits.
  GOMP_parallel(runThreadRange, &loop, threadCount, 0);
}

} // namespace meshwright
