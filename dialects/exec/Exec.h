// The `exec` dialect, which represents the program of one rank: primitives on
// flat tensors before `--fuse`, and kernels and launches after it.

#ifndef MESHWRIGHT_DIALECTS_EXEC_EXEC_H
#define MESHWRIGHT_DIALECTS_EXEC_EXEC_H

#include "dialects/exec/LibraryCall.h"

#include "dialects/exec/ExecDialect.h.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/exec/ExecAttrs.h.inc"
#define GET_OP_CLASSES
#include "dialects/exec/ExecOps.h.inc"

namespace meshwright::exec {

/// Returns the element count of the flat tensor or buffer `value`.
inline int64_t getElementCount(mlir::Value value) {
  return mlir::cast<mlir::ShapedType>(value.getType()).getDimSize(0);
}

/// Returns the element type of `value`, or its type if it is a scalar.
mlir::Type getScalarType(mlir::Value value);
int64_t getByteWidth(mlir::Type elementType);
inline int64_t getSizeInBytes(mlir::Value value) {
  return getElementCount(value) * getByteWidth(getScalarType(value));
}
inline bool isHalf(mlir::Type type) { return type.isBF16() || type.isF16(); }
inline bool isFp8(mlir::Type type) {
  return mlir::isa<mlir::Float8E4M3FNType, mlir::Float8E5M2Type>(type);
}
/// Whether `type` is a storage type, whose values are computed in f32.
inline bool isNarrowFloat(mlir::Type type) {
  return isHalf(type) || isFp8(type);
}

/// Returns whether `value` is the floating-point constant +0.0.
bool isZero(mlir::Value value);

/// Returns the buffer access `indexMap + shift`. The constant term of `shift`
/// is folded into the offset of `indexMap`.
BufferAccessAttr createBufferAccess(mlir::MLIRContext *context,
                                    StridedIndexMap indexMap,
                                    RankDependentInt shift = {});
inline const StridedIndexMap &getIndexMap(BufferAccessAttr bufferAccess) {
  return bufferAccess.getIndexMap().getValue();
}
/// Returns the offset plus the shift of `bufferAccess`.
RankDependentInt getStartOffset(BufferAccessAttr bufferAccess);

/// A fused GEMM kernel stores one partial column reduction per warpgroup tile,
/// which has this many rows.
constexpr int64_t kWarpgroupTileRows = program::FusedGemmKernel::kTmaBoxSize;

program::ReductionKind toProgramEnum(Combiner value);
program::CollectiveKind toProgramEnum(CollectiveKind value);
program::Stream toProgramEnum(Stream value);
program::Role toProgramEnum(Role value);
Combiner toCombiner(program::ReductionKind reduction);

} // namespace meshwright::exec

#endif // MESHWRIGHT_DIALECTS_EXEC_EXEC_H
