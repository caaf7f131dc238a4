file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(compiler-tests ${sources})
meshwright_group_by_directory(compiler-tests)
target_compile_options(compiler-tests PRIVATE -O1)
target_compile_definitions(compiler-tests PRIVATE
  MESHWRIGHT_EXAMPLES="${PROJECT_SOURCE_DIR}/examples")
target_link_libraries(compiler-tests PRIVATE MeshwrightPasses MeshwrightRuntime MeshwrightTestMain)
add_dependencies(compiler-tests MeshwrightModules)
add_test(NAME compiler COMMAND compiler-tests)
