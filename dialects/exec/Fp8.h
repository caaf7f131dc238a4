// Quantizes arrays to FP8, and multiplies them. docs/design/fp8.md explains how
// the scales are chosen.

#ifndef MESHWRIGHT_DIALECTS_EXEC_FP8_H
#define MESHWRIGHT_DIALECTS_EXEC_FP8_H

#include "dialects/exec/Builder.h"

namespace meshwright::exec {

/// The scale of one FP8 tensor. The default is a null slot, for a tensor that
/// is not quantized.
struct Fp8Slot {
  /// A row of `scales` starts with the inverse scale, which GEMM libraries need
  /// aligned to 16 bytes, and the scale.
  static constexpr int64_t kScalesRowLength = 4;

  mlir::Type type;
  /// Buffers with a row, and with an element, for each slot.
  mlir::Value scales, maxima;
  int64_t index = 0;
  /// Whether matmuls of the tensor have `precise_sums`.
  bool needsPreciseSums = false;

  /// Returns the slot of an `exec.bucket` or an `exec.update`.
  static Fp8Slot fromWeightOp(auto op) {
    if (op.getFp8Buffers().empty())
      return {};
    return {mlir::Float8E4M3FNType::get(op.getContext()), op.getFp8Buffers()[0],
            op.getFp8Buffers()[1], op.getFp8Index().value()};
  }

  explicit operator bool() const { return static_cast<bool>(type); }
};

/// Returns `x` times its scale in FP8, and records its largest magnitude.
/// Returns `x` if it is already quantized, or if `slot` is null.
Array quantize(const Array &x, const Fp8Slot &slot);

/// A matrix that `quantize` returned, or a view of one.
struct ScaledMatrix {
  Array values;
  Fp8Slot slot;
};

/// Returns the scalar by which the values of `x` are multiplied.
Array readInverseScale(const ScaledMatrix &x);
/// Returns the f32 values of `x`.
Array dequantize(const ScaledMatrix &x);

/// Like `matmul` and `addMatmul`, for operands with two slots or with none.
Array matmul(const ScaledMatrix &a, const ScaledMatrix &b,
             mlir::Type resultType, const Array &bias = {});
Array addMatmul(const Array &accumulator, const ScaledMatrix &a,
                const ScaledMatrix &b);

inline ScaledMatrix transpose(const ScaledMatrix &x) {
  return {transpose(x.values), x.slot};
}

} // namespace meshwright::exec

#endif // MESHWRIGHT_DIALECTS_EXEC_FP8_H
