#include "runtime/cuda/matmul/GroupedMatmulLauncher.h"

#include "kernels/grouped/Parameters.h"
#include "program/AttentionMethod.h"
#include "runtime/cuda/EmbeddedPtx.h"

#include <bit>
#include <format>

namespace meshwright::runtime::cuda {

using program::GroupedMatmul;

static_assert(GroupedMatmul::kRowAlignment == grouped::kTileRows);

/// Tensor cores need rows that are aligned to 16 bytes.
static bool usesTensorCores(const ResolvedLaunch &action) {
  const auto &call = *action.getCallAs<GroupedMatmul>();
  uint64_t offsets = 2 * (call.k | call.n);
  for (size_t operand : {0, 1, 3})
    offsets |= getDeviceAddress(action.operandAddresses[operand]);
  if (isFp8(call.aType) && offsets % 16 != 0)
    throw RunError(
        "an FP8 grouped matmul has an operand that is not aligned to 16 bytes");
  return call.aType != program::ElementType::F32 && offsets % 16 == 0;
}

static grouped::Problem describeProblem(const ResolvedLaunch &action) {
  const auto &call = *action.getCallAs<GroupedMatmul>();
  auto getScale = [&](size_t operand) {
    return isFp8(call.aType)
               ? static_cast<const float *>(action.operandAddresses[operand])
               : nullptr;
  };
  return {static_cast<const int32_t *>(action.operandAddresses[2]),
          getScale(4),
          getScale(5),
          static_cast<int>(call.groupCount),
          static_cast<int>(call.k),
          static_cast<int>(call.n),
          call.kind == GroupedMatmul::Kind::Contraction,
          call.kind == GroupedMatmul::Kind::RowsByTransposed};
}

GroupedMatmulLauncher::GroupedMatmulLauncher(
    const program::Program &program, std::span<const ResolvedLaunch> actions,
    const Gpu &gpu)
    : allowsHopper(usesHopperKernels(program, gpu.isHopper())),
      smCount(gpu.getSmCount()) {
  for (const ResolvedLaunch &action : actions)
    if (action.getCallAs<GroupedMatmul>() && !modules.contains(getPtx(action)))
      modules[getPtx(action)] =
          loadModule(getPtx(action), "loading the grouped matmul kernels");
}

bool GroupedMatmulLauncher::usesSm90(const ResolvedLaunch &action) const {
  return allowsHopper && usesTensorCores(action);
}

const char *GroupedMatmulLauncher::getPtx(const ResolvedLaunch &action) const {
  // The bf16 variant also has the f32 kernel.
  auto getName = [](program::ElementType type) {
    using enum program::ElementType;
    return type == F8E4M3   ? "e4m3"
           : type == F8E5M2 ? "e5m2"
           : type == F16    ? "f16"
                            : "bf16";
  };
  const auto &call = *action.getCallAs<GroupedMatmul>();
  return getEmbeddedPtx(std::format("grouped_sm{}_{}_{}",
                                    usesSm90(action) ? 90 : 80,
                                    getName(call.aType), getName(call.bType)));
}

void GroupedMatmulLauncher::launch(const ResolvedLaunch &action,
                                   CUstream stream) const {
  usesSm90(action) ? launchSm90(action, stream) : launchSm80(action, stream);
}

void GroupedMatmulLauncher::launchSm80(const ResolvedLaunch &action,
                                       CUstream stream) const {
  using namespace grouped::sm80;
  const auto &call = *action.getCallAs<GroupedMatmul>();
  Parameters p{describeProblem(action), action.operandAddresses[0],
               action.operandAddresses[1], action.operandAddresses[3],
               static_cast<int>(call.rowCount)};
  int rowTileCount = p.contractsRows
                         ? p.groupCount * grouped::getTileCount(p.k)
                         : static_cast<int>(call.rowCount / grouped::kTileRows);
  const char *name = usesTensorCores(action) ? "multiplyAligned"
                     : call.aType == program::ElementType::F32
                         ? "multiplyFloats"
                         : "multiplyHalves";
  launchEmbeddedKernel(modules.at(getPtx(action)), name,
                       {rowTileCount * grouped::getTileCount(p.n, kTileColumns),
                        kThreadCount, kSharedBytes},
                       &p, stream);
}

void GroupedMatmulLauncher::launchSm90(const ResolvedLaunch &action,
                                       CUstream stream) const {
  using namespace grouped::sm90;
  const auto &call = *action.getCallAs<GroupedMatmul>();
  Parameters p{describeProblem(action), {}, {}, {}};
  // Maps `count` matrices, which are side by side if `areAdjacent`.
  auto mapMatrices = [&](size_t operand, int64_t count, int64_t rows,
                         int64_t columns, bool areAdjacent = false) {
    auto boxRows =
        static_cast<uint32_t>(operand == 3 ? kStoreBoxRows : grouped::kBoxSize);
    columns /= operand != 3 && p.aScale ? 2 : 1;
    return std::bit_cast<ptx::TensorMap>(makeTensorMap(
        action.operandAddresses[operand], {columns, rows, count, 1},
        {columns * (areAdjacent ? count : 1),
         columns * (areAdjacent ? 1 : rows), count * rows * columns},
        {grouped::kBoxSize, boxRows, 1, 1}));
  };
  auto mapRows = [&](size_t operand, int64_t width) {
    return p.contractsRows && p.aScale
               ? mapMatrices(operand, 1, width, call.rowCount)
               : mapMatrices(operand, 1, call.rowCount, width);
  };
  p.a = mapRows(0, call.k);
  p.b = p.contractsRows ? mapRows(1, call.n)
        : p.isBTransposed || p.aScale
            ? mapMatrices(1, call.groupCount, call.n, call.k, !p.isBTransposed)
            : mapMatrices(1, call.groupCount, call.k, call.n);
  p.c = p.contractsRows ? mapMatrices(3, call.groupCount, call.k, call.n)
                        : mapRows(3, call.n);
  const char *name = p.contractsRows   ? "contractRows"
                     : p.isBTransposed ? "multiplyRowsByTransposed"
                                       : "multiplyRows";
  launchEmbeddedKernel(modules.at(getPtx(action)), name,
                       {smCount, kThreadCount, kSharedBytes}, &p, stream);
}

} // namespace meshwright::runtime::cuda
