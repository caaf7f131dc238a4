add_executable(meshwright-opt Main.cpp)
target_link_libraries(meshwright-opt PRIVATE MlirOpt MeshwrightPasses)
