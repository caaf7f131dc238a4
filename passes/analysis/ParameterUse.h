// Finds how the step uses a parameter, which decides how its bucket is stored.

#ifndef MESHWRIGHT_PASSES_ANALYSIS_PARAMETERUSE_H
#define MESHWRIGHT_PASSES_ANALYSIS_PARAMETERUSE_H

#include "dialects/nn/Nn.h"
#include "passes/strategy/Settings.h"

namespace meshwright {

/// Flags on a parameter after `--share-weights`, which describe its use in the
/// training program.
constexpr llvm::StringLiteral kTrainedAttrName = "nn.trained",
                              kReadsMasterTypeAttrName = "nn.reads_master_type",
                              kReadsHalfTypeAttrName = "nn.reads_half_type";

/// The element types in which the step reads a parameter.
struct ParameterUse {
  bool readsMasterType = false, readsHalfType = false;
  /// Set if the half-precision copy is stored in FP8, with this scale.
  std::optional<int64_t> fp8Slot;

  auto operator<=>(const ParameterUse &) const = default;
};

ParameterUse getParameterUse(nn::ParameterOp parameter,
                             const Settings &settings);

/// Returns the op that updates `parameter`, or null if it is not trained.
nn::UpdateOp findUpdate(nn::ParameterOp parameter);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_ANALYSIS_PARAMETERUSE_H
