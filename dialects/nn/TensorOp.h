// The interfaces and traits through which passes handle nn ops, and the
// verifier and assembly format that the ops share.

#ifndef MESHWRIGHT_DIALECTS_NN_TENSOROP_H
#define MESHWRIGHT_DIALECTS_NN_TENSOROP_H

#include "dialects/nn/Emitter.h"
#include "dialects/nn/Sampler.h"
#include "dialects/nn/ShardingRule.h"

namespace mlir::OpTrait {
/// The op is dominated by matmuls, so mixed precision runs it in half
/// precision.
template <typename Op>
struct Multiplies : TraitBase<Op, Multiplies> {};
/// The op only copies elements of its operands, which may have any element
/// type.
template <typename Op>
struct DataMovement : TraitBase<Op, DataMovement> {};
/// The op applies dropout with probability `p`, using the random stream
/// `stream`.
template <typename Op>
struct HasDropout : TraitBase<Op, HasDropout> {};

/// Each result element is a function of the operands' elements at its position.
template <typename Op>
struct PointwiseFormula : TraitBase<Op, PointwiseFormula> {};
} // namespace mlir::OpTrait

namespace meshwright::nn {

constexpr int64_t kMaxTensorRank = 8;
constexpr int64_t kMaxElementCount = int64_t{1} << 44;

/// The valid values of an index operand: [0, `limit`), and `ignored`.
struct IndexRange {
  int64_t limit = 0;
  std::optional<int64_t> ignored;
};

/// One tensor of an optimizer's state for a parameter. It starts at 0.
struct OptimizerState {
  llvm::StringRef name;
  /// Set only by per-tensor optimizers.
  Shape shape;
};

/// The operands of an optimizer update.
struct UpdateInputs {
  Array weight, gradient;
  Arrays optimizerState;
  /// The schedule's factor of the learning rate, and the number of updates
  /// including this one; both f32.
  Array learningRateScale, stepCount;
};

/// Checks the attributes, shapes and layouts of `op` against its sharding rule.
mlir::LogicalResult verifyTensorOp(mlir::Operation *op);
/// Checks that `type` is a static, non-empty tensor type within
/// `kMaxTensorRank` and `kMaxElementCount`.
mlir::LogicalResult verifyTensorType(mlir::Location location, mlir::Type type);

/// `%a, %b {attributes} : type`, or `: (types) -> types` if the types differ,
/// followed by the region if the op has one.
mlir::ParseResult parseTensorOp(mlir::OpAsmParser &parser,
                                mlir::OperationState &state);
void printTensorOp(mlir::OpAsmPrinter &printer, mlir::Operation *op);

} // namespace meshwright::nn

#include "dialects/nn/NnInterfaces.h.inc"

#endif // MESHWRIGHT_DIALECTS_NN_TENSOROP_H
