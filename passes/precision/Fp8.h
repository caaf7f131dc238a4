// What `--select-fp8` records in the IR, and which values it lets a rank store
// or communicate in FP8.

#ifndef MESHWRIGHT_PASSES_PRECISION_FP8_H
#define MESHWRIGHT_PASSES_PRECISION_FP8_H

#include "dialects/nn/Nn.h"

namespace meshwright {

/// On the module: a dictionary from the weight of each linear layer that stays
/// in bf16 to the reason, and from the other weights to "".
constexpr llvm::StringLiteral kFp8DecisionsAttrName = "nn.fp8_decisions";
/// On the module: the number of slots of each `Fp8SlotKind`.
constexpr llvm::StringLiteral kFp8SlotCountsAttrName = "nn.fp8_slot_counts";

/// Slots are numbered in this order.
enum class Fp8SlotKind : uint8_t {
  Activation,
  Gradient,
  /// The gradient of a layer whose result reaches no other layer, such as the
  /// logits. A row has one large value and many small ones, which a GEMM with
  /// fast accumulation would drop.
  OutputGradient,
  TrainedWeight,
  FrozenWeight
};
constexpr size_t kFp8SlotKindCount = 5;

/// Whether `op` can be part of an activation function, whose gradient is
/// computed from the FP8 copy of a linear layer's result.
inline bool isActivationOp(mlir::Operation *op) {
  return op->hasTrait<mlir::OpTrait::PointwiseFormula>() ||
         mlir::isa<nn::SplitOp, nn::SliceOp>(op);
}

/// Returns a slot if all users of `value` quantize it with that slot, possibly
/// after moving it on the same mesh. An optimizer update is not a user.
std::optional<int64_t> findFp8Slot(mlir::Value value);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_PRECISION_FP8_H
