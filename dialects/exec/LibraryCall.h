// The `LibraryCallOp` interface, and helpers for its implementations.

#ifndef MESHWRIGHT_DIALECTS_EXEC_LIBRARYCALL_H
#define MESHWRIGHT_DIALECTS_EXEC_LIBRARYCALL_H

#include "dialects/dist/Dist.h"
#include "dialects/exec/RankDependentInt.h"
#include "dialects/exec/StridedIndexMap.h"
#include "program/Program.h"

#include "dialects/exec/ExecEnums.h.inc"

namespace meshwright::exec {

/// Adds entries to the tables of the program that is being serialized.
class CallSerializer {
public:
  virtual ~CallSerializer() = default;

  virtual program::RankDependentInt
  convertNumber(const RankDependentInt &number) = 0;
  /// Returns the index in `Program::processGroups` of each rank's process group
  /// along `axes`.
  virtual program::RankDependentInt
  getGroupIndex(dist::MeshAttr mesh, mlir::DenseI32ArrayAttr axes) = 0;
  /// Whether f32 matmuls may round their operands to TF32.
  virtual bool allowsTf32() const = 0;
};

} // namespace meshwright::exec

#include "dialects/exec/ExecInterfaces.h.inc"

namespace meshwright::exec {

using MemoryEffectList =
    llvm::SmallVectorImpl<mlir::MemoryEffects::EffectInstance>;

/// Adds a write effect if `op` is inside a launch, or if it communicates: a
/// rank may not need the result of a collective, but its peers need its input.
void getLibraryCallEffects(mlir::Operation *op, MemoryEffectList &effects);

/// Whether `op` is a library call that exchanges data with other ranks.
bool isCommunication(mlir::Operation *op);

/// Whether `op` is a library call that performs matmuls.
bool isMatmulLike(mlir::Operation *op);

/// Returns the index map of the value at `position` (operands, then results) of
/// `call`, which must be inside an `exec.launch`.
const StridedIndexMap &getLaunchIndexMap(mlir::Operation *call,
                                         unsigned position);

/// Returns the element type of the tensor or buffer `value`.
program::ElementType getProgramElementType(mlir::Value value);

} // namespace meshwright::exec

#endif // MESHWRIGHT_DIALECTS_EXEC_LIBRARYCALL_H
