// The buffers and collectives of one `exec.bucket`, on one class of ranks.

#ifndef MESHWRIGHT_PASSES_OPTIMIZER_BUCKETSTORAGE_H
#define MESHWRIGHT_PASSES_OPTIMIZER_BUCKETSTORAGE_H

#include "dialects/exec/Fp8.h"
#include "passes/lower/ProcessGroup.h"
#include "passes/strategy/Settings.h"

namespace meshwright {

/// ZeRO shards a bucket's flat array evenly along one mesh axis, whatever the
/// shapes of its members. A rank stores its shard of the master weights and of
/// the optimizer state, which are on the host under offload, and of the compute
/// weights. Without ZeRO, the shard is the whole array.
class BucketStorage {
public:
  /// Creates the buffers. `rules` are the bucket's element-wise rule, or a
  /// per-tensor rule for each member, or empty.
  BucketStorage(exec::BucketOp bucket, ArrayRef<exec::UpdateRuleOp> rules,
                RankClass &ranks, const Settings &settings);

  void initializeWeights(mlir::ValueRange values);
  void refreshComputeWeights();
  /// Returns the weights of all members, in the one type that is communicated.
  Array allGatherWeights();
  /// Returns the master weights if the device has all of them, and else null.
  Array readUnshardedMasterWeights();

  /// Replaces a member of a frozen bucket with `value` if `condition` is true.
  void assignWeight(size_t memberIndex, const Array &value,
                    const Array &condition);

  void zeroGradients();
  bool hasPendingGradient(size_t memberIndex) const {
    return static_cast<bool>(memberGradients[memberIndex]);
  }
  /// The gradient of the last member starts the bucket's reduction.
  void addGradient(size_t memberIndex, const Array &memberGradient);
  /// Completes the reduction after the last micro-batch.
  void finishGradients();
  /// Returns, on the device, the sum of squares of each block of the reduced
  /// gradient. Only one replica of a shard returns nonzero values.
  const Array &getBlockSquares() const { return blockSquares; }

  /// Emits the `exec.update` of the rank's shard, or an `exec.update_tensor`
  /// for each member.
  void emitUpdate();

private:
  void createStates();

  // TensorUpdate.cpp implements these.
  void createReplicatedStates();
  void emitTensorUpdates();
  /// Returns the unsharded value of each member, on the device, from the rank's
  /// `shard` of a flat array.
  SmallVector<Array> gatherMembers(const Array &shard);
  /// The inverse of `gatherMembers`.
  Array shardMembers(ArrayRef<Array> values);
  /// Gives the ranks along `axes` the same bits of `value`.
  Array synchronizeReplicas(const Array &value, ArrayRef<dist::Axis> axes);

  ProcessGroup getGroup(ArrayRef<dist::Axis> axes) const;
  /// Returns `values` at the members' offsets, and zeros in the gaps.
  SmallVector<exec::InsertedSlice> layOutMembers(ArrayRef<Array> values,
                                                 mlir::Type type);
  Array getLocalShard(const Array &unsharded) const;
  /// Moves a device array to the memory space of the optimizer state.
  Array moveToStateSpace(const Array &array) const;
  /// Returns the rank's shard of the sum of `localGradient` over `partialAxes`.
  Array reduceGradient(Array localGradient) const;
  void setReducedGradient(const Array &reducedGradient);
  /// Binds each member's part of `storage` to the tensor `prefix + label`.
  void bindMembers(mlir::Value storage, exec::Role role,
                   llvm::StringRef prefix = "");

  exec::BucketOp bucket;
  SmallVector<exec::UpdateRuleOp> rules;
  RankClass &ranks;
  exec::Builder &builder;
  const Settings &settings;
  const dist::Mesh &mesh;
  /// The axes along which the parameters are replicated: ZeRO's axis if it
  /// applies, and the others.
  dist::Axes zeroAxes, replicaAxes;
  /// In elements. `paddedSize` is `shardSize` times the number of shards.
  int64_t paddedSize = 0, shardSize = 0;
  bool isOnHost = false, reducesEachMicroBatch = true;
  mlir::Type gradientType;
  /// Null unless `computeWeights` are in FP8.
  exec::Fp8Slot fp8Slot;
  mlir::Value masterWeights, computeWeights, accumulator;
  SmallVector<mlir::Value, 2> states;
  /// For each member, the states of a per-tensor rule if they are not stored
  /// like the weights. Every rank has all of their elements.
  SmallVector<SmallVector<mlir::Value, 2>> replicatedStates;
  /// The gradients that wait for the other members' before their reduction.
  SmallVector<Array> memberGradients;
  size_t addedGradientCount = 0;
  Array gradient, blockSquares;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_OPTIMIZER_BUCKETSTORAGE_H
