// Lowers the ops of the forward and backward passes to exec primitives.

#ifndef MESHWRIGHT_PASSES_LOWER_OPLOWERING_H
#define MESHWRIGHT_PASSES_LOWER_OPLOWERING_H

#include "passes/lower/HorizontalFusion.h"
#include "passes/lower/LayoutChanges.h"
#include "passes/lower/StepStatistics.h"

namespace meshwright {

class OpLowering : public nn::Emitter {
public:
  OpLowering(RankClass &ranks, const Settings &settings,
             StepStatistics &statistics, const Fp8Scales &fp8Scales,
             const BucketMap &buckets, SendRecvPlanCache &sendRecvPlans)
      : ranks(ranks), builder(ranks.builder), settings(settings),
        statistics(statistics), fp8Scales(fp8Scales), buckets(buckets),
        sendRecvPlans(sendRecvPlans) {}

  void lower(const HorizontalFusionGroup &group);
  Array emitInitialValue(nn::ParameterOp parameter);

  /// Runs `body`, and then forgets the values that it lowered.
  void runInScope(llvm::function_ref<void()> body);
  /// Makes the next use of each parameter read it from its bucket again.
  void invalidateWeights();

  exec::Builder &getBuilder() override { return builder; }
  Array getLocalArray(mlir::Value value) override;
  Shape getLocalShape(mlir::Value value) override {
    return ranks.getLocalShape(dist::getLayout(value));
  }
  Array emitGlobalIndices(ArrayRef<nn::TensorDim> dims,
                          mlir::Type type) override;
  Array emitLocalIndices(nn::TensorDim dim, const Array &indices) override;
  Array emitRandomBits(exec::Function bits, const Array &positions,
                       uint64_t stream) override;
  void emitIndexCheck(const Array &isValid, int64_t checkId) override {
    statistics.addIndexCheck(isValid, checkId);
  }
  exec::Fp8Slot getFp8Slot(int64_t index) override {
    return fp8Scales.getSlot(index);
  }
  bool isGradientRequested(int32_t operandIndex) override {
    return llvm::is_contained(requestedOperands, operandIndex);
  }

private:
  void setArray(mlir::Value value, const Array &array);
  nn::Arrays lowerOp(mlir::Operation *op);
  Array getLayoutChangeOperand(mlir::Operation *op);
  void saveInFp8(mlir::Operation *op);
  Array lowerInput(nn::InputOp input);
  nn::Arrays lowerGradient(nn::GradientOp gradient);
  void aliasForwardOperands(mlir::Operation *recomputed);
  exec::RankDependentInt getStartOffset(const dist::Factor &factor,
                                        const dist::Mesh &mesh);

  RankClass &ranks;
  exec::Builder &builder;
  const Settings &settings;
  StepStatistics &statistics;
  const Fp8Scales &fp8Scales;
  const BucketMap &buckets;
  SendRecvPlanCache &sendRecvPlans;
  llvm::DenseMap<mlir::Value, Array> arrays;
  /// The values of an activation function, as computed from the FP8 copy of its
  /// input. `getLocalArray` prefers them while `readsSavedArrays`.
  llvm::DenseMap<mlir::Value, Array> savedArrays;
  bool readsSavedArrays = false;
  /// The previous entry of `arrays` for each assignment, which `runInScope`
  /// restores.
  std::vector<std::pair<mlir::Value, Array>> undoLog;
  std::vector<mlir::Value> weights;
  /// The operand indices of the gradient op that is being lowered.
  ArrayRef<int32_t> requestedOperands;
  /// The step index from which random numbers are derived.
  Array step;
};

/// Returns the parameter of which `value` is a cast or a view, or null.
nn::ParameterOp getSourceParameter(mlir::Value value);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_LOWER_OPLOWERING_H
