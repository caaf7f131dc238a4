# Links clang's libFuzzer by its path, so that GCC builds have the fuzzers too.
# Only the asan preset instruments the code with coverage to guide them.
execute_process(COMMAND ${MESHWRIGHT_CLANG} -print-resource-dir
  OUTPUT_VARIABLE clang_resources OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
function(meshwright_add_fuzzer name source)
  add_executable(${name} ${source})
  target_compile_options(${name} PRIVATE -O1)
  target_link_libraries(${name} PRIVATE ${ARGN} ${clang_resources}/lib/linux/libclang_rt.fuzzer-x86_64.a)
endfunction()

meshwright_add_fuzzer(fuzz-files FuzzFiles.cpp MeshwrightRuntime)
if(MESHWRIGHT_COMPILER)
  meshwright_add_fuzzer(fuzz-sources FuzzSources.cpp MeshwrightPlanner)
endif()
