// Implements the built-in element-wise optimizers, with the formulas of
// `torch.optim`.

#include "dialects/nn/ops/Optimizers.h"

using namespace mlir;

namespace meshwright::nn {
namespace {

using enum program::Hyperparameter;

/// Returns the gradient with L2 regularization.
Array addWeightDecay(auto op, const UpdateInputs &inputs) {
  Coefficient decay(op, inputs, WeightDecay, op.getWeightDecay());
  return decay.isAlwaysZero() ? inputs.gradient
                              : fma(inputs.weight, decay, inputs.gradient);
}

SmallVector<OptimizerState> getAdamStates(bool usesAmsgrad) {
  SmallVector<OptimizerState> states{{"exp_avg"}, {"exp_avg_sq"}};
  if (usesAmsgrad)
    states.push_back({"max_exp_avg_sq"});
  return states;
}

Arrays emitAdamUpdate(auto op, const UpdateInputs &inputs,
                      const Array &learningRate, const Array &weight,
                      const Array &gradient) {
  Coefficient beta1(op, inputs, Beta1, op.getBeta1()),
      beta2(op, inputs, Beta2, op.getBeta2());
  const Arrays &state = inputs.optimizerState;
  Array expAvg = fma(gradient - state[0], beta1.getComplement(), state[0]);
  Array expAvgSq =
      fma(gradient * gradient, beta2.getComplement(), state[1] * beta2);
  Array secondMoment = op.getAmsgrad() ? maximum(state[2], expAvgSq) : expAvgSq;
  Array stepSize = -learningRate / beta1.emitBiasCorrection(inputs.stepCount);
  Array denominator = fma(sqrt(secondMoment),
                          1 / sqrt(beta2.emitBiasCorrection(inputs.stepCount)),
                          Coefficient(op, inputs, Eps, op.getEps()));
  Arrays results{fma(expAvg / denominator, stepSize, weight), expAvg, expAvgSq};
  if (op.getAmsgrad())
    results.push_back(secondMoment);
  return results;
}

} // namespace

SmallVector<OptimizerState> SgdOp::getStates(ArrayRef<int64_t>) {
  if (getMomentum() == 0)
    return {};
  return {{"momentum_buffer"}};
}

Arrays SgdOp::update(const UpdateInputs &inputs) {
  Array learningRate = emitLearningRate(*this, inputs),
        gradient = addWeightDecay(*this, inputs);
  if (inputs.optimizerState.empty())
    return {fma(gradient, -learningRate, inputs.weight)};
  Coefficient momentum(*this, inputs, Momentum, getMomentum());
  Array gradientScale = select(
      equal(inputs.stepCount, 1), 1,
      Coefficient(*this, inputs, Dampening, getDampening()).getComplement());
  Array velocity =
      fma(inputs.optimizerState[0], momentum, gradient * gradientScale);
  Array direction =
      getNesterov() ? fma(velocity, momentum, gradient) : velocity;
  return {fma(direction, -learningRate, inputs.weight), velocity};
}

SmallVector<OptimizerState> AdamOp::getStates(ArrayRef<int64_t>) {
  return getAdamStates(getAmsgrad());
}

Arrays AdamOp::update(const UpdateInputs &inputs) {
  Array learningRate = emitLearningRate(*this, inputs);
  return emitAdamUpdate(*this, inputs, learningRate, inputs.weight,
                        addWeightDecay(*this, inputs));
}

SmallVector<OptimizerState> AdamWOp::getStates(ArrayRef<int64_t>) {
  return getAdamStates(getAmsgrad());
}

Arrays AdamWOp::update(const UpdateInputs &inputs) {
  Array learningRate = emitLearningRate(*this, inputs);
  Array decayFactor =
      fma(-learningRate,
          Coefficient(*this, inputs, WeightDecay, getWeightDecay()), 1);
  return emitAdamUpdate(*this, inputs, learningRate,
                        inputs.weight * decayFactor, inputs.gradient);
}

SmallVector<OptimizerState> RmsPropOp::getStates(ArrayRef<int64_t>) {
  SmallVector<OptimizerState> states{{"square_avg"}};
  if (getCentered())
    states.push_back({"grad_avg"});
  if (getMomentum() != 0)
    states.push_back({"momentum_buffer"});
  return states;
}

Arrays RmsPropOp::update(const UpdateInputs &inputs) {
  Array learningRate = emitLearningRate(*this, inputs),
        gradient = addWeightDecay(*this, inputs);
  Coefficient alpha(*this, inputs, Alpha, getAlpha());
  const Arrays &state = inputs.optimizerState;
  Array variance =
      fma(gradient * gradient, alpha.getComplement(), state[0] * alpha);
  Arrays results{inputs.weight, variance};
  if (getCentered()) {
    Array mean = fma(gradient - state[1], alpha.getComplement(), state[1]);
    results.push_back(mean);
    variance = fma(-mean, mean, variance);
  }
  Array direction =
      gradient / (sqrt(variance) + Coefficient(*this, inputs, Eps, getEps()));
  if (getMomentum() != 0) {
    direction =
        fma(state.back(), Coefficient(*this, inputs, Momentum, getMomentum()),
            direction);
    results.push_back(direction);
  }
  results.front() = fma(direction, -learningRate, inputs.weight);
  return results;
}

SmallVector<OptimizerState> AdagradOp::getStates(ArrayRef<int64_t>) {
  return {{"sum"}};
}

Arrays AdagradOp::update(const UpdateInputs &inputs) {
  Array learningRate = emitLearningRate(*this, inputs),
        gradient = addWeightDecay(*this, inputs);
  Array stepSize =
      -learningRate / fma(inputs.stepCount - 1,
                          Coefficient(*this, inputs, LrDecay, getLrDecay()), 1);
  Array sumOfSquares = fma(gradient, gradient, inputs.optimizerState[0]);
  Array direction = gradient / (sqrt(sumOfSquares) +
                                Coefficient(*this, inputs, Eps, getEps()));
  return {fma(direction, stepSize, inputs.weight), sumOfSquares};
}

} // namespace meshwright::nn
