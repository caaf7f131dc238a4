// Parses and verifies a model's text, which may be malformed.

#ifndef MESHWRIGHT_PASSES_IMPORT_PARSEMODEL_H
#define MESHWRIGHT_PASSES_IMPORT_PARSEMODEL_H

#include "passes/Compiler.h"

#include "mlir/IR/BuiltinOps.h"

namespace meshwright {

/// Returns `text` without a leading UTF-8 byte order mark.
llvm::StringRef stripByteOrderMark(llvm::StringRef text);

struct NestingError {
  /// The byte offset of the offending token.
  size_t offset;
  std::string message;
};

/// Finds constructs in `text` that could overflow the stack, since MLIR parses
/// and walks attributes recursively.
std::optional<NestingError> findNestingError(llvm::StringRef text);

/// Returns the verified module, or emits a diagnostic and returns null.
mlir::OwningOpRef<mlir::ModuleOp> parseModel(const Source &model,
                                             mlir::MLIRContext &context);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_IMPORT_PARSEMODEL_H
