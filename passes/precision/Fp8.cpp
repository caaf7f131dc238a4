#include "passes/precision/Fp8.h"

#include "dialects/comm/Comm.h"
#include "dialects/nn/ops/Matmul.h"

using namespace mlir;

namespace meshwright {

static std::optional<int64_t>
findExpertsSlot(nn::ExpertsOp op, bool isSecondLayer, nn::Fp8Operand operand) {
  ArrayRef slots = nn::getFp8Slots(op, isSecondLayer);
  return slots.empty() ? std::nullopt : std::optional(slots[operand]);
}

/// Returns the slot with which the owner of `use` quantizes it, unless that op
/// also needs the unquantized value.
static std::optional<int64_t> findSlotOfUse(OpOperand &use) {
  Operation *op = use.getOwner();
  if (auto gradient = nn::GradientOp::dynCast(op)) {
    if (auto experts =
            dyn_cast<nn::ExpertsOp>(gradient.getForward().getOperation()))
      return findExpertsSlot(experts, /*isSecondLayer=*/true, nn::Fp8Gradient);
    auto layer = dyn_cast<nn::LinearOp>(gradient.getForward().getOperation());
    constexpr int32_t kBiasIndex = 2;
    if (!layer || !layer.getFp8Slots() ||
        llvm::is_contained(gradient.getOperandIndices(), kBiasIndex))
      return std::nullopt;
    return nn::getFp8Slots(layer)[nn::Fp8Gradient];
  }
  if (ArrayRef slots = nn::getFp8Slots(op); !slots.empty()) {
    if (use.getOperandNumber() == 1)
      return slots[nn::Fp8Weight];
    if (use.getOperandNumber() == 0 && isa<nn::LinearOp>(op))
      return slots[nn::Fp8Input];
  }
  if (auto experts = dyn_cast<nn::ExpertsOp>(op)) {
    if (&use == &experts.getInputMutable())
      return findExpertsSlot(experts, /*isSecondLayer=*/false, nn::Fp8Input);
    if (&use == &experts.getUpMutable() || &use == &experts.getDownMutable())
      return findExpertsSlot(experts, &use == &experts.getDownMutable(),
                             nn::Fp8Weight);
  }
  bool roundsToBf16 =
      isa<nn::CastOp>(op) && dist::getScalarType(op->getResult(0)).isBF16();
  if (roundsToBf16 ||
      isa<nn::TransposeOp, nn::ReshapeOp, comm::AllGatherOp, dist::SliceOp>(op))
    return findFp8Slot(op->getResult(0));
  return std::nullopt;
}

std::optional<int64_t> findFp8Slot(Value value) {
  std::optional<int64_t> commonSlot;
  for (OpOperand &use : value.getUses()) {
    // A gradient op refers to the result of its forward op without reading it.
    auto gradient = nn::GradientOp::dynCast(use.getOwner());
    if ((gradient && gradient.getForward() == value.getDefiningOp()) ||
        (isa<nn::UpdateOp>(use.getOwner()) && use.getOperandNumber() == 0))
      continue;
    std::optional<int64_t> slot = findSlotOfUse(use);
    if (!slot || slot != commonSlot.value_or(*slot))
      return std::nullopt;
    commonSlot = slot;
  }
  return commonSlot;
}

} // namespace meshwright
