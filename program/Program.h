// The compiled program: the data structures that the compiler writes and the
// runtime executes.
//
//   Program           tensors, kernels and process groups, shared by all ranks
//     RankProgram     one per class of ranks with the same ops and shapes
//       Fragment      a sequence of launches, such as a stage's forward pass
//         Launch      a kernel, library call or collective, with its operands
//       Task          one execution of a fragment, for one micro-batch
//
// All memory is planned at compile time: an operand is a byte range of one of
// its rank's arenas.

#ifndef MESHWRIGHT_PROGRAM_PROGRAM_H
#define MESHWRIGHT_PROGRAM_PROGRAM_H

#include "program/GpuTarget.h"
#include "program/Launch.h"
#include "program/Tensor.h"
#include "program/TokenPacking.h"

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace meshwright::program {

struct ArenaRange {
  MemorySpace space = MemorySpace::Device;
  int64_t offset = 0, byteCount = 0;
};

/// The code and memory layout of a class of ranks that have the same ops and
/// shapes. The arenas are zero-initialized.
struct RankProgram {
  static constexpr size_t kTaskListCount = 4;

  std::vector<int32_t> ranks;
  std::vector<RankValueTable> valueTables;
  /// The size of the arena in each memory space.
  int64_t deviceArenaBytes = 0, hostArenaBytes = 0;
  /// The prefix of the device arena that holds the weights, the optimizer
  /// state, the counters, the metrics and the accumulators. The rest holds
  /// inputs, constants and scratch memory.
  int64_t deviceStateBytes = 0;
  /// The sums of a program that `accumulates`. The host zeroes them before the
  /// first batch of each update.
  std::vector<ArenaRange> accumulators;
  /// Steps never write to the shards of inputs.
  std::vector<TensorShardBinding> shardBindings;
  /// The byte offset of the `Report` ring buffer in the device arena.
  int64_t metricsOffset = 0;

  std::vector<Fragment> fragments;
  /// Writes the initial values of weights, optimizer state and counters.
  std::vector<Task> initialize;
  /// Derives the compute copies of the weights from the master copies. All
  /// ranks run it after `initialize`, and after the host writes weights.
  std::vector<Task> refreshWeights;
  /// A step runs `gradients`, then `update`. A step of an evaluation program
  /// writes only the outputs, its `Report` and the step counter.
  std::vector<Task> gradients, update;

  /// Returns the task lists, in the order of `Section`.
  std::array<const std::vector<Task> *, kTaskListCount> getSections() const {
    return {&initialize, &refreshWeights, &gradients, &update};
  }

  /// Returns `value` as evaluated on `ranks[rankIndex]` for `microBatch`.
  int64_t resolveValue(RankDependentInt value, size_t rankIndex,
                       size_t microBatch = 0) const {
    if (value.tableIndex < 0)
      return value.constant;
    const auto &[byRank, byMicroBatch] = valueTables[value.tableIndex];
    return value.constant + (byRank.empty() ? 0 : byRank[rankIndex]) +
           (byMicroBatch.empty() ? 0 : byMicroBatch[microBatch]);
  }
};

struct Program {
  Device device = Device::Cpu;
  /// The x86-64 microarchitecture level, 1 to 4, that host kernels require.
  int32_t hostIsaLevel = 1;
  /// Each rank in [0, rankCount) belongs to exactly one of `rankPrograms`.
  int32_t rankCount = 1;
  int32_t microBatchCount = 1;
  bool isEvaluation = false;
  /// Whether `gradients` adds to the accumulators, and may run any number of
  /// times before `update` reduces and applies them.
  bool accumulates = false;
  /// Whether this evaluation program reads the weights in the arena of a
  /// training program that has the same `weightLayout`.
  bool sharesWeights = false;
  /// How the weights are sharded and bucketed. Only the compiler interprets it.
  std::string weightLayout;
  /// Set if the inputs are packed from a padded batch.
  std::optional<TokenPacking> packing;
  /// The named scalar results of a training program.
  std::vector<std::string> scalarOutputNames;
  /// Whether library calls must be bitwise reproducible, which excludes
  /// autotuning and algorithms that accumulate with atomics.
  bool deterministic = false;
  /// Whether any value is rounded to half precision or TF32.
  bool reducedPrecision = false;
  GpuArchitecture gpuArchitecture = GpuArchitecture::Sm90;
  uint64_t seed = 0;
  /// The update count from which the scheduled learning rate is 0, if any.
  std::optional<int64_t> learningRateScheduleEnd;
  /// Compiler warnings, which rank 0 prints at start-up.
  std::vector<std::string> warnings;

  /// Gradients are listed in the order in which the backward pass completes
  /// them.
  std::vector<Tensor> tensors;
  /// The names of model inputs that no op reads. They are not in `tensors`.
  std::vector<std::string> unusedInputs;
  /// Unset if the model does not declare which weights are tied.
  std::optional<std::vector<WeightAlias>> aliases;
  std::vector<IndexCheck> indexChecks;
  /// The member ranks of each process group.
  std::vector<std::vector<int32_t>> processGroups;
  std::vector<Kernel> kernels;
  /// Names of launches for traces and errors: "nn.linear model.mlir:14:8".
  std::vector<std::string> launchLabels;
  std::vector<RankProgram> rankPrograms;
};

} // namespace meshwright::program

#endif // MESHWRIGHT_PROGRAM_PROGRAM_H
