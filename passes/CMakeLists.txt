meshwright_tablegen(Passes.td Passes.h.inc -gen-pass-decls -name Meshwright)
add_custom_target(MeshwrightPassHeaders DEPENDS ${GENERATED})

file(GLOB_RECURSE codegen_sources CONFIGURE_DEPENDS codegen/*.cpp)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM sources ${codegen_sources})

# A separate library, since only these files need LLVM's own headers.
add_library(MeshwrightCodegen OBJECT ${codegen_sources})
add_dependencies(MeshwrightCodegen MeshwrightPassHeaders)
target_link_libraries(MeshwrightCodegen PUBLIC MeshwrightDialects LlvmCodegen)
target_precompile_headers(MeshwrightCodegen PRIVATE
  ${PROJECT_SOURCE_DIR}/dialects/exec/Exec.h <llvm/IR/IRBuilder.h>
  <llvm/IR/Module.h>)

add_library(MeshwrightPasses STATIC ${sources})
add_dependencies(MeshwrightPasses MeshwrightPassHeaders)
target_link_libraries(MeshwrightPasses PUBLIC MeshwrightCodegen
  MeshwrightDialects MeshwrightProgram)
target_precompile_headers(MeshwrightPasses PRIVATE
  ${PROJECT_SOURCE_DIR}/dialects/comm/Comm.h
  ${PROJECT_SOURCE_DIR}/dialects/nn/Nn.h <mlir/Dialect/Func/IR/FuncOps.h>
  <mlir/IR/IRMapping.h> <mlir/Pass/Pass.h> <llvm/ADT/MapVector.h>
  <llvm/ADT/TypeSwitch.h> <llvm/Support/FormatVariadic.h> <map>)
meshwright_group_by_directory(MeshwrightCodegen)
meshwright_group_by_directory(MeshwrightPasses)
