#include "program/Validate.h"

#include "program/ValidateCall.h"
#include "program/ValidationContext.h"

#include <algorithm>
#include <array>
#include <variant>
#include <vector>

namespace meshwright::program {
namespace {

constexpr int64_t kMaxThreadsPerBlock = 1024;

/// The name of a launch in errors, indexed by its alternative of `Call`.
constexpr auto kLaunchKindNames = std::to_array<std::string_view>(
    {"kernel launch", "matmul launch", "grouped matmul launch",
     "attention launch", "collective launch", "exchange launch", "copy launch",
     "zero-fill launch"});
static_assert(kLaunchKindNames.size() == std::variant_size_v<Call>);

/// An inclusive range of integers.
struct ValueBounds {
  int64_t min = 0, max = 0;
};

/// Returns the minimum and maximum of `values`, or {0, 0} if it is empty.
ValueBounds getBounds(const std::vector<int64_t> &values) {
  if (values.empty())
    return {};
  auto [min, max] = std::ranges::minmax(values);
  return {min, max};
}

/// Validates one `RankProgram` for all of its ranks and micro-batches. Launches
/// are checked against the bounds of each `RankDependentInt` over the ranks, so
/// their cost does not grow with the rank count.
class RankProgramValidator {
public:
  RankProgramValidator(const ValidationContext &programContext,
                       const Program &program, const RankProgram &rankProgram)
      : programContext(programContext), program(program),
        rankProgram(rankProgram) {}

  /// Each phase indexes only with values that earlier phases have checked.
  void validateAll() {
    validateArenas();
    for (const RankValueTable &valueTable : rankProgram.valueTables) {
      validateValueTable(valueTable, rankBounds.size());
      rankBounds.push_back(getBounds(valueTable.byRank));
    }
    for (const TensorShardBinding &binding : rankProgram.shardBindings)
      validateShardBinding(binding);
    for (const Fragment &fragment : rankProgram.fragments) {
      bool followsMatmul = false;
      for (const Launch &launch : fragment.launches) {
        validateLaunch(launch, followsMatmul);
        followsMatmul = std::holds_alternative<Matmul>(launch.call);
      }
    }
    for (const std::vector<Task> *section : rankProgram.getSections())
      for (const Task &task : *section)
        validateTask(task);
  }

private:
  int64_t getArenaBytes(MemorySpace space) const {
    return space == MemorySpace::Device ? rankProgram.deviceArenaBytes
                                        : rankProgram.hostArenaBytes;
  }

  ValidationContext getLaunchContext(const Launch &launch) const {
    return programContext.withEntity(kLaunchKindNames[launch.call.index()],
                                     program.launchLabels[launch.labelIndex]);
  }

  /// Returns the bounds of `value` over all ranks, for `microBatch`. `value`
  /// must have passed `validateRankDependentInt`.
  ValueBounds getBoundsOverRanks(RankDependentInt value,
                                 int32_t microBatch) const {
    if (value.tableIndex < 0)
      return {value.constant, value.constant};
    const std::vector<int64_t> &byMicroBatch =
        rankProgram.valueTables[value.tableIndex].byMicroBatch;
    int64_t base =
        value.constant + (byMicroBatch.empty() ? 0 : byMicroBatch[microBatch]);
    return {base + rankBounds[value.tableIndex].min,
            base + rankBounds[value.tableIndex].max};
  }

  void validateArenas() const {
    programContext.requireInRange(rankProgram.deviceArenaBytes, 0, kMaxSize,
                                  "the size of the device arena");
    programContext.requireInRange(rankProgram.deviceStateBytes, 0,
                                  rankProgram.deviceArenaBytes,
                                  "the size of the state");
    programContext.requireInRange(rankProgram.hostArenaBytes, 0, kMaxSize,
                                  "the size of the host arena");
    for (auto [space, offset, byteCount] : rankProgram.accumulators) {
      int64_t limit = space == MemorySpace::Host ? rankProgram.hostArenaBytes
                                                 : rankProgram.deviceStateBytes;
      programContext.requireInRange(byteCount, 0, limit,
                                    "the size of an accumulator");
      programContext.requireInRange(offset, 0, limit - byteCount,
                                    "the arena offset of an accumulator");
    }
    constexpr int64_t kMetricsBytes =
        kMetricsRingSize * int64_t{sizeof(Report)};
    programContext.requireInRange(
        rankProgram.metricsOffset, 0,
        rankProgram.deviceArenaBytes - kMetricsBytes,
        "the arena offset of the {}-byte metrics buffer", kMetricsBytes);
  }

