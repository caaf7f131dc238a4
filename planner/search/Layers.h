// Detects consecutive identical layers and erases all but the first, so that
// the cost of analyzing a model does not grow with its depth.
//
//   embed, h.0, h.1, h.2, head  ->  groups {embed}, {h.0, h.1, h.2}, {head}

#ifndef MESHWRIGHT_PLANNER_SEARCH_LAYERS_H
#define MESHWRIGHT_PLANNER_SEARCH_LAYERS_H

#include "passes/analysis/StepFunction.h"

#include "llvm/ADT/SetVector.h"

namespace meshwright::planner {

/// Describes how the layers of a deduplicated model repeat in the full model.
struct LayerStructure {
  /// A run of identical layers, one other scope, or the ops between two scopes.
  struct Group {
    /// Scope names. Only the ops of the first layer remain in the IR. The name
    /// is empty for ops outside any scope.
    std::vector<std::string> layers;
    /// The suffixes of the direct child scopes of a layer, such as ".mlp".
    std::vector<std::string> childScopes;
    /// The half-open range of the group's indices in `sections`.
    size_t firstSection = 0, endSection = 0;

    size_t getSectionCount() const { return endSection - firstSection; }
  };
  /// Consecutive ops of a group that pipeline partitioning never separates.
  struct Section {
    size_t group = 0;
    /// The cost that pipeline partitioning balances; see `estimateFlops`.
    double flops = 0;
    /// Whether a pipeline stage may begin with this section.
    bool isStageBoundary = false;
    /// The number of elements that such a stage would receive.
    double boundaryElementCount = 0;
  };

  std::vector<Group> groups;
  std::vector<Section> sections;
  /// The number of elements in weights that more than one group uses.
  double tiedElementCount = 0;
};

/// A `LayerStructure` with references into the deduplicated IR.
struct DeduplicatedLayers : LayerStructure {
  const Group &getGroup(mlir::Operation *op) const {
    return groups[sections[sectionByOp.lookup(op)].group];
  }

  /// An op that computes no activation belongs to the section of its first
  /// user.
  llvm::DenseMap<mlir::Operation *, size_t> sectionByOp;
  /// Pairs of a layer's output, and the layer input that the output replaces in
  /// the next repetition.
  llvm::SetVector<std::pair<mlir::Value, mlir::Value>> loopCarriedValues;
};

/// Returns the prefix of `name` through its first numeric component, such as
/// "h.3" for "h.3.mlp", or an empty string if there is no such component.
llvm::StringRef getLayerPrefix(llvm::StringRef name);

/// Erases from `step` all but the first layer of each run of identical layers.
DeduplicatedLayers deduplicateLayers(mlir::Block &step);

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_SEARCH_LAYERS_H
