// The tensors of a compiled program that the host reads and writes.

#ifndef MESHWRIGHT_PROGRAM_TENSOR_H
#define MESHWRIGHT_PROGRAM_TENSOR_H

#include "program/Types.h"

#include <optional>
#include <string>
#include <vector>

namespace meshwright::program {

enum class Role : uint8_t {
  Input,
  /// A named result of an evaluation program.
  Output,
  /// The master copy of a parameter, with the parameter's name.
  Weight,
  /// Per-parameter optimizer state, with a name like "exp_avg/h.0.up.weight".
  OptimizerState,
  /// A small tensor that is replicated on all ranks, such as the step counter.
  Counter,
  /// The gradient of the parameter with the same name, multiplied by the loss
  /// scale if the program has one. Valid only between the sections `gradients`
  /// and `update`.
  Gradient,
  /// Any other value that `gradients` passes to `update`, such as the gradient
  /// norm. Replicated on all ranks, and valid between those sections.
  Statistic,
};

/// An I64 `Counter` of the completed steps, including skipped steps. It also
/// determines the position in the dataset.
constexpr const char *kStepCounterName = "step";
/// An F32 `Counter` with the dynamic loss scale, in f16 programs only.
constexpr const char *kLossScaleName = "loss_scale";
/// An F32 `Counter` with one element per FP8 tensor: the magnitude from which
/// its scale is derived, or 0 if none has been recorded.
constexpr const char *kFp8RangesName = "fp8_ranges";
/// An F32 `Counter` in [0, 1) that dithers the scales of trained FP8 weights.
constexpr const char *kFp8PhaseName = "fp8_phase";
/// An F32 `Statistic`: the largest magnitude in each FP8 tensor, followed by
/// an `Fp8Status`.
constexpr const char *kFp8MaximaName = "fp8_maxima";
enum class Fp8Status : uint8_t { InRange, OutOfRange, NonFinite };
/// An I64 `Counter` of the applied optimizer updates, which is the input of the
/// learning rate schedule.
constexpr const char *kUpdateCounterName = "updates";
/// An F32 `Statistic` whose first two elements are the loss and the squared
/// gradient norm.
constexpr const char *kLossAndNormName = "totals";
/// An F32 `Statistic` of a training program: the `Report::error` of the step
/// that failed, or 0. Steps modify no state until the host resets it to 0.
constexpr const char *kPendingErrorName = "pending_error";

/// An F32 `Statistic` of shape [`kMetricsRingSize`, output count], with the
/// `Program::scalarOutputNames` of each step. It is indexed like the `Report`s,
/// and does not outlive a switch to another program.
constexpr const char *kScalarOutputsName = "outputs";
/// A scalar F32 `Input` of a program that `accumulates`: the factor of the
/// batch's loss.
constexpr const char *kLossWeightName = "optimizer.loss_weight";

/// A global tensor. `TensorShardBinding` locates its shard on each rank.
struct Tensor {
  std::string name;
  Role role = Role::Weight;
  ElementType type = ElementType::F32;
  std::vector<int64_t> shape;
  /// A location such as "model.mlir:14:8", or empty if unknown.
  std::string sourceLocation;
  /// For a gradient: its ratio to the single-device gradient.
  double gradientScale = 1;
  /// For an integer input that is used as an index: each value must be in
  /// [0, indexLimit) or equal to `ignoreIndex`.
  std::optional<int64_t> indexLimit;
  std::optional<int64_t> ignoreIndex;
  /// For an input of class labels: 1 if the model compares the prediction at
  /// position i with the label at position i + 1, else 0.
  std::optional<int64_t> labelShift;
  /// Whether the loss is the mean over this input's labels that differ from
  /// `ignoreIndex`, so that a sample with only ignored labels has no effect.
  bool masksLoss = false;
  /// Whether this is a weight without an initializer, which must be loaded.
  bool isExternal = false;
  /// A frozen weight that belongs to this program, not to the state that it
  /// shares with programs for other input shapes.
  bool isConstant = false;
  /// A frozen weight that steps replace, such as a running mean.
  bool isAssigned = false;
  /// For optimizer state: the number of updates before its parameter was first
  /// trained, which do not count towards the bias correction.
  int64_t updateOffset = 0;
};

/// An additional `name` of the weight `weightName`, such as the name of a tied
/// output projection.
struct WeightAlias {
  std::string name, weightName;
};

/// A run-time check that indices computed during a step are in
/// [0, indexLimit).
struct IndexCheck {
  /// A location such as "model.mlir:14:8", or empty if unknown.
  std::string sourceLocation;
  int64_t indexLimit = 0;
};

/// The range [offset, offset + extent) that a rank holds of a factor with
/// `size` elements.
struct FactorRange {
  int64_t size = 1, extent = 1;
  RankDependentInt offset;
};

/// Binds a rank's shard of `Program::tensors[tensorIndex]` to arena memory.
/// With the tensor viewed as a row-major array whose dimensions are the sizes
/// of `factors`, the factor ranges select a rectangular region. The rank stores
/// the row-major elements [begin, end) of that region contiguously at byte
/// `offset` of the arena in `space`. Without ZeRO, [begin, end) is the entire
/// region. The range may be empty.
struct TensorShardBinding {
  int32_t tensorIndex = 0;
  std::vector<FactorRange> factors;
  RankDependentInt begin, end;
  MemorySpace space = MemorySpace::Device;
  RankDependentInt offset;
  /// Among the ranks that hold the same elements, exactly one has
  /// `replicaIndex` 0. That rank owns the elements.
  RankDependentInt replicaIndex;
  /// An input or output has one shard per micro-batch in this range, found by
  /// resolving the `RankDependentInt`s above for that micro-batch. An input may
  /// have several overlapping bindings.
  int32_t firstMicroBatch = 0, microBatchCount = 1;
};

/// The metrics of one step. On every rank, step s (0-based) writes entry
/// `s % kMetricsRingSize` of the ring buffer at `RankProgram::metricsOffset`.
/// `skipped` is 1 if an f16 overflow or an FP8 scale that was out of range
/// prevented the update, else 0.
struct Report {
  float loss, gradientNorm, lossScale, skipped;
  /// 0, `kNonFinite`, or 1 + the index of the `IndexCheck` that failed. A
  /// failed training step modifies no state, including the step counter.
  float error;

  static constexpr float kNonFinite = -1;
};
constexpr int64_t kMetricsRingSize = 64;

} // namespace meshwright::program

#endif // MESHWRIGHT_PROGRAM_TENSOR_H