  void validateValueTable(const RankValueTable &valueTable,
                          size_t tableIndex) const {
    auto validateEntries = [&](const std::vector<int64_t> &entries,
                               size_t expectedCount, std::string_view axis) {
      programContext.require(
          entries.empty() || entries.size() == expectedCount,
          "value table {} has {} per-{} entries, expected 0 or {}", tableIndex,
          entries.size(), axis, expectedCount);
      for (int64_t entry : entries)
        programContext.requireInRange(entry, -kMaxSize, kMaxSize,
                                      "a per-{} entry of value table {}", axis,
                                      tableIndex);
    };
    validateEntries(valueTable.byRank, rankProgram.ranks.size(), "rank");
    validateEntries(valueTable.byMicroBatch, program.microBatchCount,
                    "micro-batch");
  }

  /// Checks that `RankProgram::resolveValue` can evaluate `value` without an
  /// out-of-bounds access or an overflow.
  void validateRankDependentInt(const ValidationContext &context,
                                RankDependentInt value) const {
    if (value.tableIndex < 0)
      return;
    context.requireIndex(value.tableIndex, rankProgram.valueTables,
                         "the value table index of a rank-dependent integer");
    context.requireInRange(value.constant, -kMaxSize, kMaxSize,
                           "the constant term of a rank-dependent integer");
  }

  void validateShardBinding(const TensorShardBinding &binding) const {
    programContext.requireIndex(binding.tensorIndex, program.tensors,
                                "the tensor index of a shard");
    const Tensor &tensor = program.tensors[binding.tensorIndex];
    ValidationContext context =
        programContext.withEntity("shard of tensor", tensor.name);
    context.requireInRange(binding.firstMicroBatch, 0, program.microBatchCount,
                           "the first micro-batch");
    context.requireInRange(binding.microBatchCount, 0,
                           program.microBatchCount - binding.firstMicroBatch,
                           "the micro-batch count");
    for (RankDependentInt value :
         {binding.begin, binding.end, binding.offset, binding.replicaIndex})
      validateRankDependentInt(context, value);

    std::vector<int64_t> sizes, extents;
    for (const FactorRange &factor : binding.factors) {
      validateRankDependentInt(context, factor.offset);
      sizes.push_back(factor.size);
      extents.push_back(factor.extent);
    }
    int64_t elementCount =
        context.requireProduct(tensor.shape, "the dimensions");
    context.require(
        context.requireProduct(sizes, "the factor sizes") == elementCount,
        "the factor sizes are {}, expected a product of {} for shape {}", sizes,
        elementCount, tensor.shape);
    int64_t regionElementCount =
        context.requireProduct(extents, "the factor extents");
    for (size_t rankIndex = 0; rankIndex < rankProgram.ranks.size();
         ++rankIndex)
      for (int32_t i = 0; i < binding.microBatchCount; ++i)
        validateShardBounds(context, binding, regionElementCount, rankIndex,
                            binding.firstMicroBatch + i);
  }

  /// Checks that the shard of `binding` on one rank and for one micro-batch is
  /// within its tensor and its arena.
  void validateShardBounds(const ValidationContext &context,
                           const TensorShardBinding &binding,
                           int64_t regionElementCount, size_t rankIndex,
                           int32_t microBatch) const {
    auto resolveOnRank = [&](RankDependentInt value) {
      return rankProgram.resolveValue(value, rankIndex, microBatch);
    };
    int64_t begin = resolveOnRank(binding.begin);
    int64_t end = resolveOnRank(binding.end);
    if (begin == end)
      return;
    int32_t rank = rankProgram.ranks[rankIndex];
    context.require(0 <= begin && begin < end && end <= regionElementCount,
                    "the element range on rank {} is [{}, {}), expected a "
                    "subrange of [0, {})",
                    rank, begin, end, regionElementCount);
    for (size_t index = 0; index < binding.factors.size(); ++index) {
      const FactorRange &factor = binding.factors[index];
      context.requireInRange(resolveOnRank(factor.offset), 0,
                             factor.size - factor.extent,
                             "the offset of factor {} on rank {}", index, rank);
    }
    int64_t shardBytes =
        (end - begin) *
        getElementByteWidth(program.tensors[binding.tensorIndex].type);
    context.requireInRange(resolveOnRank(binding.offset), 0,
                           getArenaBytes(binding.space) - shardBytes,
                           "the arena offset on rank {}", rank);
  }

