// The input from which a step reads optimizer hyperparameters that may change.

#ifndef MESHWRIGHT_PROGRAM_HYPERPARAMETERS_H
#define MESHWRIGHT_PROGRAM_HYPERPARAMETERS_H

#include <cstdint>

namespace meshwright::program {

/// An F32 input of shape [rows, `kHyperparameterCount`, 2]. Each value is the
/// sum of a high and a low part, because 1 - beta2 needs more than 24 bits of
/// beta2.
constexpr const char *kHyperparametersName = "optimizer.hyperparameters";

/// The columns of that input.
enum class Hyperparameter : uint8_t {
  Lr,
  WeightDecay,
  Momentum,
  Dampening,
  Beta1,
  Beta2,
  Eps,
  Alpha,
  LrDecay
};
constexpr int64_t kHyperparameterCount = 9;
constexpr int64_t kMaxHyperparameterRows = 1 << 12;

} // namespace meshwright::program

#endif // MESHWRIGHT_PROGRAM_HYPERPARAMETERS_H
