// Lowers the results that replace frozen parameters. The backward pass reads
// the old values, so the new ones wait in buffers until the batch has
// succeeded.

#ifndef MESHWRIGHT_PASSES_LOWER_ASSIGNMENTS_H
#define MESHWRIGHT_PASSES_LOWER_ASSIGNMENTS_H

#include "passes/lower/BucketLowering.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/MapVector.h"

namespace meshwright {

class Assignments {
public:
  /// Creates a buffer for each assignment among the results of `source`.
  Assignments(mlir::func::FuncOp source, exec::Builder &builder,
              int64_t microBatchCount);

  void beginStep();
  /// Adds one micro-batch's term of the new value of the parameter `name`.
  void addValue(mlir::StringAttr name, const exec::Array &value);
  /// Replaces the parameters if `condition` is true.
  void commit(const BucketMap &buckets, const exec::Array &condition);

private:
  struct Assignment {
    nn::ParameterOp parameter;
    mlir::Value buffer;
  };

  exec::Builder &builder;
  bool sumsMicroBatches;
  llvm::MapVector<mlir::StringAttr, Assignment> assignments;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_LOWER_ASSIGNMENTS_H
