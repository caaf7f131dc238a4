// Rejects documents that would overflow the parser's stack before MLIR's
// language server parses them.
//
// The server has no hook that runs before it parses, so the linker's --wrap
// redirects its calls of `MLIRServer::addOrUpdateDocument` to this file.

#include "passes/import/ParseModel.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/LSP/Protocol.h"

namespace lsp = llvm::lsp;

namespace meshwright {

using UpdateDocumentFunction = void(void *server, const lsp::URIForFile &uri,
                                    llvm::StringRef contents, int64_t version,
                                    std::vector<lsp::Diagnostic> &diagnostics);

UpdateDocumentFunction updateDocument asm("__real_" UPDATE_DOCUMENT_SYMBOL);
UpdateDocumentFunction
    checkAndUpdateDocument asm("__wrap_" UPDATE_DOCUMENT_SYMBOL);

static lsp::Position getPosition(llvm::StringRef contents, size_t offset) {
  llvm::StringRef prefix = contents.take_front(offset);
  size_t lineStart = prefix.rfind('\n') + 1;
  return {static_cast<int>(prefix.count('\n')),
          static_cast<int>(offset - lineStart)};
}

void checkAndUpdateDocument(void *server, const lsp::URIForFile &uri,
                            llvm::StringRef contents, int64_t version,
                            std::vector<lsp::Diagnostic> &diagnostics) {
  // The server parses the text between these markers as separate files.
  for (llvm::StringRef chunk : llvm::split(contents, "// -----")) {
    std::optional<NestingError> error = findNestingError(chunk);
    if (!error)
      continue;
    updateDocument(server, uri, "", version, diagnostics);
    lsp::Diagnostic &diagnostic = diagnostics.emplace_back();
    diagnostic.range = lsp::Range(
        getPosition(contents, chunk.data() - contents.data() + error->offset));
    diagnostic.severity = lsp::DiagnosticSeverity::Error;
    diagnostic.source = "meshwright";
    diagnostic.message = error->message;
    return;
  }
  updateDocument(server, uri, contents, version, diagnostics);
}

} // namespace meshwright
