// Facts about the model that `--annotate` records as module attributes, and
// that the compiled program passes on to the runtime.

#ifndef MESHWRIGHT_PASSES_IMPORT_METADATA_H
#define MESHWRIGHT_PASSES_IMPORT_METADATA_H

#include "program/Program.h"

#include "mlir/IR/BuiltinOps.h"

namespace meshwright {

/// On the model's function: its eval mode differs from its training mode by
/// more than dropout, so it cannot be compiled for evaluation.
constexpr llvm::StringLiteral kTrainingOnlyAttrName = "nn.training_only";
/// On the model's function, then on the module: a dictionary from each alias to
/// the name of its weight.
constexpr llvm::StringLiteral kAliasesAttrName = "nn.aliases";
/// On the module: `[source, limit]` for each `nn.check_index`, by its `id`.
constexpr llvm::StringLiteral kIndexChecksAttrName = "nn.index_checks";
/// On the module: a dictionary from input names to `Tensor::labelShift`.
constexpr llvm::StringLiteral kLabelShiftsAttrName = "nn.label_shifts";
/// On the module: the name of the input that has `Tensor::masksLoss`.
constexpr llvm::StringLiteral kLossMaskAttrName = "nn.loss_mask";
/// On the module, after `--lower-to-exec`: `Program::scalarOutputNames`.
constexpr llvm::StringLiteral kScalarOutputsAttrName = "nn.scalar_outputs";

/// Removes these attributes, which a model's text must not supply.
void clearMetadata(mlir::ModuleOp module);

/// Records the names of the `external` and the assigned parameters in `step`.
void recordParameters(mlir::ModuleOp module, mlir::Block &step);

void recordTokenPacking(mlir::ModuleOp module,
                        const program::TokenPacking &packing);
std::optional<program::TokenPacking> readTokenPacking(mlir::ModuleOp module);

/// Appends `message` to `Program::warnings`.
void addWarning(mlir::ModuleOp module, const llvm::Twine &message);

/// Copies the attributes to `program`, whose `tensors` must be complete.
void writeMetadata(mlir::ModuleOp module, program::Program &program);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_IMPORT_METADATA_H
