file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(meshwright ${sources})
# CLI11 is slow to optimize, and these files only parse arguments and print results.
target_compile_options(meshwright PRIVATE -O0)
target_compile_definitions(meshwright PRIVATE MESHWRIGHT_VERSION="${PROJECT_VERSION}")
target_link_libraries(meshwright PRIVATE MeshwrightRuntime MeshwrightPasses
  MeshwrightPlanner)
add_dependencies(meshwright MeshwrightModules)
meshwright_group_by_directory(meshwright)
