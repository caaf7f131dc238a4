// The dist dialect: meshes, annotations, and layouts in tensor types.

#ifndef MESHWRIGHT_DIALECTS_DIST_DIST_H
#define MESHWRIGHT_DIALECTS_DIST_DIST_H

#include "dialects/dist/Placement.h"

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "dialects/dist/DistDialect.h.inc"
#include "dialects/dist/DistEnums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/dist/DistAttrs.h.inc"
#define GET_OP_CLASSES
#include "dialects/dist/DistOps.h.inc"

namespace meshwright::dist {

/// The names of the module's `StrategyAttr` and `CompileOptionsAttr`.
constexpr llvm::StringLiteral kStrategyAttrName = "dist.strategy";
constexpr llvm::StringLiteral kOptionsAttrName = "dist.options";

/// Limits on the values in a strategy. Integers up to 2^53 are exact as JSON
/// numbers.
constexpr int64_t kMaxStrategyInteger = int64_t{1} << 53;
constexpr int64_t kMaxZeroStage = 3, kMaxZeroDim = 7;
constexpr int64_t kMaxNewtonSchulzSteps = 99;
constexpr int64_t kMaxPipelineStages = 1024, kMaxPipelineChunks = 64;
constexpr size_t kMaxGlobAlternatives = 1024;

/// Returns the layout in the type of `value`, which is null before completion.
LayoutAttr getLayoutAttr(mlir::Value value);
inline const Layout &getLayout(mlir::Value value) {
  return getLayoutAttr(value).getValue();
}
inline const Mesh &getDeviceMesh(mlir::Value value) {
  return *getLayout(value).mesh;
}

/// Returns the unsharded shape of `value`, even after partitioning.
Shape getGlobalShape(mlir::Value value);
mlir::Type getScalarType(mlir::Value value);

/// Returns the tensor type that has `layout` and its global shape.
mlir::RankedTensorType getTensorType(const Layout &layout,
                                     mlir::Type elementType);

/// Returns `value` if it has `layout`, and otherwise a new `dist.convert` of
/// it.
mlir::Value convertLayout(mlir::OpBuilder &builder, mlir::Location location,
                          mlir::Value value, const Layout &layout);

SmallVector<Placement> toPlacements(mlir::ArrayAttr placements);

/// Like the overload for a shape, but also checks the element type.
std::expected<void, std::string>
verifyPlacements(ArrayRef<Placement> placements, const Mesh &mesh,
                 mlir::RankedTensorType type);

/// Returns a mesh attribute. Empty `ranks` means consecutive ranks from 0.
MeshAttr buildMeshAttr(mlir::MLIRContext *context, llvm::StringRef name,
                       std::vector<std::string> axisNames, const Shape &shape,
                       std::vector<int64_t> ranks, int64_t microBatchCount = 1);

/// Checks that the operand and the result of `op` differ only in their layouts.
mlir::LogicalResult verifyLayoutChange(mlir::Operation *op);

} // namespace meshwright::dist

#endif // MESHWRIGHT_DIALECTS_DIST_DIST_H
