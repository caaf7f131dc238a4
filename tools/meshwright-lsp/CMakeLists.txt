add_executable(meshwright-lsp Main.cpp NestingLimit.cpp)
target_link_libraries(meshwright-lsp PRIVATE MlirLsp MeshwrightPasses)

# mlir::lsp::MLIRServer::addOrUpdateDocument; see NestingLimit.cpp.
set(symbol _ZN4mlir3lsp10MLIRServer19addOrUpdateDocumentERKN4llvm3lsp10URIForFileENS2_9StringRefElRSt6vectorINS3_10DiagnosticESaIS9_EE)
target_compile_definitions(meshwright-lsp PRIVATE UPDATE_DOCUMENT_SYMBOL="${symbol}")
target_link_options(meshwright-lsp PRIVATE LINKER:--wrap=${symbol})
