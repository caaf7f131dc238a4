#include "runtime/session/Fp8Calibration.h"

#include "runtime/core/Elements.h"

#include <ranges>

using namespace meshwright::program;

namespace meshwright::runtime {

static std::vector<float> readFloats(Executor &executor, int32_t tensor) {
  std::vector<float> values(
      getElementCount(executor.getProgram().tensors[tensor].shape));
  executor.getBackend().read(executor.getShards(tensor).at(0).address,
                             std::as_writable_bytes(std::span(values)));
  return values;
}

bool calibrateFp8Scales(Executor &executor) {
  const Program &program = executor.getProgram();
  auto rangesTensor = findTensor(program, Role::Counter, kFp8RangesName),
       maximaTensor = findTensor(program, Role::Statistic, kFp8MaximaName);
  if (!rangesTensor || !maximaTensor)
    return false;
  std::vector<float> maxima = readFloats(executor, *maximaTensor),
                     ranges = readFloats(executor, *rangesTensor);
  if (maxima.empty() ||
      maxima.back() != std::to_underlying(Fp8Status::OutOfRange))
    return false;
  for (auto [range, maximum] : std::views::zip(ranges, maxima))
    range = maximum > 0 ? maximum : range;
  executor.writeTensor(*rangesTensor, std::as_bytes(std::span(ranges)));
  executor.run(Section::RefreshWeights);
  return true;
}

} // namespace meshwright::runtime
