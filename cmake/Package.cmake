# Installs the runtime for find_package(Meshwright), which defines Meshwright::Runtime.

if(SKBUILD)
  return()
endif()
include(CMakePackageConfigHelpers)

set_target_properties(MeshwrightRuntime PROPERTIES EXPORT_NAME Runtime)
set_target_properties(MeshwrightProgram PROPERTIES EXPORT_NAME Program)
set_target_properties(MeshwrightSupport PROPERTIES EXPORT_NAME Support)
install(TARGETS MeshwrightRuntime MeshwrightProgram MeshwrightSupport EXPORT Meshwright
  ARCHIVE DESTINATION lib COMPONENT Development
  INCLUDES DESTINATION include/meshwright)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/support ${PROJECT_SOURCE_DIR}/program ${PROJECT_SOURCE_DIR}/runtime
  DESTINATION include/meshwright COMPONENT Development
  FILES_MATCHING PATTERN *.h PATTERN cpu EXCLUDE PATTERN cuda EXCLUDE)
install(EXPORT Meshwright NAMESPACE Meshwright:: FILE MeshwrightTargets.cmake
  DESTINATION lib/cmake/Meshwright COMPONENT Development)

set(version_file ${PROJECT_BINARY_DIR}/MeshwrightConfigVersion.cmake)
write_basic_package_version_file(${version_file} COMPATIBILITY SameMinorVersion)
install(FILES ${CMAKE_CURRENT_LIST_DIR}/MeshwrightConfig.cmake ${version_file}
  DESTINATION lib/cmake/Meshwright COMPONENT Development)
