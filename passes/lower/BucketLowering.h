// Lowers the parameters of one bucket, and their updates, to `exec.bucket` and
// the ops that use it.

#ifndef MESHWRIGHT_PASSES_LOWER_BUCKETLOWERING_H
#define MESHWRIGHT_PASSES_LOWER_BUCKETLOWERING_H

#include "dialects/nn/Nn.h"
#include "passes/lower/Fp8Scales.h"

namespace meshwright {

/// Creates one `exec.update_rule` for each distinct optimizer setting.
class UpdateRuleTable {
public:
  UpdateRuleTable(mlir::ModuleOp module, exec::Target target)
      : symbols(module), target(target) {}

  mlir::FlatSymbolRefAttr getOrCreateRule(nn::UpdateOp update);

private:
  mlir::SymbolTable symbols;
  exec::Target target;
  /// By the op's name, properties and update offset, and the shape of a
  /// per-tensor rule.
  llvm::DenseMap<std::tuple<mlir::OperationName, mlir::Attribute,
                            mlir::Attribute, mlir::Attribute>,
                 mlir::FlatSymbolRefAttr>
      rules;
};

class BucketLowering {
public:
  /// Creates the `exec.bucket` of `parameters`, in that order.
  BucketLowering(exec::Builder &builder, ArrayRef<nn::ParameterOp> parameters,
                 int64_t index, const Settings &settings,
                 const Fp8Scales &fp8Scales, UpdateRuleTable &rules);

  exec::BucketOp getOp() const { return bucket; }
  ArrayRef<nn::ParameterOp> getParameters() const { return parameters; }
  size_t getMemberIndex(nn::ParameterOp parameter) const {
    return memberIndices.at(parameter);
  }

  /// Emits `exec.read_weights`, unless its results are still held. Under ZeRO
  /// it communicates, so all ranks of a mesh must call this at the same point.
  void acquireWeights();
  /// Makes the next use of a weight read the bucket again.
  void releaseWeights() { heldWeights = nullptr; }
  /// Returns the rank's shard of `value`, which is `parameter` or a cast of it.
  /// It is in FP8 if the bucket stores what the users of `value` read.
  exec::Array getWeight(nn::ParameterOp parameter, mlir::Value value);

private:
  exec::Builder &builder;
  SmallVector<nn::ParameterOp> parameters;
  llvm::DenseMap<mlir::Operation *, size_t> memberIndices;
  exec::BucketOp bucket;
  exec::ReadWeightsOp heldWeights;
};

/// Maps each `nn.parameter` to its bucket.
using BucketMap = llvm::DenseMap<mlir::Operation *, BucketLowering *>;

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_LOWER_BUCKETLOWERING_H
