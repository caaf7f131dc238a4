#include "runtime/cuda/matmul/FusedGemmLauncher.h"

#include "program/MatrixLayout.h"
#include "support/Checksum.h"
#include "support/Format.h"

using namespace meshwright::program;

namespace meshwright::runtime::cuda {
namespace {

constexpr std::string_view kOperation = "launching a fused GEMM";

/// The map has 16-bit elements, each of which may be two FP8 values.
CUtensorMap createTensorMap(void *start, ElementType type,
                            MatrixStrides strides, int64_t rows,
                            int64_t columns) {
  MatrixLayout layout(strides, columns);
  if (!layout.isRowMajor)
    std::swap(rows, columns);
  int64_t valuesPerElement = 2 / getElementByteWidth(type);
  return makeTensorMap(
      start, {columns / valuesPerElement, rows},
      {layout.leadingDimension / valuesPerElement},
      {FusedGemmKernel::kTmaBoxSize, FusedGemmKernel::kTmaBoxSize});
}

} // namespace

FusedGemmLauncher::FusedGemmLauncher(const Program &program,
                                     std::span<const ResolvedLaunch> actions,
                                     const DeviceKernels &kernels,
                                     const MatmulLauncher &matmuls)
    : program(program), kernels(kernels), matmuls(matmuls) {
  for (size_t i = 1; i < actions.size(); ++i) {
    const auto *call = actions[i].getCallAs<KernelCall>();
    if (!call || !kernels.getFusedFunction(*call))
      continue;
    auto [entry, isNew] = plans.try_emplace(
        {MatmulProblem::getCacheKey(actions[i - 1]), call->kernelIndex});
    if (isNew)
      entry->second = {actions.subspan(i - 1, 2),
                       chooseLaunchConfig(actions[i])};
    planByAction[&actions[i - 1]] = planByAction[&actions[i]] = &entry->second;
  }
}

const FusedGemmKernel &
FusedGemmLauncher::getFusedKernelCode(const ResolvedLaunch &kernel) const {
  return program.kernels[kernel.getCallAs<KernelCall>()->kernelIndex]
      .fusedGemm.value();
}

/// Launches as many clusters as can be resident at once, up to the tile count.
CUlaunchConfig
FusedGemmLauncher::chooseLaunchConfig(const ResolvedLaunch &kernel) const {
  const FusedGemmKernel &code = getFusedKernelCode(kernel);
  CUfunction function =
      kernels.getFusedFunction(*kernel.getCallAs<KernelCall>());
  setMaxSharedBytes(function, code.sharedMemoryBytes);
  CUlaunchConfig launchConfig{
      .gridDimX = FusedGemmKernel::kBlocksPerCluster,
      .gridDimY = 1,
      .gridDimZ = 1,
      .blockDimX = static_cast<unsigned>(code.threadsPerBlock),
      .blockDimY = 1,
      .blockDimZ = 1,
      .sharedMemBytes = static_cast<unsigned>(code.sharedMemoryBytes)};
  int activeClusterCount = 0;
  check(cuOccupancyMaxActiveClusters(&activeClusterCount, function,
                                     &launchConfig),
        kOperation);
  launchConfig.gridDimX *= std::min(activeClusterCount, code.maxClusterCount);
  return launchConfig;
}

std::vector<TuningProblem> FusedGemmLauncher::getTuningProblems() {
  std::vector<TuningProblem> problems;
  for (auto &[key, plan] : plans) {
    auto launchVariant = [this, pair = plan.example,
                          launchConfig = plan.launchConfig](
                             size_t variant, LaunchContext context) {
      if (variant == Fused)
        return launchFused(pair, launchConfig, context.stream);
      matmuls.launch(pair[0], context);
      kernels.launch(pair[1], context.stream);
    };
    problems.push_back(
        {std::format("{} fused as {}", key.first,
                     computeChecksum(getFusedKernelCode(plan.example[1]).code)),
         2, plan.example, launchVariant, plan.variant});
  }
  return problems;
}

bool FusedGemmLauncher::isFused(const ResolvedLaunch &action) const {
  auto found = planByAction.find(&action);
  return found != planByAction.end() && found->second->variant == Fused;
}

void FusedGemmLauncher::launch(const ResolvedLaunch &action,
                               CUstream stream) const {
  if (absorbsMatmul(action))
    launchFused({&action - 1, 2}, planByAction.at(&action)->launchConfig,
                stream);
}

void FusedGemmLauncher::launchFused(std::span<const ResolvedLaunch> pair,
                                    CUlaunchConfig launchConfig,
                                    CUstream stream) const {
  const Matmul &matmul = *pair[0].getCallAs<Matmul>();
  CUtensorMap a = createTensorMap(pair[0].operandAddresses[0], matmul.aType,
                                  matmul.a, matmul.m, matmul.k);
  CUtensorMap b = createTensorMap(pair[0].operandAddresses[1], matmul.bType,
                                  matmul.b, matmul.k, matmul.n);
  std::vector<void *> parameters = getKernelArguments(pair[1]);
  parameters.insert(parameters.end(), {&a, &b});
  launchConfig.hStream = stream;
  CUfunction function =
      kernels.getFusedFunction(*pair[1].getCallAs<KernelCall>());
  check(cuLaunchKernelEx(&launchConfig, function, parameters.data(), nullptr),
        kOperation);
}

} // namespace meshwright::runtime::cuda
