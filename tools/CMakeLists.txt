add_subdirectory(meshwright)
add_subdirectory(meshwright-opt)
add_subdirectory(meshwright-lsp)
install(TARGETS meshwright meshwright-opt meshwright-lsp)
