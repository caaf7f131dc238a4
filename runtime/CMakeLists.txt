include(${PROJECT_SOURCE_DIR}/third_party/Cuda.cmake)
find_package(Threads REQUIRED)
find_package(MPI COMPONENTS C QUIET)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/runtime/(cuda/|ranks/Mpi\\.cpp)")
add_library(MeshwrightRuntime STATIC ${sources})
meshwright_group_by_directory(MeshwrightRuntime)
target_link_libraries(MeshwrightRuntime
  PUBLIC MeshwrightProgram
  PRIVATE Threads::Threads -l:libminizip.a z)
include(${PROJECT_SOURCE_DIR}/cmake/Package.cmake)

# Code that needs an optional library (MPI, CUDA) is built as a module,
# lib/libmeshwright-NAME.so, and loaded on first use. An executable that uses
# the modules must depend on MeshwrightModules.
add_custom_target(MeshwrightModules)
function(meshwright_add_module name)
  add_library(meshwright-${name} MODULE ${ARGN})
  set_target_properties(meshwright-${name} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_link_libraries(meshwright-${name} PRIVATE MeshwrightRuntime)
  meshwright_hide_symbols(meshwright-${name})
  add_dependencies(MeshwrightModules meshwright-${name})
  set_target_properties(meshwright-${name} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS meshwright-${name} LIBRARY DESTINATION lib)
endfunction()

if(MPI_C_FOUND)
  meshwright_add_module(mpi ranks/Mpi.cpp)
  target_compile_definitions(meshwright-mpi PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  target_include_directories(meshwright-mpi SYSTEM PRIVATE ${MPI_C_INCLUDE_DIRS})
  target_link_libraries(meshwright-mpi PRIVATE ${MPI_C_LIBRARIES})
endif()

if(TARGET MeshwrightCudaLibraries)
  add_subdirectory(cuda)
endif()
