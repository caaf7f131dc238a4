meshwright_dialect(dist Dist Dialect Ops Attrs Enums)
meshwright_dialect(comm Comm Dialect Ops)
meshwright_dialect(exec Exec Dialect Ops Attrs Enums Interfaces)
meshwright_dialect(nn Nn Dialect Ops Interfaces)
add_custom_target(MeshwrightDialectHeaders DEPENDS ${GENERATED})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(MeshwrightDialects STATIC ${sources})
# GCC cannot follow the FailureOr values in TableGen's attribute parsers.
set_source_files_properties(dist/Dist.cpp exec/Exec.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
add_dependencies(MeshwrightDialects MeshwrightDialectHeaders)
target_include_directories(MeshwrightDialects
  SYSTEM PUBLIC ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(MeshwrightDialects PUBLIC MlirCore)
target_precompile_headers(MeshwrightDialects PRIVATE
  <mlir/Dialect/Func/IR/FuncOps.h> <mlir/IR/Builders.h> <mlir/IR/BuiltinOps.h>
  <mlir/IR/DialectImplementation.h> <mlir/IR/ExtensibleDialect.h>
  <llvm/ADT/TypeSwitch.h> <llvm/Support/FormatVariadic.h>)
meshwright_group_by_directory(MeshwrightDialects)
