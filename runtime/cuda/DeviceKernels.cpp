#include "runtime/cuda/DeviceKernels.h"

#include <algorithm>
#include <format>
#include <ranges>

using namespace meshwright::program;

namespace meshwright::runtime::cuda {

DeviceKernels::LoadedKernels
DeviceKernels::loadKernels(std::span<const std::string_view> sources) const {
  constexpr std::string_view kOperation = "loading the generated kernels",
                             kLastDirective = ".address_size 64";
  // The greatest header has the latest PTX version and target.
  std::string_view header;
  std::string entries;
  for (std::string_view source : sources) {
    size_t headerSize = std::min(
        source.find(kLastDirective) + kLastDirective.size(), source.size());
    header = std::max(header, source.substr(0, headerSize));
    entries += source.substr(headerSize);
  }
  LoadedKernels loaded{.functions = std::vector<CUfunction>(sources.size())};
  if (!header.empty())
    loaded.module =
        loadModule((std::string(header) + entries).c_str(), kOperation);
  for (auto [function, kernel, source] :
       std::views::zip(loaded.functions, program.kernels, sources))
    if (!source.empty())
      check(cuModuleGetFunction(&function, loaded.module.get(),
                                kernel.name.c_str()),
            std::format("loading kernel '{}'", kernel.name));
  return loaded;
}

DeviceKernels::DeviceKernels(const Program &program,
                             std::span<const ResolvedLaunch> actions,
                             const Gpu &gpu)
    : program(program) {
  std::vector<std::string_view> standaloneSources(program.kernels.size()),
      fusedSources(program.kernels.size());
  for (const ResolvedLaunch &action : actions) {
    const auto *call = action.getCallAs<KernelCall>();
    if (!call || program.kernels[call->kernelIndex].device != Device::Cuda)
      continue;
    const Kernel &kernel = program.kernels[call->kernelIndex];
    standaloneSources[call->kernelIndex] = kernel.code;
    if (kernel.fusedGemm && gpu.isHopper())
      fusedSources[call->kernelIndex] = kernel.fusedGemm->code;
  }
  standaloneKernels = loadKernels(standaloneSources);
  fusedKernels = loadKernels(fusedSources);
}

std::vector<void *> getKernelArguments(const ResolvedLaunch &action) {
  // The driver does not write through these pointers.
  std::vector<void *> parameters;
  for (void *const &operand : action.operandAddresses)
    parameters.push_back(static_cast<void *>(const_cast<void **>(&operand)));
  for (const int64_t &scalar : action.integerArguments)
    parameters.push_back(const_cast<int64_t *>(&scalar));
  return parameters;
}

void DeviceKernels::launch(const ResolvedLaunch &action,
                           CUstream stream) const {
  int32_t index = action.getCallAs<KernelCall>()->kernelIndex;
  const Kernel &kernel = program.kernels[index];
  if (kernel.blockCount == 0)
    return;
  check(cuLaunchKernel(standaloneKernels.functions[index], kernel.blockCount, 1,
                       1, kernel.threadsPerBlock, 1, 1, 0, stream,
                       getKernelArguments(action).data(), nullptr),
        std::format("launching kernel '{}'", kernel.name));
}

} // namespace meshwright::runtime::cuda
