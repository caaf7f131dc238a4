file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
meshwright_add_module(cuda ${sources})
target_link_libraries(meshwright-cuda PRIVATE MeshwrightCudaLibraries)
# cuDNN's front end is slow to optimize, and runs only before the first step.
set_source_files_properties(attention/CudnnAttention.cpp PROPERTIES COMPILE_OPTIONS -O0)

# This file embeds the PTX of kernels/.
add_dependencies(meshwright-cuda MeshwrightKernels)
get_target_property(ptx_files MeshwrightKernels PTX_FILES)
get_target_property(ptx_directory MeshwrightKernels BINARY_DIR)
set_source_files_properties(EmbeddedPtx.cpp PROPERTIES
  INCLUDE_DIRECTORIES ${ptx_directory}
  OBJECT_DEPENDS "${ptx_files}"
  COMPILE_OPTIONS "--embed-dir=${ptx_directory};$<IF:$<CXX_COMPILER_ID:Clang>,-Wno-c23-extensions,-Wno-c++26-extensions>")
