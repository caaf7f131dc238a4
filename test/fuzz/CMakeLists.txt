add_executable(meshwright-fuzz Coverage.cpp Generator.cpp Main.cpp Shrink.cpp)
target_link_libraries(meshwright-fuzz PRIVATE MeshwrightPasses MeshwrightRuntime)
add_dependencies(meshwright-fuzz MeshwrightModules)
target_precompile_headers(meshwright-fuzz REUSE_FROM MeshwrightPasses)
set_target_properties(meshwright-fuzz PROPERTIES POSITION_INDEPENDENT_CODE OFF)
target_compile_options(meshwright-fuzz PRIVATE -fPIC)

add_test(NAME random-programs COMMAND meshwright-fuzz --cases 300)
