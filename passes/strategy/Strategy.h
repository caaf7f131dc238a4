// The strategy: how to train a model and how to distribute its tensors.
// docs/reference/strategy.md describes the keys of a strategy file.

#ifndef MESHWRIGHT_PASSES_STRATEGY_STRATEGY_H
#define MESHWRIGHT_PASSES_STRATEGY_STRATEGY_H

#include "dialects/dist/Dist.h"
#include "passes/Compiler.h"
#include "passes/strategy/Glob.h"

#include <optional>
#include <string>
#include <vector>

namespace meshwright {

/// The optimizer and hyperparameters of a parameter group, as in PyTorch.
struct Hyperparameters {
  dist::OptimizerKind type = dist::OptimizerKind::Sgd;
  double lr = 1e-3, weightDecay = 0;
  double momentum = 0, dampening = 0;
  bool nesterov = false;
  double beta1 = 0.9, beta2 = 0.999, eps = 1e-8;
  double alpha = 0.99, lrDecay = 0;
  bool amsgrad = false, centered = false;
  /// The row of `program::kHyperparametersName` that overrides the real values.
  std::optional<int64_t> inputRow;

  /// Adafactor's; its `eps` is PyTorch's `eps[0]`.
  double beta2Decay = -0.8, eps2 = 1e-3, clipThreshold = 1;
  /// Muon's.
  std::array<double, 3> nsCoefficients{3.4445, -4.775, 2.0315};
  int64_t nsSteps = 5;
  dist::LrAdjustmentKind lrAdjustment = dist::LrAdjustmentKind::Original;
  /// The name of a custom optimizer's function.
  std::string function;

  /// Returns the number of state tensors that have the size of the parameter.
  /// It is an estimate for a custom optimizer.
  int64_t getStateCount() const;
};

/// The contents of a strategy file. `dist::StrategyAttr` is its form in the IR,
/// and has the same defaults.
struct Strategy {
  struct Mesh {
    std::string name;
    std::vector<std::string> axes;
    Shape shape;
    /// In row-major order. Empty means consecutive ranks from 0.
    std::vector<int64_t> ranks;
  };
  /// An element of the "place" list.
  struct PlaceRule {
    Glob match;
    /// May be empty if there is only one mesh.
    std::string mesh;
    /// One for each mesh axis, as in "shard(0)".
    std::vector<std::string> placements;
  };
  /// An element of the "optimizer.groups" list.
  struct ParameterGroup {
    Glob match;
    Hyperparameters hyperparameters;
  };
  struct Optimizer {
    using Decay = dist::DecayKind;

    Hyperparameters hyperparameters;
    std::vector<ParameterGroup> groups;
    std::optional<double> clipNorm;
    Decay decay = Decay::None;
    int64_t warmupSteps = 0, totalSteps = 0;
    double finalRatio = 0;
    /// See `program::Tensor::updateOffset`; by parameter name.
    std::map<std::string, int64_t> updateOffsets;

    /// Returns the hyperparameters of the last group that matches
    /// `parameterName`, or the optimizer's own if no group matches.
    const Hyperparameters &
    getHyperparameters(llvm::StringRef parameterName) const;
    /// Returns one more than the highest `inputRow`, or 0 if none is set.
    int64_t getInputRowCount() const;
    int64_t getUpdateOffset(llvm::StringRef parameterName) const;
  };
  struct Zero {
    int64_t stage = 0;
    std::string axis = "dp";
    std::optional<int64_t> dim;
    bool offload = false;
  };
  struct Pipeline {
    dist::ScheduleKind schedule = dist::ScheduleKind::OneForwardOneBackward;
    int64_t stages = 1, chunks = 1;
    std::string axis = "pp";
  };
  struct Memory {
    int64_t recomputeBytes = int64_t{16} << 20, tileBytes = int64_t{384} << 20;
    int64_t maskBytes = int64_t{512} << 20;
    bool roundFrozenWeights = false;
  };
  struct Fp8 {
    /// Matches the weights of layers that stay in bf16.
    std::vector<Glob> exclude;
    int64_t minWidth = 768;
  };
  using Precision = dist::PrecisionKind;

  /// Parses a strategy file. Throws `SourceError`.
  static Strategy parse(const Source &source);
  /// Converts from the IR form. A null `attribute` gives the default strategy.
  static Strategy fromAttribute(dist::StrategyAttr attribute);
  /// Converts to the IR form. Throws `SourceError` if a placement is malformed.
  dist::StrategyAttr toAttribute(mlir::MLIRContext *context) const;

  /// Resets the keys that only distribute the computation or save memory.
  void removeParallelism();
  /// Returns whether `parameterName` matches a pattern of `constants`.
  bool isConstant(llvm::StringRef parameterName) const;
  /// Throws a `SourceError` whose location is `file`.
  [[noreturn]] void throwError(const llvm::Twine &message) const;

  std::string file = "strategy";
  std::vector<Mesh> meshes;
  std::vector<PlaceRule> placeRules;
  std::vector<Glob> frozen, constants, recompute;
  Optimizer optimizer;
  Precision precision = Precision::F32;
  double initialLossScale = 65536;
  int64_t lossScaleGrowthInterval = 2000;
  Fp8 fp8;
  bool averageGradients = false;
  int64_t bucketBytes = int64_t{32} << 20;
  Zero zero;
  Memory memory;
  int64_t microBatches = 1;
  Pipeline pipeline;
  dist::GpuArchitectureKind gpuArchitecture = dist::GpuArchitectureKind::Sm90;
  bool deterministic = false;
  int64_t seed = 0;
  bool compactTokens = true;
  bool statisticsPerMicroBatch = false;
  bool countExpertTokens = false;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_STRATEGY_STRATEGY_H
