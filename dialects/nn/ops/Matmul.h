// The lowerings of `nn.linear` and `nn.adapted_linear`, which horizontal fusion
// also applies to several ops that share their input.

#ifndef MESHWRIGHT_DIALECTS_NN_OPS_MATMUL_H
#define MESHWRIGHT_DIALECTS_NN_OPS_MATMUL_H

#include "dialects/nn/Nn.h"

namespace meshwright::nn {

/// Reshapes `x` to rank 2 by merging all but its last dimension.
Array flattenToMatrix(const Array &x);

/// Returns the factors and the maps of `input * transpose(weight)`.
ShardingRule getLinearRule(mlir::Value input, mlir::Value weight);

constexpr llvm::StringLiteral kFp8SlotsAttrName = "fp8_slots";
/// The order of a layer's `fp8_slots`.
enum Fp8Operand : uint8_t { Fp8Input, Fp8Weight, Fp8Gradient, Fp8Result };

/// Returns nothing unless `op` is an `nn.linear` or an `nn.adapted_linear` that
/// computes in FP8.
ArrayRef<int64_t> getFp8Slots(mlir::Operation *op);
/// Likewise for the first or second linear layer of `op`.
ArrayRef<int64_t> getFp8Slots(ExpertsOp op, bool isSecondLayer);

/// Emits the GEMMs of a linear layer, or of several that share their input, in
/// the precision of `layer`.
class LinearLowering {
public:
  LinearLowering(mlir::Operation *layer, Emitter &emitter);

  bool usesFp8() const { return static_cast<bool>(slots[Fp8Input]); }
  /// Returns the matrix whose column blocks are `parts`, quantized if
  /// `usesFp8`.
  exec::ScaledMatrix prepareOperand(Fp8Operand operand,
                                    ArrayRef<Array> parts) const;

  /// Emits `x * transpose(weight) + bias`. `bias` may be null.
  Array emitResult(const Array &x, const Array &weight,
                   const Array &bias) const;
  /// Emits the gradients of `x`, `weight` and the bias, in that order, from the
  /// gradient of each layer's result.
  Arrays emitGradients(const Array &x, const Array &weight,
                       ArrayRef<Array> gradients) const;

private:
  mlir::Type type;
  std::array<exec::Fp8Slot, 3> slots;
};

/// Emits the results of `ops`, concatenated along the last dimension. The ops
/// must agree in their input, their scale, and in having a bias.
Array emitAdaptedLinears(ArrayRef<AdaptedLinearOp> ops, Emitter &emitter);
/// Emits the gradients of all operands of each of `ops`, from its entry of
/// `gradients`. Each op gets the sum of all input gradients.
SmallVector<Arrays> emitAdaptedLinearGradients(ArrayRef<AdaptedLinearOp> ops,
                                               Emitter &emitter,
                                               ArrayRef<Array> gradients);

} // namespace meshwright::nn

#endif // MESHWRIGHT_DIALECTS_NN_OPS_MATMUL_H
