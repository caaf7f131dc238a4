# Builds the Python package, which has the executables in bin/, and the extension and runtime modules in lib/.

set(MESHWRIGHT_PYTHON "" CACHE FILEPATH
  "An interpreter with PyTorch; if set, the Python package is built and tested")
if(NOT SKBUILD)
  if(NOT MESHWRIGHT_PYTHON OR NOT MESHWRIGHT_COMPILER)
    return()
  endif()
  set(Python_EXECUTABLE ${MESHWRIGHT_PYTHON})
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind 3.1 CONFIG REQUIRED)

nanobind_add_module(meshwright-python NB_SUPPRESS_WARNINGS Bindings.cpp)
set_target_properties(meshwright-python PROPERTIES OUTPUT_NAME _runtime)
target_link_libraries(meshwright-python PRIVATE MeshwrightRuntime)
meshwright_hide_symbols(meshwright-python)
add_dependencies(meshwright-python meshwright)

if(SKBUILD)
  install(TARGETS meshwright-python LIBRARY DESTINATION lib)
  return()
endif()

# Link the sources and build outputs into a package that PYTHONPATH=build/python can import.
set(package ${CMAKE_CURRENT_BINARY_DIR}/meshwright)
file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/meshwright/*.py)
file(GLOB subpackages CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/meshwright/*/__init__.py)
list(TRANSFORM subpackages REPLACE "/__init__\\.py$" "")
foreach(entry ${entries} ${subpackages} ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
  get_filename_component(name ${entry} NAME)
  file(CREATE_LINK ${entry} ${package}/${name} SYMBOLIC)
endforeach()

if(MESHWRIGHT_TESTS)
  add_test(NAME python
    COMMAND ${Python_EXECUTABLE} -m pytest -q -p no:cacheprovider ${PROJECT_SOURCE_DIR}/test/python)
  # COST makes CTest start the longest suite first.
  set_tests_properties(python PROPERTIES COST 1000 ENVIRONMENT
    "PYTHONPATH=${CMAKE_CURRENT_BINARY_DIR};MESHWRIGHT_BUILD=${PROJECT_BINARY_DIR};CXX=${CMAKE_CXX_COMPILER}")
endif()
