#include "tools/meshwright/StepPrinter.h"

#include "runtime/io/Json.h"
#include "support/Error.h"
#include "support/Posix.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <iostream>

using namespace meshwright::program;

namespace meshwright::tool {

std::string formatJsonNumber(float value) {
  return std::isfinite(value) ? std::format("{}", value) : "null";
}

std::string formatRankCount(const Program &program) {
  return std::format("{} {} {}", program.rankCount,
                     program.device == Device::Cpu ? "CPU" : "CUDA",
                     program.rankCount == 1 ? "rank" : "ranks");
}

void flushStandardOutput() {
  if (!std::cout.flush())
    throw SaveError("cannot write to the standard output: " +
                    getErrnoMessage());
}

StepPrinter::StepPrinter(const Program &program, bool printsJson)
    : printsJson(printsJson), isTraining(!program.isEvaluation),
      hasLossScaling(runtime::findTensor(program, Role::Counter, kLossScaleName)
                         .has_value()),
      usesFp8(runtime::findTensor(program, Role::Counter, kFp8RangesName)
                  .has_value()) {
  auto batchedInput =
      std::ranges::find_if(program.tensors, [](const Tensor &tensor) {
        return tensor.role == Role::Input && !tensor.shape.empty();
      });
  if (batchedInput != program.tensors.end())
    batchSize = batchedInput->shape[0];
}

std::string StepPrinter::formatThroughput(double stepSeconds) const {
  double samplesPerSecond = static_cast<double>(batchSize) / stepSeconds;
  return std::format("{:.3f} ms/step, {:.{}f} samples/s", stepSeconds * 1000,
                     samplesPerSecond, samplesPerSecond < 100 ? 1 : 0);
}

void StepPrinter::printJson(const runtime::Progress &progress) const {
  const auto &metrics = progress.report;
  std::cout << "{\"step\": " << progress.step
            << ", \"loss\": " << formatJsonNumber(metrics.loss);
  if (isTraining)
    std::cout << ", \"grad_norm\": " << formatJsonNumber(metrics.gradientNorm);
  if (isTraining && hasLossScaling)
    std::cout << ", \"loss_scale\": " << formatJsonNumber(metrics.lossScale);
  if (isTraining && (hasLossScaling || usesFp8))
    std::cout << ", \"skipped\": " << (metrics.skipped != 0 ? "true" : "false");
  if (!progress.outputs.empty()) {
    std::string_view separator = ", \"outputs\": {";
    for (const auto &[name, value] : progress.outputs)
      std::cout << std::exchange(separator, ", ")
                << runtime::serializeJson(name) << ": "
                << formatJsonNumber(value);
    std::cout << "}";
  }
  std::cout << "}\n";
  flushStandardOutput();
}

void StepPrinter::operator()(const runtime::Progress &progress) {
  constexpr int64_t kTargetLineCount = 20;
  if (printsJson)
    return printJson(progress);
  bool isFirstStep = printInterval == 0;
  if (isFirstStep)
    printInterval = std::max<int64_t>(
        1, (progress.lastStep - progress.step + 1) / kTargetLineCount);
  if (!isFirstStep && progress.step % printInterval != 0 &&
      progress.step != progress.lastStep &&
      Clock::now() - lastPrintTime < std::chrono::seconds(1))
    return;
  lastPrintTime = Clock::now();
  const auto &metrics = progress.report;
  std::string lastStep = std::to_string(progress.lastStep);
  std::cout << std::format("step {:{}}/{}  loss {:<11g}", progress.step,
                           lastStep.size(), lastStep, metrics.loss);
  if (isTraining)
    std::cout << std::format("  grad norm {:<9.4g}", metrics.gradientNorm);
  for (const auto &[name, value] : progress.outputs)
    std::cout << std::format("  {} {:<9.4g}", name, value);
  std::cout << "  " << formatThroughput(progress.stepSeconds)
            << (metrics.skipped != 0 ? "  (overflowed; skipped)\n" : "\n");
  flushStandardOutput();
}

} // namespace meshwright::tool
