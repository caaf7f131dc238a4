// Assigns fusion roots, copies and buffer writes to fusion groups.
//
// The algorithm is greedy and online. Outputs arrive in program order, and each
// is appended to the oldest open group for which
//  1. the iteration spaces match,
//  2. fusion is profitable,
//  3. each input that the group itself produces is in registers at the index at
//     which the output reads it, and
//  4. the dependency graph of the open groups stays acyclic.
// If there is no such group, the output starts a new one. A group stays open
// until a library call needs one of its outputs, a matmul is launched, the
// fragment ends, or too many groups are open. Closing a group emits its launch,
// after the launches of its predecessors.

#ifndef MESHWRIGHT_PASSES_FUSION_FUSIONGROUPBUILDER_H
#define MESHWRIGHT_PASSES_FUSION_FUSIONGROUPBUILDER_H

#include "passes/fusion/FusionGroup.h"
#include "passes/fusion/LaunchWriter.h"

#include <deque>
#include <vector>

namespace meshwright {

class FusionGroupBuilder {
public:
  /// Closed groups are appended to `launches`.
  explicit FusionGroupBuilder(std::vector<PendingLaunch> &launches)
      : launches(launches) {}

  /// Returns the root of `value`, or null if `value` is not a root.
  FusionRoot *findRoot(mlir::Value value) const {
    return rootsByValue.lookup(value);
  }
  FusionRoot &addRoot(mlir::Value value);
  /// Returns `root.storage`, first allocating a new buffer if it is unset.
  const BufferSlice &getOrAllocateStorage(FusionRoot &root);
  /// Creates an `exec.buffer` with the size, element type and memory space of
  /// `value`.
  BufferSlice createBuffer(mlir::Value value);

  /// Records whether the results of `op` are in host memory. Must be called for
  /// all ops in program order.
  void recordMemorySpace(mlir::Operation *op);

  /// Adds an output that computes `root`: an inlinable op, a reduction or a
  /// scatter.
  void addDefinition(FusionRoot &root);
  /// Adds an output that copies `value` to `slice`, which is part of the
  /// storage of `destinationRoot`.
  void addCopy(mlir::Value value, const BufferSlice &slice,
               FusionRoot &destinationRoot);
  /// Adds an output that stores `value` to `slice`, ordered after all earlier
  /// reads and writes of `slice.buffer`.
  void addWrite(mlir::Value value, const BufferSlice &slice);
  /// Returns the open groups that copy or write to `buffer`.
  SmallVector<FusionGroup *, 1> getOpenWriters(mlir::Value buffer) const;

  /// Emits the launches of `groupsToClose`, each after its predecessors.
  void closeGroups(ArrayRef<FusionGroup *> groupsToClose);
  void closeAllGroups();
  /// Closes all groups and discards `temporaryRoots`, since the schedule may
  /// run a later fragment before the current one.
  void endFragment();

private:
  /// An output that has not been assigned to a group.
  struct OutputRequest {
    FusionOutput output;
    /// The iteration space of a kernel that computes only `output`.
    IterationSpace space;
    /// Whether other outputs may access the destination's buffer.
    bool overwritesBuffer = false;
  };
  using InputList = SmallVector<FusionInput>;

  /// These three functions walk the inlined expression of a value that is read
  /// at `indexMap`, and add the roots that they reach to `inputs`. They return
  /// null on success, or a value that must become a root because its source has
  /// no strided index map.
  mlir::Value collectInputs(mlir::Value value,
                            const exec::StridedIndexMap &indexMap,
                            InputList &inputs);
  mlir::Value collectOperandInputs(mlir::Operation *op,
                                   const exec::StridedIndexMap &indexMap,
                                   InputList &inputs);
  mlir::Value collectInputs(const OutputRequest &request,
                            const exec::StridedIndexMap &indexMap,
                            InputList &inputs);
  /// Appends `request.output` to an open or a new group, and returns that
  /// group.
  FusionGroup &addOutput(OutputRequest request);
  /// Returns the map from the iteration index of `group` to that of `request`,
  /// or `nullopt` if `group` cannot compute `request`.
  std::optional<exec::StridedIndexMap>
  matchIterationSpace(const OutputRequest &request,
                      const FusionGroup &group) const;
  /// Returns whether fusing `request` into `group` saves memory traffic, or the
  /// launch of a very small kernel.
  bool isFusionProfitable(const OutputRequest &request, const InputList &inputs,
                          const FusionGroup &group) const;
  /// Returns the open groups that must precede `group` if it computes
  /// `request`. Returns `nullopt` if that would create a cycle, or a dependency
  /// between different iterations of `group`.
  std::optional<SmallVector<FusionGroup *>>
  findPredecessors(const OutputRequest &request, const InputList &inputs,
                   FusionGroup &group) const;
  void appendToGroup(const OutputRequest &request, const InputList &inputs,
                     ArrayRef<FusionGroup *> predecessors, FusionGroup &group);

  std::vector<PendingLaunch> &launches;
  std::deque<FusionRoot> roots;
  std::deque<FusionGroup> groups;
  llvm::DenseMap<mlir::Value, FusionRoot *> rootsByValue;
  /// In order of creation.
  std::vector<FusionGroup *> openGroups;
  /// Values that became roots because `collectInputs` could not inline them.
  std::vector<mlir::Value> temporaryRoots;
  llvm::DenseSet<mlir::Value> hostValues;
  /// The index maps at which the current `collectInputs` has visited each
  /// value.
  llvm::DenseMap<mlir::Value, SmallVector<exec::StridedIndexMap, 1>>
      visitedIndexMaps;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_FUSION_FUSIONGROUPBUILDER_H
