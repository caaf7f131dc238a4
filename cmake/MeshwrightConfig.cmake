# The runtime is a static library, so the consumer links its libstdc++ symbols.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  set(Meshwright_FOUND FALSE)
  set(Meshwright_NOT_FOUND_MESSAGE "The C++ compiler is GCC ${CMAKE_CXX_COMPILER_VERSION}; expected 16 or later.")
  return()
endif()

include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/MeshwrightTargets.cmake)

# The runtime loads its CUDA and MPI modules from the program's run path.
get_filename_component(meshwright_modules ${CMAKE_CURRENT_LIST_DIR}/../.. ABSOLUTE)
set_target_properties(Meshwright::Runtime PROPERTIES
  INTERFACE_COMPILE_FEATURES cxx_std_23
  INTERFACE_LINK_OPTIONS "LINKER:-rpath,${meshwright_modules};-static-libstdc++")
unset(meshwright_modules)
