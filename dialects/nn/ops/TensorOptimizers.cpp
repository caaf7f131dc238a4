// Implements the per-tensor optimizers, with the formulas of `torch.optim`.

#include "dialects/nn/ops/Optimizers.h"

using namespace mlir;

namespace meshwright::nn {
namespace {

using enum program::Hyperparameter;

/// Returns the mean of `x` over `dim`, which has size 1 in the result.
Array emitMean(const Array &x, int64_t dim) {
  return sum(x, x.getRank() + dim) / static_cast<double>(x.getDimSize(dim));
}

Array emitNorm(const Array &x) {
  return sqrt(reshape(sum(flatten(x * x), 0), {}));
}

Array emitRootMeanSquare(const Array &x) {
  return emitNorm(x) / std::sqrt(static_cast<double>(x.size()));
}

Array emitDecayedWeight(auto op, const UpdateInputs &inputs,
                        const Array &learningRate) {
  return inputs.weight *
         fma(-learningRate,
             Coefficient(op, inputs, WeightDecay, op.getWeightDecay()), 1);
}

/// Approximates the orthogonal factor of `matrix`. Values are rounded to bf16
/// wherever PyTorch rounds them.
Array orthogonalize(MuonOp op, const Array &matrix,
                    const exec::ArrayOrScalar &eps) {
  Type bf16 = matrix.builder->getBF16Type(), f32 = matrix.builder->getF32Type();
  ArrayRef<double> coefficients = op.getNsCoefficients();
  // The Gram matrix is that of the shorter side.
  bool isTall = matrix.shape[0] > matrix.shape[1];
  Array x = convert(matrix, bf16);
  x = convert(x / convert(maximum(convert(emitNorm(x), bf16), eps), bf16),
              bf16);
  for (uint64_t step = 0; step < op.getNsSteps(); ++step) {
    Array gram =
        isTall ? matmul(transpose(x), x, bf16) : matmul(x, transpose(x), bf16);
    Array polynomial = convert(
        fma(matmul(gram, gram, f32), coefficients[2], gram * coefficients[1]),
        bf16);
    Array product = isTall ? matmul(x, transpose(polynomial), f32)
                           : matmul(polynomial, x, f32);
    x = convert(fma(x, coefficients[0], product), bf16);
  }
  return x;
}

} // namespace

SmallVector<OptimizerState> AdafactorOp::getStates(ArrayRef<int64_t> shape) {
  if (shape.size() < 2)
    return {{"variance", Shape(shape)}};
  Shape rowShape(shape), columnShape(shape);
  rowShape.back() = columnShape[shape.size() - 2] = 1;
  return {{"row_var", rowShape}, {"col_var", columnShape}};
}

Arrays AdafactorOp::update(const UpdateInputs &inputs) {
  Array learningRate = emitLearningRate(*this, inputs);
  exec::ArrayOrScalar eps = Coefficient(*this, inputs, Eps, getEps());
  Array updateRate = exp(log(inputs.stepCount) * getBeta2Decay());
  auto updateAverage = [&](const Array &average, const Array &value) {
    return fma(value - average, updateRate, average);
  };
  const Arrays &state = inputs.optimizerState;
  Array squares = inputs.gradient * inputs.gradient, variance;
  Arrays results{inputs.weight};
  if (inputs.weight.getRank() < 2) {
    variance = results.emplace_back(updateAverage(state[0], squares));
  } else {
    Array rows = updateAverage(state[0], emitMean(squares, -1)),
          columns = updateAverage(state[1], emitMean(squares, -2));
    results.append({rows, columns});
    variance = rows * columns / maximum(emitMean(rows, -2), eps);
  }
  Array direction = inputs.gradient / maximum(sqrt(variance), eps);
  Array stepSize = maximum(emitRootMeanSquare(inputs.weight), getEps2()) *
                   minimum(learningRate, 1 / sqrt(inputs.stepCount)) /
                   maximum(emitRootMeanSquare(direction) / getD(), 1);
  results.front() =
      fma(direction, -stepSize, emitDecayedWeight(*this, inputs, learningRate));
  return results;
}

LogicalResult MuonOp::verify() {
  if (getWeight().getType().getRank() == 2)
    return success();
  return emitOpError() << "has a weight of rank "
                       << getWeight().getType().getRank()
                       << "; expected a matrix";
}

SmallVector<OptimizerState> MuonOp::getStates(ArrayRef<int64_t> shape) {
  return {{"momentum_buffer", Shape(shape)}};
}

Arrays MuonOp::update(const UpdateInputs &inputs) {
  Array learningRate = emitLearningRate(*this, inputs);
  Coefficient momentum(*this, inputs, Momentum, getMomentum());
  const Array &gradient = inputs.gradient, &old = inputs.optimizerState[0];
  Array velocity = fma(gradient - old, momentum.getComplement(), old);
  Array direction =
      orthogonalize(*this,
                    getNesterov() ? fma(gradient - velocity,
                                        momentum.getComplement(), velocity)
                                  : velocity,
                    Coefficient(*this, inputs, Eps, getEps()));
  auto rowCount = static_cast<double>(gradient.shape[0]),
       columnCount = static_cast<double>(gradient.shape[1]);
  double adjustment = getMatchRmsAdamw()
                          ? 0.2 * std::sqrt(std::max(rowCount, columnCount))
                          : std::sqrt(std::max(1.0, rowCount / columnCount));
  return {fma(direction, learningRate * -adjustment,
              emitDecayedWeight(*this, inputs, learningRate)),
          velocity};
}

} // namespace meshwright::nn