  /// Checks the properties of `launch` that do not depend on a task.
  void validateLaunch(const Launch &launch, bool followsMatmul) const {
    programContext.requireIndex(launch.labelIndex, program.launchLabels,
                                "the label index of a launch");
    ValidationContext context = getLaunchContext(launch);
    for (size_t index = 0; index < launch.operands.size(); ++index) {
      const Operand &operand = launch.operands[index];
      validateRankDependentInt(context, operand.offset);
      context.requireInRange(operand.byteCount, 0, kMaxSize,
                             "the byte count of operand {}", index);
    }
    for (RankDependentInt argument : getIntegerArguments(launch.call))
      validateRankDependentInt(context, argument);
    if (const auto *call = std::get_if<KernelCall>(&launch.call)) {
      context.requireIndex(call->kernelIndex, program.kernels,
                           "the kernel index");
      const Kernel &kernel = program.kernels[call->kernelIndex];
      context.require(followsMatmul || !kernel.fusedGemm,
                      "the previous launch is not a matmul, expected one "
                      "because kernel '{}' has a fused GEMM",
                      kernel.name);
    }
    validateCall(context, launch, program.device);
  }

  /// Checks the addresses, process groups and peers that the launches of
  /// `task` resolve to.
  void validateTask(const Task &task) {
    programContext.requireIndex(task.fragmentIndex, rankProgram.fragments,
                                "the fragment index of a task");
    const Fragment &fragment = rankProgram.fragments[task.fragmentIndex];
    ValidationContext taskContext =
        programContext.withEntity("task of fragment", fragment.name);
    taskContext.requireInRange(task.microBatch, 0, program.microBatchCount - 1,
                               "the micro-batch");
    for (size_t index = 0; index < task.frameOffsets.size(); ++index)
      taskContext.requireInRange(task.frameOffsets[index], -kMaxSize, kMaxSize,
                                 "the offset of frame {}", index);
    launchCount += std::ssize(fragment.launches);
    taskContext.requireInRange(launchCount, 0, kMaxLaunchesPerRank,
                               "the rank's launch count up to this task");

    for (const Launch &launch : fragment.launches) {
      ValidationContext context = getLaunchContext(launch);
      auto requireLessThan = [&](RankDependentInt value, int64_t limit,
                                 std::string_view name) {
        ValueBounds bounds = getBoundsOverRanks(value, task.microBatch);
        for (int64_t bound : {bounds.min, bounds.max})
          context.requireInRange(bound, 0, limit - 1, "{}", name);
      };
      for (size_t index = 0; index < launch.operands.size(); ++index)
        validateOperandAddress(context, launch.operands[index], index, task);
      if (const auto *call = std::get_if<Collective>(&launch.call))
        requireLessThan(call->groupIndex, std::ssize(program.processGroups),
                        "the process group index");
      if (const auto *call = std::get_if<Exchange>(&launch.call))
        for (RankDependentInt peer : call->peers)
          requireLessThan(peer, program.rankCount, "a peer rank");
    }
  }

  /// Checks that `operand` is within its arena in `task`, on every rank.
  void validateOperandAddress(const ValidationContext &context,
                              const Operand &operand, size_t operandIndex,
                              const Task &task) const {
    context.require(
        operand.frameIndex < std::ssize(task.frameOffsets),
        "the frame index of operand {} is {}, expected less than {}",
        operandIndex, operand.frameIndex, task.frameOffsets.size());
    // A constant offset is unbounded, so adding `frameOffset` to it could
    // overflow. Subtract `frameOffset` from the limits instead.
    int64_t frameOffset =
        operand.frameIndex < 0 ? 0 : task.frameOffsets[operand.frameIndex];
    int64_t minOffset = -frameOffset;
    int64_t maxOffset =
        getArenaBytes(operand.space) - operand.byteCount - frameOffset;
    ValueBounds offset = getBoundsOverRanks(operand.offset, task.microBatch);
    if (offset.min < minOffset || offset.max > maxOffset)
      context.throwError(
          "the offset of operand {} is {}, expected {} to {} for {} bytes in "
          "an arena of {} bytes",
          operandIndex, offset.min < minOffset ? offset.min : offset.max,
          minOffset, maxOffset, operand.byteCount,
          getArenaBytes(operand.space));
  }

