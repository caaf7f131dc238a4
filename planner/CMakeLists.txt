file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(MeshwrightPlanner STATIC ${sources})
target_link_libraries(MeshwrightPlanner PUBLIC MeshwrightPasses)
target_precompile_headers(MeshwrightPlanner REUSE_FROM MeshwrightPasses)
meshwright_group_by_directory(MeshwrightPlanner)

# `#embed` is an extension before C++26. ccache finds the file's "ccache:disable" comment only
# outside a unity build.
set_source_files_properties(Resources.cpp PROPERTIES
  COMPILE_OPTIONS $<IF:$<CXX_COMPILER_ID:Clang>,-Wno-c23-extensions,-Wno-c++26-extensions>
  SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
