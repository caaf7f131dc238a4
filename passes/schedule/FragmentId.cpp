#include "passes/schedule/FragmentId.h"

#include "dialects/nn/Nn.h"

#include <array>
#include <format>
#include <string_view>
#include <utility>

using namespace mlir;

namespace meshwright {

static constexpr StringLiteral kFragmentIdAttrName = "exec.fragment_id";
static constexpr StringLiteral kStageDevicesAttrName = "exec.stage_devices";

/// Indexed by `Phase`. The planner reports the first word of a fragment's name
/// as the phase of its launches.
static constexpr auto kPhaseNames =
    std::to_array<std::string_view>({"prologue", "forward", "send forward",
                                     "backward", "send backward", "weights"});

FragmentId FragmentId::getFromOp(Operation *op) {
  auto fields = op->getAttrOfType<ArrayAttr>(kFragmentIdAttrName);
  if (!fields || fields.size() != 2)
    return {};
  auto phaseName = dyn_cast<StringAttr>(fields[0]);
  auto stageIndex = dyn_cast<IntegerAttr>(fields[1]);
  if (!phaseName || !stageIndex)
    return {};
  const auto *found =
      llvm::find(kPhaseNames, std::string_view(phaseName.getValue()));
  if (found == kPhaseNames.end())
    return {};
  return {static_cast<Phase>(found - kPhaseNames.begin()),
          static_cast<int32_t>(stageIndex.getValue().getLimitedValue())};
}

void FragmentId::attachToOp(Operation *op) const {
  Builder builder(op->getContext());
  op->setAttr(kFragmentIdAttrName,
              builder.getArrayAttr({builder.getStringAttr(
                                        kPhaseNames[std::to_underlying(phase)]),
                                    builder.getI64IntegerAttr(stage)}));
}

std::string FragmentId::getName() const {
  return std::format("{} {}", kPhaseNames[std::to_underlying(phase)], stage);
}

ArrayRef<int32_t> getStageDevices(ModuleOp module) {
  auto devices =
      module->getAttrOfType<DenseI32ArrayAttr>(kStageDevicesAttrName);
  return devices ? devices.asArrayRef() : ArrayRef<int32_t>();
}

void setStageDevices(ModuleOp module, ArrayRef<int32_t> stageDevices) {
  module->setAttr(kStageDevicesAttrName,
                  DenseI32ArrayAttr::get(module.getContext(), stageDevices));
}

bool isRematerializableSource(Value value) {
  constexpr int kMaxChainLength = 8;
  Operation *op = value.getDefiningOp();
  for (int length = 0;
       length < kMaxChainLength && op->getNumOperands() == 1 &&
       (op->hasTrait<OpTrait::DataMovement>() ||
        isa<nn::CastOp, dist::SliceOp, dist::MakePartialOp>(op));
       ++length)
    op = op->getOperand(0).getDefiningOp();
  return isa<nn::TensorOp>(op) && op->getNumOperands() == 0;
}

} // namespace meshwright
