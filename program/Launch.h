// The launches of a compiled program: kernels, library calls and collectives,
// and the fragments and tasks that order them.

#ifndef MESHWRIGHT_PROGRAM_LAUNCH_H
#define MESHWRIGHT_PROGRAM_LAUNCH_H

#include "program/Types.h"

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace meshwright::program {

/// The byte range that a launch may access through one pointer.
struct Operand {
  MemorySpace space = MemorySpace::Device;
  /// `offset` is relative to `Task::frameOffsets[frameIndex]`, or to the start
  /// of the arena if `frameIndex` is negative.
  int32_t frameIndex = -1;
  RankDependentInt offset;
  int64_t byteCount = 0;
  bool isRead = false;
  bool isWritten = false;
};

/// A GEMM with a fused epilogue, as PTX for sm_90a. The runtime may launch it
/// instead of a `Kernel` and the `Matmul` that immediately precedes that
/// kernel. Its parameters are the kernel's, followed by TMA tensor maps of `a`
/// and `b` with `kTmaBoxSize` x `kTmaBoxSize` boxes and 128-byte swizzling. Its
/// grid is 1 to `maxClusterCount` clusters of `kBlocksPerCluster` blocks.
struct FusedGemmKernel {
  static constexpr int32_t kTmaBoxSize = 64, kBlocksPerCluster = 2;

  std::string code;
  int32_t maxClusterCount = 1, threadsPerBlock = 1, sharedMemoryBytes = 0;
  /// Whether the GEMM output is also stored, to the launch's last operand.
  bool storesGemmOutput = false;
};

/// A generated kernel. A GPU kernel takes one pointer per operand, then one
/// int64 per scalar; it runs on `blockCount` blocks of `threadsPerBlock`
/// threads, with static shared memory. A host kernel is a `HostKernelFunction`.
struct Kernel {
  std::string name;
  Device device = Device::Cpu;
  /// PTX with an entry point called `name`, or position-independent x86-64 code
  /// that has no relocations and must be loaded with 64-byte alignment.
  std::string code;
  /// The byte offset of a host kernel's entry point in `code`.
  int64_t entryOffset = 0;
  int64_t blockCount = 1;
  int32_t threadsPerBlock = 1;
  /// If set, launches of this kernel also list the matmul's operands, so that
  /// their dependencies cover the fused GEMM.
  std::optional<FusedGemmKernel> fusedGemm;
};

/// Runs the blocks [beginBlock, endBlock) of a host kernel. Blocks are
/// independent, so results do not depend on their assignment to threads.
using HostKernelFunction = void (*)(void *const *operands,
                                    const int64_t *scalars, int64_t beginBlock,
                                    int64_t endBlock);

/// A call of `Program::kernels[kernelIndex]`.
struct KernelCall {
  int32_t kernelIndex = 0;
  std::vector<RankDependentInt> scalars;
};

/// The strides of a batch of matrices, in elements. Either `column` is 1 and
/// `row` is at least the column count, or `row` is 1 and `column` is at least
/// the row count. `batch` may be 0 to broadcast an input.
struct MatrixStrides {
  int64_t batch = 0, row = 0, column = 1;
};

/// Computes `c = a * b (+ bias) (+ c)` for `batchSize` pairs of an m x k and a
/// k x n matrix, accumulating in f32. All extents are positive, and `c.column`
/// is 1. The operands are a, b, c and, if `hasBias`, a vector of n elements of
/// `resultType`. On the CPU, all types are `F32`.
///
/// a and b have the same type, or both have FP8 types. The rows of a and the
/// columns of b are then contiguous and aligned to `kFp8Alignment` bytes, and
/// the last two operands are f32 scalars by which a and b are multiplied.
struct Matmul {
  static constexpr int64_t kFp8Alignment = 16;
  /// The error of fast accumulation grows with the length of the contraction.
  static constexpr int64_t kMaxFastAccumulationLength = 16384;

  int64_t batchSize = 1, m = 1, n = 1, k = 1;
  ElementType aType = ElementType::F32, bType = ElementType::F32;
  ElementType resultType = ElementType::F32;
  MatrixStrides a, b, c;
  bool hasBias = false;
  bool accumulate = false;
  bool allowTf32 = false;
  /// Lets Hopper's tensor cores sum all FP8 products with about 14 bits,
  /// instead of moving partial sums to f32 accumulators.
  bool allowFastAccumulation = false;

  size_t getOperandCount() const {
    return 3 + hasBias + 2 * size_t{isFp8(aType)};
  }
};

/// Multiplies each group of the rows of a [rowCount, k] by its own matrix. The
/// operands are a, b, the groups' ends and c, and all are dense. Group g has
/// the rows from `ends[g - 1]` to `ends[g]`, which are ascending I32 multiples
/// of `kRowAlignment` on a GPU. Rows after the last group are not accessed.
///
/// If a and b have FP8 types, two f32 scales follow as for `Matmul`, and k and
/// n are multiples of `Matmul::kFp8Alignment`. The contraction is then
/// contiguous: b is [n, groupCount, k] for `Rows`, and a and b are transposed
/// for `Contraction`.
struct GroupedMatmul {
  static constexpr int64_t kRowAlignment = 128;
  enum class Kind : uint8_t {
    /// b is [groupCount, k, n], and c is [rowCount, n].
    Rows,
    /// The same, but b is [groupCount, n, k].
    RowsByTransposed,
    /// b is [rowCount, n], and c is [groupCount, k, n]: the product of the
    /// transposed rows of a and the rows of b, or zero for an empty group.
    Contraction
  };

  Kind kind = Kind::Rows;
  int64_t groupCount = 1, rowCount = 1, k = 1, n = 1;
  /// All equal, or FP8 with a `BF16` result. On the CPU, they are `F32`.
  ElementType aType = ElementType::F32, bType = ElementType::F32,
              resultType = ElementType::F32;
  /// The expected number of rows in groups. Only the cost model reads it.
  int64_t meanRowCount = 1;
};

/// The strides of an attention operand in elements, each a multiple of 8. The
/// innermost dimension has stride 1.
struct AttentionStrides {
  int64_t batch = 0, head = 0, position = 0;
};

/// The operands of an `Attention` call that follow its masks, in order. The
/// forward pass has `Query` to `LogSumExp`. The backward pass has all nine, and
/// writes only the last three.
enum class AttentionOperand : uint8_t {
  Query,
  Key,
  Value,
  Output,
  /// Dense f32 [batchSize, headCount, queryLength]; its strides are ignored.
  LogSumExp,
  OutputGradient,
  QueryGradient,
  KeyGradient,
  ValueGradient,
};

/// Returns whether `operand` has the shape [batchSize, kvHeadCount, keyLength,
/// headDim]. The other operands, except `LogSumExp`, have the query's shape
/// [batchSize, headCount, queryLength, headDim].
constexpr bool hasKeyShape(AttentionOperand operand) {
  using enum AttentionOperand;
  return operand == Key || operand == Value || operand == KeyGradient ||
         operand == ValueGradient;
}

/// Fused half-precision attention, in CUDA programs only. The operands are
/// `getMaskCount()` masks (key ranges, bias, attention mask, keep mask), the
/// `AttentionOperand`s, and the bias gradient. The bias and the bit masks are
/// [batchSize, headCount, queryLength, keyLength], and their strides may be 0.
struct Attention {
  static constexpr int64_t kKeysPerMaskWord = 32;

  int64_t batchSize = 1, headCount = 1, kvHeadCount = 1, queryLength = 1,
          keyLength = 1, headDim = 8;
  ElementType type = ElementType::BF16;
  float scale = 1;
  /// Whether query i attends only to keys 0 to i.
  bool isCausal = false;
  bool isBackward = false;
  /// One entry per operand, including the masks.
  std::vector<AttentionStrides> strides;
  /// Whether there is an attention mask, which requires dropout.
  bool hasMask = false;
  /// If nonzero, there is a dropout keep mask, and both masks are
  /// packed into i32 words with one bit per key. `queryLength` and `keyLength`
  /// are then multiples of `kKeysPerMaskWord`, and each mask has fewer than
  /// 2^32 words.
  float dropoutProbability = 0;
  /// Excludes dropout. The i32 [batchSize, queryLength, 2] bounds of the
  /// keys [begin, end) that each query attends to, and `isCausal` is false.
  /// Both lengths are then multiples of `kKeysPerMaskWord`.
  bool hasKeyRanges = false;
  /// An estimate of the mean size of those ranges, for the cost model.
  int64_t meanKeyCount = 0;

  /// A score becomes `softCap * tanh(score / softCap)`, unless that is 0, plus
  /// the bias, which has the element type `type`. Both require key ranges or
  /// dropout, and a positive `scale`. The bias gradient is contiguous.
  float softCap = 0;
  bool hasBias = false, hasBiasGradient = false;

  bool modifiesScores() const { return softCap != 0 || hasBias; }
  size_t getMaskCount() const {
    return size_t{hasKeyRanges} + hasBias + hasMask + (dropoutProbability != 0);
  }

  /// Returns the index of `operand` in `Launch::operands` and in `strides`.
  size_t getOperandIndex(AttentionOperand operand) const {
    return getMaskCount() + std::to_underlying(operand);
  }

  /// Returns the number of operands, including the masks.
  size_t getOperandCount() const {
    return 1 + hasBiasGradient +
           getOperandIndex(isBackward ? AttentionOperand::ValueGradient
                                      : AttentionOperand::LogSumExp);
  }
};

enum class CollectiveKind : uint8_t { AllReduce, AllGather, ReduceScatter };
enum class ReductionKind : uint8_t { Sum, Max, Min };

/// A collective whose operands are the source and the result. Each operand's
/// `byteCount` is exact and nonzero. The two are disjoint, or in place as NCCL
/// defines it. Per-rank chunks are ordered as the ranks of the process group.
struct Collective {
  CollectiveKind kind = CollectiveKind::AllReduce;
  ReductionKind reduction = ReductionKind::Sum;
  ElementType type = ElementType::F32;
  /// An index into `Program::processGroups`.
  RankDependentInt groupIndex;
  /// Matching calls on different ranks have the same `channelId`. Only the
  /// deadlock check uses it; the runtime matches calls by their order.
  int64_t channelId = 0;
};

/// A group of sends and receives that progress concurrently. Operand i is sent
/// to rank `peers[i]` if it `isRead`, and received from that rank if it
/// `isWritten`. Messages are not empty, a rank is not its own peer, and there
/// is at most one message per peer and direction.
struct Exchange {
  std::vector<RankDependentInt> peers;
  ElementType type = ElementType::F32;
  /// See `Collective::channelId`.
  int64_t channelId = 0;
};

/// Copies operand 0 to operand 1. Each may be in either memory space.
struct Copy {};

/// Sets every byte of its single operand to zero.
struct ZeroFill {};

/// Streams allow launches to overlap. A launch runs after the earlier launches
/// on its stream, and after every earlier launch whose operands conflict with
/// its own, so sequential execution in program order is always valid.
/// Collectives and exchanges use `Communication`; the host kernels of a CUDA
/// program use `Host`.
enum class Stream : uint8_t {
  Compute,
  AuxiliaryCompute,
  SmallKernels,
  Communication,
  Copy,
  Host
};
constexpr int kStreamCount = 6;

using Call = std::variant<KernelCall, Matmul, GroupedMatmul, Attention,
                          Collective, Exchange, Copy, ZeroFill>;

/// Returns a kernel call's scalars, a collective's group index or an exchange's
/// peers. Other calls have no integer arguments.
inline std::span<const RankDependentInt> getIntegerArguments(const Call &call) {
  if (const auto *kernelCall = std::get_if<KernelCall>(&call))
    return kernelCall->scalars;
  if (const auto *collective = std::get_if<Collective>(&call))
    return {&collective->groupIndex, 1};
  if (const auto *exchange = std::get_if<Exchange>(&call))
    return exchange->peers;
  return {};
}

struct Launch {
  Call call;
  std::vector<Operand> operands;
  Stream stream = Stream::Compute;
  /// An index into `Program::launchLabels`.
  int32_t labelIndex = 0;
};

struct Fragment {
  std::string name;
  std::vector<Launch> launches;
};

/// One execution of `RankProgram::fragments[fragmentIndex]`.
struct Task {
  int32_t fragmentIndex = 0;
  int32_t microBatch = 0;
  /// The arena offsets of this task's buffers, by `Operand::frameIndex`.
  std::vector<int64_t> frameOffsets;
};

} // namespace meshwright::program

#endif // MESHWRIGHT_PROGRAM_LAUNCH_H
