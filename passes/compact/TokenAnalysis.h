// Proves that a step treats its tokens independently, except in attention. The
// proof follows the batch and token dimensions from the loss back to the
// inputs, through the factors of each op's sharding rule.

#ifndef MESHWRIGHT_PASSES_COMPACT_TOKENANALYSIS_H
#define MESHWRIGHT_PASSES_COMPACT_TOKENANALYSIS_H

#include "passes/compact/BatchOperands.h"
#include "passes/strategy/Settings.h"

namespace meshwright {

/// The batch and token dimensions of a value. They are equal if one dimension
/// is their product.
struct TokenDims {
  int64_t batch = 0, token = 0;

  bool isMerged() const { return batch == token; }
  /// Whether the value is [batch, token, ...] or [batch * token, ...].
  bool areLeading() const { return batch == 0 && token <= 1; }
  bool operator==(const TokenDims &) const = default;
};

struct TokenAnalysis {
  /// Emits an error at the op that prevents compaction, if there is one. The
  /// results of `step` other than the loss must not depend on the batch.
  static mlir::FailureOr<TokenAnalysis> analyzeStep(mlir::Block &step,
                                                    const Settings &settings);

  nn::CrossEntropyOp loss;
  ShiftedLabels labels;
  /// The values that have a slice for each token.
  llvm::DenseMap<mlir::Value, TokenDims> dimsByValue;
  /// The operands that depend on a token's position, but not on its sample.
  /// Each has its token dimension, and the dimension of size 1 that is
  /// broadcast to the batch, which is negative if broadcasting adds it.
  llvm::DenseMap<mlir::OpOperand *, TokenDims> positionTables;
  /// The ops that only labeled tokens need: the loss, and the ops on logits.
  llvm::DenseSet<mlir::Operation *> labelOps;
  /// All fields but the size.
  program::TokenPacking packing;
};

program::TokenPacking::Mask getMaskStructure(nn::AttentionOp attention);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_COMPACT_TOKENANALYSIS_H
