#include "dialects/nn/Emitter.h"

#include <algorithm>
#include <cmath>

namespace meshwright::nn {

Array Emitter::emitGlobalIndices(mlir::Value tensor) {
  SmallVector<TensorDim> dims;
  for (int64_t dim :
       llvm::seq(mlir::cast<mlir::ShapedType>(tensor.getType()).getRank()))
    dims.push_back({tensor, dim});
  return emitGlobalIndices(dims);
}

Array Emitter::emitZerosLike(mlir::Value tensor) {
  return getBuilder().createConstant(getLocalShape(tensor),
                                     dist::getScalarType(tensor), 0);
}

Array Emitter::emitDropoutKeepMask(const Array &positions, double probability,
                                   uint64_t stream) {
  // With 16 bits per element, one Philox call covers eight elements. Use 24
  // bits if 16 would round `probability` or its complement by more than 0.1%.
  bool uses16Bits = std::min(probability, 1 - probability) > 0.008;
  Array bits = emitRandomBits(uses16Bits ? exec::Function::Random16
                                         : exec::Function::Random24,
                              positions, stream);
  return bits >= std::round(std::ldexp(probability, uses16Bits ? 16 : 24));
}

Array Emitter::emitDropout(const Array &x, const Array &positions,
                           double probability, uint64_t stream) {
  if (probability == 0)
    return x;
  Array keepMask = emitDropoutKeepMask(positions, probability, stream);
  return select(keepMask, x * (probability < 1 ? 1 / (1 - probability) : 0), 0);
}

} // namespace meshwright::nn
