// The input of the search: the model's forward pass with deduplicated layers,
// and the meshes and placements that the user has fixed.

#ifndef MESHWRIGHT_PLANNER_SEARCH_MODEL_H
#define MESHWRIGHT_PLANNER_SEARCH_MODEL_H

#include "passes/import/Inline.h"
#include "passes/strategy/Settings.h"
#include "planner/search/Layers.h"

namespace meshwright::planner {

/// The device mesh of one pipeline stage, and the roles of its axes.
struct StageMesh {
  std::vector<std::string> axisNames;
  Shape shape;
  /// The indices of the data-parallel axis and the tensor-parallel axis.
  std::optional<size_t> dataAxis, tensorAxis;

  int64_t getAxisSize(std::optional<size_t> axis) const {
    return axis ? shape[*axis] : 1;
  }
  /// Returns the difference between the ranks of neighbors along `axis`.
  int64_t getStride(std::optional<size_t> axis) const {
    return axis ? llvm::product_of(ArrayRef(shape).drop_front(*axis + 1)) : 1;
  }
};

/// The forward pass after inlining, op expansion and mixed precision, with one
/// layer of each run of identical layers.
class Model {
public:
  /// Throws `InputError`.
  Model(mlir::MLIRContext &context, const CompileRequest &request);

  /// Returns the names by which "place" rules match `value`: one for each layer
  /// that `value` represents, or none if it is unnamed.
  std::vector<std::string> getValueNames(mlir::Value value) const;
  /// Returns `valueNames` without `excludedNames`.
  std::vector<std::string>
  getNamesExcept(ArrayRef<std::string> excludedNames) const;
  /// If the user fixed the placement of `value` on the tensor-parallel axis,
  /// returns the sharded dimension, or -1 if it is not sharded.
  std::optional<int64_t> getFixedShardDim(mlir::Value value) const;
  /// Returns the dimension of `value` that derives from the batch, or -1.
  int64_t getBatchDim(mlir::Value value) const {
    return batchDims.lookup_or(value, -1);
  }

  Settings settings;
  mlir::Block *step = nullptr;
  DeduplicatedLayers layers;
  /// These names and counts describe the model before deduplication.
  std::vector<std::string> valueNames, scopeNames, batchedInputNames;
  int64_t batchSize = 1, opCount = 0;
  double trainableElementCount = 0;

  /// The first mesh that the model or the strategy defines, if any.
  std::optional<StageMesh> fixedMesh;
  int64_t fixedMeshCount = 0;
  /// Whether the user has placed any value, and has sharded an input's batch.
  bool hasPlacements = false, hasShardedInput = false;

private:
  void readMeshes(mlir::ModuleOp sourceModule, const InlinedModel &model);
  /// Stores `name`, and what the strategy says about it, in attributes of the
  /// op that defines `value`, where they survive the later passes.
  void tagNamedValue(llvm::StringRef name, mlir::Value value);
  void propagateBatchDims();

  mlir::OwningOpRef<mlir::ModuleOp> module;
  llvm::DenseMap<mlir::Value, int64_t> batchDims;
};

/// Returns the sharding rule of `op`. For an annotation, returns the rule of an
/// element-wise op.
nn::ShardingRule getShardingRule(mlir::Operation *op);

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_SEARCH_MODEL_H
