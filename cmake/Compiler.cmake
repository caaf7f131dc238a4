# Checks the compiler version, and sets the language, warning and linker options.

if(NOT (CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 16)
   AND NOT (CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 22))
  message(FATAL_ERROR "The C++ compiler is ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}; "
    "expected GCC 16 or later. 'make build' installs it.")
endif()

# Compiles device code, and provides libFuzzer.
find_program(MESHWRIGHT_CLANG clang++-22 REQUIRED)

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_compile_options(-Wall -Wextra -Wno-unused-parameter -Wno-missing-field-initializers
  -Wno-deprecated-declarations -ffunction-sections -fdata-sections -fno-semantic-interposition)
add_link_options(LINKER:--gc-sections)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # MLIR's attribute handles return references to storage that the context owns.
  add_compile_options(-Wno-dangling-reference -Wno-attributes=clang::)
  # Fewer garbage collections in the compiler save a fifth of the build time.
  add_compile_options(--param=ggc-min-heapsize=1048576)
  # GPU hosts have GCC 13's libstdc++, and PyTorch loads it first, so every
  # program and module has a private copy of GCC 16's. libgcc_s stays shared:
  # exceptions cross module boundaries through one unwinder. Each copy has its
  # own std::uncaught_exceptions() count, so code in a module must not use it.
  add_link_options(-static-libstdc++)
endif()

# Exports only the entry points of the loadable module `target`, so that its
# C++ symbols neither override nor bind to those of another libstdc++.
function(meshwright_hide_symbols target)
  set(script ${PROJECT_SOURCE_DIR}/cmake/Module.map)
  target_link_options(${target} PRIVATE LINKER:--version-script=${script})
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${script})
endfunction()

# GCC spends most of its time instantiating the same MLIR and standard library
# templates in every file. This compiles each directory of `target` as one
# translation unit, so names with internal linkage must be unique within a
# directory. The lint preset still compiles each file alone.
option(MESHWRIGHT_UNITY "Compile each directory as one translation unit" ON)
function(meshwright_group_by_directory target)
  if(NOT MESHWRIGHT_UNITY)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source PARENT_PATH directory)
    cmake_path(GET directory FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
