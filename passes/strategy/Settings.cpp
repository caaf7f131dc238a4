#include "passes/strategy/Settings.h"

#include "passes/strategy/SourceError.h"

#include <utility>

using namespace mlir;

namespace meshwright {

static dist::DeviceKind toDeviceKind(program::Device device) {
  switch (device) {
  case program::Device::Cpu:
    return dist::DeviceKind::Cpu;
  case program::Device::Cuda:
    return dist::DeviceKind::Cuda;
  }
  std::unreachable();
}

static program::GpuArchitecture
toGpuArchitecture(dist::GpuArchitectureKind kind) {
  switch (kind) {
  case dist::GpuArchitectureKind::Sm80:
    return program::GpuArchitecture::Sm80;
  case dist::GpuArchitectureKind::Sm90:
    return program::GpuArchitecture::Sm90;
  }
  std::unreachable();
}

static program::Device toDevice(dist::DeviceKind kind) {
  switch (kind) {
  case dist::DeviceKind::Cpu:
    return program::Device::Cpu;
  case dist::DeviceKind::Cuda:
    return program::Device::Cuda;
  }
  std::unreachable();
}

void Settings::attachToModule(ModuleOp module, const CompileRequest &request) {
  MLIRContext *context = module.getContext();
  Strategy strategy = Strategy::parse(request.strategy);
  strategy.optimizer.updateOffsets.insert_range(request.updateOffsets);
  module->setAttr(dist::kStrategyAttrName, strategy.toAttribute(context));
  module->setAttr(dist::kOptionsAttrName,
                  dist::CompileOptionsAttr::get(
                      context, toDeviceKind(request.device), request.evaluate,
                      request.oneDevice, request.accumulate));
}

Settings Settings::fromModule(ModuleOp module) {
  Settings settings{fromAttribute(
      module->getAttrOfType<dist::StrategyAttr>(dist::kStrategyAttrName))};
  if (auto options = module->getAttrOfType<dist::CompileOptionsAttr>(
          dist::kOptionsAttrName)) {
    settings.device = toDevice(options.getDevice());
    settings.evaluate = options.getEvaluate();
    settings.oneDevice = options.getOneDevice();
    settings.accumulate = options.getAccumulate();
  }
  if (settings.oneDevice)
    settings.removeParallelism();
  // Micro-batches only bound the activations saved for the backward pass.
  if (settings.evaluate)
    settings.microBatches = 1;
  return settings;
}

exec::Target Settings::getTarget() const {
  return {device, toGpuArchitecture(gpuArchitecture), deterministic,
          memory.maskBytes};
}

Type Settings::getHalfType(MLIRContext *context) const {
  switch (precision) {
  case Precision::F32:
  case Precision::TF32:
    return {};
  case Precision::BF16:
  case Precision::FP8:
    return BFloat16Type::get(context);
  case Precision::F16:
    return Float16Type::get(context);
  }
  std::unreachable();
}

LogicalResult runWithDiagnostics(MLIRContext *context,
                                 llvm::function_ref<LogicalResult()> body) {
  try {
    return body();
  } catch (const SourceError &error) {
    return emitError(FileLineColLoc::get(context, error.location, 0, 0),
                     error.message);
  }
}

} // namespace meshwright
