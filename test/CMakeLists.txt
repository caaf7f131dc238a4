add_subdirectory(unit)
add_subdirectory(robustness)
if(NOT MESHWRIGHT_COMPILER)
  return()
endif()
add_subdirectory(fuzz)

find_program(MESHWRIGHT_LIT lit HINTS ${LLVM_TOOLS_BINARY_DIR} REQUIRED)
add_test(NAME lit COMMAND ${MESHWRIGHT_LIT} -sv ${CMAKE_CURRENT_SOURCE_DIR}
  -Dbin=${CMAKE_RUNTIME_OUTPUT_DIRECTORY} -Dllvm=${LLVM_TOOLS_BINARY_DIR}
  -Dout=${CMAKE_CURRENT_BINARY_DIR}/lit)

if(MESHWRIGHT_PYTHON)
  foreach(suite e2e planner robustness docs)
    add_test(NAME pytest-${suite} COMMAND ${MESHWRIGHT_PYTHON} -m pytest -q -m "not slow"
      -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/${suite})
    set_tests_properties(pytest-${suite} PROPERTIES
      ENVIRONMENT MESHWRIGHT_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  endforeach()
endif()
