// The comm dialect: collectives and point-to-point transfers.

#ifndef MESHWRIGHT_DIALECTS_COMM_COMM_H
#define MESHWRIGHT_DIALECTS_COMM_COMM_H

#include "dialects/dist/Dist.h"

#include "mlir/IR/Builders.h"

namespace mlir::OpTrait {
/// Marks the ops that have the attributes `axes` and `ranks`.
template <typename Op>
struct Collective : TraitBase<Op, Collective> {};
} // namespace mlir::OpTrait

#include "dialects/comm/CommDialect.h.inc"
#define GET_OP_CLASSES
#include "dialects/comm/CommOps.h.inc"

namespace meshwright::comm {

inline bool isCollective(mlir::Operation *op) {
  return op->hasTrait<mlir::OpTrait::Collective>();
}

/// Returns the mesh axes that the process groups of `collective` span.
dist::Axes getMeshAxes(mlir::Operation *collective);

/// Creates a collective along `axes` that converts `input` to `layout`.
template <typename Op>
mlir::Value createCollective(mlir::OpBuilder &builder, mlir::Location location,
                             mlir::Value input, const dist::Layout &layout,
                             ArrayRef<dist::Axis> axes) {
  SmallVector<llvm::StringRef> axisNames;
  for (dist::Axis axis : axes)
    axisNames.push_back(layout.mesh->getDisplayName(axis));
  return Op::create(builder, location,
                    dist::getTensorType(layout, dist::getScalarType(input)),
                    input, builder.getStrArrayAttr(axisNames), nullptr);
}

} // namespace meshwright::comm

#endif // MESHWRIGHT_DIALECTS_COMM_COMM_H
