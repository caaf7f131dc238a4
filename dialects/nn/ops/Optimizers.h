// Reads the hyperparameters of the ops in Optimizers.td.

#ifndef MESHWRIGHT_DIALECTS_NN_OPS_OPTIMIZERS_H
#define MESHWRIGHT_DIALECTS_NN_OPS_OPTIMIZERS_H

#include "dialects/nn/Nn.h"
#include "dialects/nn/ops/Elementwise.h"
#include "program/Hyperparameters.h"

namespace meshwright::nn {

/// Emits element `index` of the hyperparameter input, counted from `row`.
inline Array emitInputElement(exec::Builder &builder, uint64_t row,
                              int64_t index) {
  return builder.getOrCreateArray<exec::HyperparameterOp>(
      {}, builder.getF32Type(),
      2 * program::kHyperparameterCount * static_cast<int64_t>(row) + index);
}

/// A hyperparameter: `value`, or its entry in the op's `input_row`.
class Coefficient {
public:
  Coefficient(UpdateOp op, const UpdateInputs &inputs,
              program::Hyperparameter column, double value)
      : value(value) {
    std::optional<uint64_t> row = op.getInputRow();
    if (!row)
      return;
    exec::Builder &builder = *inputs.weight.builder;
    int64_t index = 2 * int64_t{std::to_underlying(column)};
    high = emitInputElement(builder, *row, index);
    low = emitInputElement(builder, *row, index + 1);
  }

  operator exec::ArrayOrScalar() const {
    return high ? exec::ArrayOrScalar(high) : value;
  }
  bool isAlwaysZero() const { return !high && value == 0; }
  /// Returns 1 - value.
  exec::ArrayOrScalar getComplement() const {
    return high ? exec::ArrayOrScalar(1 - high - low) : 1 - value;
  }

  /// Emits 1 - value^stepCount. It uses tanh because a subtraction would suffer
  /// catastrophic cancellation for a value near 1.
  Array emitBiasCorrection(const Array &stepCount) const {
    Array halfTanh =
        tanh(stepCount *
             (high ? exec::ArrayOrScalar(-0.5 * log1p(-getComplement().array))
                   : -0.5 * std::log(value)));
    return 2 * halfTanh / (1 + halfTanh);
  }

private:
  double value;
  Array high, low;
};

Array emitLearningRate(auto op, const UpdateInputs &inputs) {
  return inputs.learningRateScale *
         Coefficient(op, inputs, program::Hyperparameter::Lr, op.getLr());
}

/// Checks the signature and the ops of a function that `nn.custom_update`
/// calls. `hasInputRow` tells whether its `coefficient.N` arguments have
/// values.
mlir::LogicalResult verifyUpdateFunction(mlir::Operation *function,
                                         bool hasInputRow);

} // namespace meshwright::nn

#endif // MESHWRIGHT_DIALECTS_NN_OPS_OPTIMIZERS_H
