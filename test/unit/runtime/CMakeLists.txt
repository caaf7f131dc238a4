file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(runtime-tests ${sources})
meshwright_group_by_directory(runtime-tests)
target_compile_options(runtime-tests PRIVATE -O0)
target_link_libraries(runtime-tests PRIVATE MeshwrightRuntime MeshwrightTestMain)
target_precompile_headers(runtime-tests PRIVATE <catch2/catch.hpp> <filesystem>)

add_test(NAME runtime COMMAND runtime-tests "~[cuda]~[.]")

if(TARGET meshwright-cuda)
  add_test(NAME runtime-cuda COMMAND runtime-tests "[cuda]")
  set_tests_properties(runtime-cuda PROPERTIES
    SKIP_REGULAR_EXPRESSION "skipped: there is no GPU"
    ENVIRONMENT XDG_CACHE_HOME=${CMAKE_CURRENT_BINARY_DIR}/cache)
endif()

if(TARGET meshwright-mpi)
  add_test(NAME runtime-mpi COMMAND ${MPIEXEC_EXECUTABLE} -n 3
    $<TARGET_FILE:runtime-tests> "[mpi]")
  # Open MPI itself leaks at exit.
  set_property(TEST runtime-mpi PROPERTY ENVIRONMENT ASAN_OPTIONS=detect_leaks=0
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_btl=self,vader)
endif()
