// Recognizes labels and attention masks that are plain functions of an input,
// so that the runtime can evaluate them on the host.

#ifndef MESHWRIGHT_PASSES_COMPACT_BATCHOPERANDS_H
#define MESHWRIGHT_PASSES_COMPACT_BATCHOPERANDS_H

#include "dialects/nn/Nn.h"

namespace meshwright {

/// Token i has the label at i + `shift` of `input`, or none past its end.
struct ShiftedLabels {
  /// The input, or its last annotation.
  mlir::Value input;
  int64_t shift = 0;
};
std::optional<ShiftedLabels> matchLabels(nn::CrossEntropyOp loss);

/// A query sees a key if `keyInput` is not `maskedValue` there, and if
/// `positionInput` has both in one sequence. Either input may be null.
struct MaskInputs {
  nn::InputOp keyInput, positionInput;
  int64_t maskedValue = 0;

  bool operator==(const MaskInputs &) const = default;
};
std::optional<MaskInputs> matchMask(nn::AttentionOp attention);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_COMPACT_BATCHOPERANDS_H
