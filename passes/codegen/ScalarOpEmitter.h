// Emits each `exec::Function` as LLVM instructions, on scalars or vectors.

#ifndef MESHWRIGHT_PASSES_CODEGEN_SCALAROPEMITTER_H
#define MESHWRIGHT_PASSES_CODEGEN_SCALAROPEMITTER_H

#include "dialects/exec/Exec.h"

#include "llvm/IR/IRBuilder.h"

namespace meshwright {

/// No operation is reassociated or contracted, so a value has the same bits in
/// every kernel that computes it. Half-precision values are represented as i16,
/// and FP8 values as i8.
class ScalarOpEmitter {
public:
  ScalarOpEmitter(llvm::IRBuilder<> &builder, bool onGpu)
      : b(builder), onGpu(onGpu) {}

  llvm::Type *getValueType(mlir::Type type) const;
  llvm::Value *getConstant(mlir::Type type, mlir::Attribute value);

  /// Scalar operands are splatted to the lane count of the vector operands.
  llvm::Value *emitFunction(exec::Function function,
                            ArrayRef<llvm::Value *> operands);
  llvm::Value *emitConversion(llvm::Value *x, mlir::Type from, mlir::Type to);

  llvm::Value *emitCombine(exec::Combiner combiner, llvm::Value *x,
                           llvm::Value *y);
  static llvm::Constant *getIdentity(exec::Combiner combiner, llvm::Type *type);
  /// Reduces the lanes of `vector` to a scalar, as a binary tree.
  llvm::Value *reduceLanes(exec::Combiner combiner, llvm::Value *vector);

  /// Returns random bits for `laneCount` (8 or 16) consecutive indices.
  /// `firstIndex` must be a multiple of 8.
  llvm::Value *emitVectorRandomBits(exec::Function bits,
                                    llvm::Value *firstIndex, unsigned laneCount,
                                    llvm::Value *step, llvm::Value *key);

  llvm::Value *createSplat(llvm::Value *x, unsigned laneCount);
  /// Returns 1 for a scalar.
  static unsigned getLaneCount(llvm::Value *x);

private:
  llvm::Value *emitIntegerFunction(exec::Function function,
                                   ArrayRef<llvm::Value *> x);
  llvm::Value *emitFloatFunction(exec::Function function,
                                 ArrayRef<llvm::Value *> x);
  llvm::Value *emitRandomBits(exec::Function bits, llvm::Value *index,
                              llvm::Value *step, llvm::Value *key);
  std::array<llvm::Value *, 4> emitPhilox(llvm::Value *counter,
                                          llvm::Value *step, llvm::Value *key);

  llvm::IRBuilder<> &b;
  bool onGpu;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_CODEGEN_SCALAROPEMITTER_H