  const ValidationContext &programContext;
  const Program &program;
  const RankProgram &rankProgram;
  /// The bounds of `byRank` in each of `rankProgram.valueTables`.
  std::vector<ValueBounds> rankBounds;
  /// The number of launches in the tasks validated so far.
  int64_t launchCount = 0;
};

void validateTensor(const ValidationContext &context, const Tensor &tensor) {
  context.require(!isFp8(tensor.type),
                  "the element type is FP8, expected any other type");
  context.requireProduct(tensor.shape, "the dimensions");
  if (tensor.indexLimit)
    context.require(*tensor.indexLimit >= 0,
                    "the index limit is {}, expected at least 0",
                    *tensor.indexLimit);
  context.requireInRange(tensor.labelShift.value_or(0), 0, 1,
                         "the label shift");
}

void validateKernel(const ValidationContext &context, const Kernel &kernel,
                    Device programDevice) {
  context.requireIndex(kernel.entryOffset, kernel.code,
                       "the entry point offset");
  bool isHostKernel = kernel.device == Device::Cpu;
  context.require(isHostKernel || programDevice == Device::Cuda,
                  "the device is cuda, expected cpu in a CPU program");
  context.requireInRange(kernel.blockCount, 0,
                         isHostKernel ? kMaxSize : INT32_MAX,
                         "the block count");
  context.requireInRange(kernel.threadsPerBlock, 1, kMaxThreadsPerBlock,
                         "the thread count per block");
  if (!kernel.fusedGemm)
    return;
  const FusedGemmKernel &gemm = *kernel.fusedGemm;
  context.require(!isHostKernel,
                  "the device is cpu, expected cuda for a fused GEMM");
  context.requireInRange(gemm.maxClusterCount, 1, INT32_MAX,
                         "the fused GEMM's cluster count");
  context.requireInRange(gemm.threadsPerBlock, 1, kMaxThreadsPerBlock,
                         "the fused GEMM's thread count per block");
  context.requireInRange(gemm.sharedMemoryBytes, 0, INT32_MAX,
                         "the fused GEMM's shared memory size");
}

/// Requires `ranks`, which errors call `name`, to be a non-empty list of
/// distinct values in [0, rankCount).
void validateRankList(const ValidationContext &context,
                      std::vector<int32_t> ranks, int32_t rankCount,
                      std::string_view name) {
  context.require(!ranks.empty(), "{} is empty, expected at least 1 rank",
                  name);
  std::ranges::sort(ranks);
  for (int32_t rank : {ranks.front(), ranks.back()})
    context.requireInRange(rank, 0, rankCount - 1, "a rank in {}", name);
  auto duplicate = std::ranges::adjacent_find(ranks);
  if (duplicate != ranks.end())
    context.throwError("rank {} occurs {} times in {}, expected once",
                       *duplicate, std::ranges::count(ranks, *duplicate), name);
}

/// Requires every rank to belong to exactly one rank program.
void validateRankPartition(const ValidationContext &context,
                           const Program &program) {
  std::vector<int32_t> allRanks;
  for (size_t index = 0; index < program.rankPrograms.size(); ++index) {
    const std::vector<int32_t> &ranks = program.rankPrograms[index].ranks;
    context.require(!ranks.empty(),
                    "rank program {} has 0 ranks, expected at least 1", index);
    allRanks.append_range(ranks);
  }
  validateRankList(context, allRanks, program.rankCount,
                   "the list of rank programs");
  context.require(std::ssize(allRanks) == program.rankCount,
                  "the rank programs cover {} ranks, expected {}",
                  allRanks.size(), program.rankCount);
}

} // namespace

void validateTokenPacking(const TokenPacking &packing,
                          std::string_view location) {
  ValidationContext context{location};
  context.require(
      packing.size.isValid(),
      "there are {} packed rows of {} slots and {} labels, expected "
      "1 to 2^30 slots and no more labels",
      packing.size.rowCount, packing.size.rowLength, packing.size.labelCount);
  context.requireInRange(packing.partCount, 1,
                         int64_t{kMaxRanks} * kMaxMicroBatches,
                         "the number of parts of a packed batch");
  context.requireInRange(packing.labelShift, 0, kMaxSize, "the label shift");
}

void validateProgram(const Program &program, std::string_view location) {
  ValidationContext context{location};
  context.requireInRange(program.rankCount, 1, kMaxRanks, "the rank count");
  context.requireInRange(program.microBatchCount, 1, kMaxMicroBatches,
                         "the micro-batch count");
  context.requireInRange(program.hostIsaLevel, 1, 4, "the x86-64 level");
  if (program.packing)
    validateTokenPacking(*program.packing, location);
  for (const Tensor &tensor : program.tensors)
    validateTensor(context.withEntity("tensor", tensor.name), tensor);
  for (const Kernel &kernel : program.kernels)
    validateKernel(context.withEntity("kernel", kernel.name), kernel,
                   program.device);
  for (const std::vector<int32_t> &group : program.processGroups)
    validateRankList(context, group, program.rankCount, "a process group");
  validateRankPartition(context, program);
  for (const RankProgram &rankProgram : program.rankPrograms)
    RankProgramValidator(context, program, rankProgram).validateAll();
}

} // namespace meshwright::program
