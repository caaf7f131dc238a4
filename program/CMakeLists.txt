file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(MeshwrightProgram STATIC ${sources})
target_link_libraries(MeshwrightProgram PUBLIC MeshwrightSupport)
meshwright_group_by_directory(MeshwrightProgram)
