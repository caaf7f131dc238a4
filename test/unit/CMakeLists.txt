add_library(MeshwrightTestMain STATIC TestMain.cpp)
target_compile_options(MeshwrightTestMain PRIVATE -O0)

add_subdirectory(runtime)
if(MESHWRIGHT_COMPILER)
  add_subdirectory(passes)
  add_subdirectory(planner)
endif()
