#include "dialects/exec/Fp8.h"

using namespace mlir;

namespace meshwright::exec {

static Array readScaleColumn(Builder &builder, const Fp8Slot &slot,
                             int64_t column) {
  // Reads can be shared, since a fragment either reads or writes the scales.
  Array scales = builder.getOrCreateArray<ReadOp>(
      getElementCount(slot.scales), builder.getF32Type(), slot.scales);
  return view(scales,
              StridedIndexMap::getDense(
                  1, slot.index * Fp8Slot::kScalesRowLength + column),
              {});
}

Array readInverseScale(const ScaledMatrix &x) {
  return readScaleColumn(*x.values.builder, x.slot, 0);
}

Array quantize(const Array &x, const Fp8Slot &slot) {
  if (!slot || isFp8(x.getElementType()))
    return x;
  Builder &builder = *x.builder;
  if (x.size() == 0)
    return builder.createConstant(x.shape, slot.type, 0);
  if (x.getRank() >= 2 && isTransposed(x) && !isTransposed(transpose(x)))
    return transpose(quantize(transpose(x), slot));
  // Every plan rounds through bf16, wherever it quantizes.
  Array rounded = upcastToF32(convert(x, builder.getBF16Type()));
  Array recorded = builder.getOrCreateArray<RecordMaxOp>(
      x.shape, builder.getF32Type(), rounded.value, slot.maxima, slot.index);
  return convert(recorded * readScaleColumn(builder, slot, 1), slot.type);
}

Array dequantize(const ScaledMatrix &x) {
  return x.values * readInverseScale(x);
}

/// A CPU multiplies the dequantized values.
static Array getMatmulOperand(const ScaledMatrix &x) {
  if (!x.slot || x.values.builder->getTarget().isGpu())
    return x.values;
  if (isTransposed(x.values) && !isTransposed(transpose(x.values)))
    return transpose(getMatmulOperand(transpose(x)));
  return dequantize(x);
}

static MatmulScales getMatmulScales(const ScaledMatrix &a,
                                    const ScaledMatrix &b) {
  if (!a.slot || !a.values.builder->getTarget().isGpu())
    return {};
  return {{readInverseScale(a).value, readInverseScale(b).value},
          a.slot.needsPreciseSums || b.slot.needsPreciseSums};
}

Array matmul(const ScaledMatrix &a, const ScaledMatrix &b, Type resultType,
             const Array &bias) {
  Array left = getMatmulOperand(a), right = getMatmulOperand(b);
  return matmul(left, right, resultType, bias, getMatmulScales(a, b));
}

Array addMatmul(const Array &accumulator, const ScaledMatrix &a,
                const ScaledMatrix &b) {
  Type type = accumulator.getElementType();
  // Only `matmul` pads its result.
  if (a.slot &&
      accumulator.getDimSize(-1) % program::Matmul::kFp8Alignment != 0)
    return convert(accumulator + matmul(a, b, type), type);
  Array left = getMatmulOperand(a), right = getMatmulOperand(b);
  return addMatmul(accumulator, left, right, getMatmulScales(a, b));
}

} // namespace meshwright::exec
