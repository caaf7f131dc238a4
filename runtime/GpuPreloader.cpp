#include "runtime/GpuPreloader.h"

#include "runtime/core/Backend.h"
#include "runtime/ranks/Launchers.h"

namespace meshwright::runtime {

GpuPreloader::GpuPreloader()
    : context(std::async(std::launch::async, [usesFirstGpu = !findLaunchedJob(
                                                  readEnvironment())] {
        std::shared_ptr<void> retained;
        loadCudaModule().findSymbol<decltype(meshwrightRetainGpuContext)>(
            "meshwrightRetainGpuContext")(usesFirstGpu, retained);
        return retained;
      })) {}

} // namespace meshwright::runtime
