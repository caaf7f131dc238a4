#include "program/Encoding.h"

#include "program/Validate.h"
#include "support/Checksum.h"
#include "support/Format.h"

#include <array>
#include <cstring>
#include <format>
#include <limits>
#include <type_traits>
#include <utility>
#include <variant>

namespace meshwright::program {
namespace {

constexpr std::string_view kMagic = "\x89MWPROG\n";
constexpr size_t kMaxBodyBytes = size_t{1} << 31;

struct FileHeader {
  std::array<char, kMagic.size()> magic;
  uint32_t version;
  uint32_t bodyBytes;
  uint64_t bodyChecksum;
};
static_assert(sizeof(FileHeader) == kHeaderBytes);

// The fields of each struct in serialization order. `visitor` is a
// `ProgramWriter` or a `ProgramReader`.
void visitFields(auto &visitor, RankDependentInt &value) {
  visitor(value.constant, value.tableIndex);
}
void visitFields(auto &visitor, RankValueTable &value) {
  visitor(value.byRank, value.byMicroBatch);
}
void visitFields(auto &visitor, Operand &value) {
  visitor(value.space, value.frameIndex, value.offset, value.byteCount,
          value.isRead, value.isWritten);
}
void visitFields(auto &visitor, FusedGemmKernel &value) {
  visitor(value.code, value.maxClusterCount, value.threadsPerBlock,
          value.sharedMemoryBytes, value.storesGemmOutput);
}
void visitFields(auto &visitor, Kernel &value) {
  visitor(value.name, value.device, value.code, value.entryOffset,
          value.blockCount, value.threadsPerBlock, value.fusedGemm);
}
void visitFields(auto &visitor, KernelCall &value) {
  visitor(value.kernelIndex, value.scalars);
}
void visitFields(auto &visitor, MatrixStrides &value) {
  visitor(value.batch, value.row, value.column);
}
void visitFields(auto &visitor, Matmul &value) {
  visitor(value.batchSize, value.m, value.n, value.k, value.aType, value.bType,
          value.resultType, value.a, value.b, value.c, value.hasBias,
          value.accumulate, value.allowTf32, value.allowFastAccumulation);
}
void visitFields(auto &visitor, GroupedMatmul &value) {
  visitor(value.kind, value.groupCount, value.rowCount, value.k, value.n,
          value.aType, value.bType, value.resultType, value.meanRowCount);
}
void visitFields(auto &visitor, AttentionStrides &value) {
  visitor(value.batch, value.head, value.position);
}
void visitFields(auto &visitor, Attention &value) {
  visitor(value.batchSize, value.headCount, value.kvHeadCount,
          value.queryLength, value.keyLength, value.headDim, value.type,
          value.scale, value.isCausal, value.isBackward, value.strides,
          value.hasMask, value.dropoutProbability, value.hasKeyRanges,
          value.meanKeyCount, value.softCap, value.hasBias,
          value.hasBiasGradient);
}
void visitFields(auto &visitor, Collective &value) {
  visitor(value.kind, value.reduction, value.type, value.groupIndex,
          value.channelId);
}
void visitFields(auto &visitor, Exchange &value) {
  visitor(value.peers, value.type, value.channelId);
}
void visitFields(auto &visitor, Copy &) {}
void visitFields(auto &visitor, ZeroFill &) {}
void visitFields(auto &visitor, Launch &value) {
  visitor(value.call, value.operands, value.stream, value.labelIndex);
}
void visitFields(auto &visitor, Fragment &value) {
  visitor(value.name, value.launches);
}
void visitFields(auto &visitor, Task &value) {
  visitor(value.fragmentIndex, value.microBatch, value.frameOffsets);
}
void visitFields(auto &visitor, Tensor &value) {
  visitor(value.name, value.role, value.type, value.shape, value.sourceLocation,
          value.gradientScale, value.indexLimit, value.ignoreIndex,
          value.labelShift, value.masksLoss, value.isExternal, value.isConstant,
          value.isAssigned, value.updateOffset);
}
void visitFields(auto &visitor, WeightAlias &value) {
  visitor(value.name, value.weightName);
}
void visitFields(auto &visitor, IndexCheck &value) {
  visitor(value.sourceLocation, value.indexLimit);
}
void visitFields(auto &visitor, FactorRange &value) {
  visitor(value.size, value.extent, value.offset);
}
void visitFields(auto &visitor, TensorShardBinding &value) {
  visitor(value.tensorIndex, value.factors, value.begin, value.end, value.space,
          value.offset, value.replicaIndex, value.firstMicroBatch,
          value.microBatchCount);
}
void visitFields(auto &visitor, TokenPacking::Mask &value) {
  visitor(value.isCausal, value.window);
}
void visitFields(auto &visitor, TokenPacking &value) {
  visitor(value.size.rowCount, value.size.rowLength, value.size.labelCount,
          value.size.isDense, value.batchSize, value.length, value.labelCost,
          value.partCount, value.skipsMaskedKeys, value.tokenInputs,
          value.labelInput, value.labelShift, value.ignoreIndex,
          value.keyMaskInput, value.positionInput, value.maskedValue,
          value.needsVisibleKey, value.masks);
}
void visitFields(auto &visitor, ArenaRange &value) {
  visitor(value.space, value.offset, value.byteCount);
}
void visitFields(auto &visitor, RankProgram &value) {
  visitor(value.ranks, value.valueTables, value.deviceArenaBytes,
          value.hostArenaBytes, value.deviceStateBytes, value.accumulators,
          value.shardBindings, value.metricsOffset, value.fragments,
          value.initialize, value.refreshWeights, value.gradients,
          value.update);
}
void visitFields(auto &visitor, Program &value) {
  visitor(value.device, value.hostIsaLevel, value.rankCount,
          value.microBatchCount, value.isEvaluation, value.accumulates,
          value.sharesWeights, value.weightLayout, value.packing,
          value.scalarOutputNames, value.deterministic, value.reducedPrecision,
          value.gpuArchitecture, value.seed, value.learningRateScheduleEnd,
          value.warnings, value.tensors, value.unusedInputs, value.aliases,
          value.indexChecks, value.processGroups, value.kernels,
          value.launchLabels, value.rankPrograms);
}

// The largest valid value of each `EnumOrBool` type.
constexpr bool getMaxValue(bool) { return true; }
constexpr Device getMaxValue(Device) { return Device::Cuda; }
constexpr ElementType getMaxValue(ElementType) { return ElementType::F8E5M2; }
constexpr GpuArchitecture getMaxValue(GpuArchitecture) {
  return GpuArchitecture::Sm90;
}
constexpr MemorySpace getMaxValue(MemorySpace) { return MemorySpace::Host; }
constexpr GroupedMatmul::Kind getMaxValue(GroupedMatmul::Kind) {
  return GroupedMatmul::Kind::Contraction;
}
constexpr CollectiveKind getMaxValue(CollectiveKind) {
  return CollectiveKind::ReduceScatter;
}
constexpr ReductionKind getMaxValue(ReductionKind) {
  return ReductionKind::Min;
}
constexpr Stream getMaxValue(Stream) { return Stream::Host; }
constexpr Role getMaxValue(Role) { return Role::Statistic; }

template <typename T>
concept EnumOrBool = std::is_enum_v<T> || std::is_same_v<T, bool>;

class ProgramWriter {
public:
  void operator()(auto &...values) { (writeValue(values), ...); }

  /// Space for the `FileHeader`, followed by the body written so far.
  std::string bytes = std::string(sizeof(FileHeader), '\0');

private:
  /// Appends `value` as unsigned LEB128.
  void writeVarint(uint64_t value) {
    for (; value >= 0x80; value >>= 7)
      bytes.push_back(static_cast<char>(value | 0x80));
    bytes.push_back(static_cast<char>(value));
  }

  template <typename T>
  void writeValue(T &value) {
    if constexpr (EnumOrBool<T> || std::is_unsigned_v<T>) {
      writeVarint(static_cast<uint64_t>(value));
    } else if constexpr (std::is_integral_v<T>) {
      // Zigzag encoding maps 0, -1, 1, ... to 0, 1, 2, ...
      int64_t extended = value;
      writeVarint((static_cast<uint64_t>(extended) << 1) ^ (extended >> 63));
    } else if constexpr (std::is_floating_point_v<T>) {
      bytes.append(reinterpret_cast<const char *>(&value), sizeof value);
    } else {
      visitFields(*this, value);
    }
  }
  void writeValue(std::string &value) {
    writeVarint(value.size());
    bytes += value;
  }
  template <typename T>
  void writeValue(std::vector<T> &values) {
    writeVarint(values.size());
    for (T &value : values)
      writeValue(value);
  }
  template <typename T>
  void writeValue(std::optional<T> &value) {
    writeVarint(value.has_value());
    if (value)
      writeValue(*value);
  }
  void writeValue(Call &call) {
    writeVarint(call.index());
    std::visit(*this, call);
  }
};

class ProgramReader {
public:
  ProgramReader(std::string_view body, std::string_view location)
      : body(body), remaining(body), location(location) {}

  void operator()(auto &...values) { (readValue(values), ...); }

  void requireEndOfInput() const {
    if (!remaining.empty())
      throwMalformed("{} bytes follow the last field, expected 0",
                     remaining.size());
  }

private:
  template <typename... Arguments>
  [[noreturn, gnu::cold, gnu::noinline]] void
  throwMalformed(std::format_string<const Arguments &...> format,
                 const Arguments &...arguments) const {
    throwInputError(
        location,
        "the compiled program is malformed at byte {}: {}; compile it again",
        sizeof(FileHeader) + body.size() - remaining.size(),
        std::format(format, arguments...));
  }

  std::string_view readBytes(size_t byteCount) {
    if (byteCount > remaining.size())
      throwMalformed("{} bytes remain, expected at least {}", remaining.size(),
                     byteCount);
    std::string_view bytes = remaining.substr(0, byteCount);
    remaining.remove_prefix(byteCount);
    return bytes;
  }

  /// Reads an unsigned LEB128 integer, which must not exceed `maxValue`.
  uint64_t readVarint(uint64_t maxValue = UINT64_MAX) {
    uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
      if (shift >= 64)
        throwMalformed(
            "a LEB128 integer is longer than the maximum of 10 bytes");
      uint64_t byte = static_cast<uint8_t>(readBytes(1)[0]);
      value |= (byte & 0x7f) << shift;
      if (byte < 0x80)
        break;
    }
    if (value > maxValue)
      throwMalformed("a tag or length is {}, expected at most {}", value,
                     maxValue);
    return value;
  }

  template <typename T>
  void readValue(T &value) {
    if constexpr (EnumOrBool<T>) {
      value =
          static_cast<T>(readVarint(static_cast<uint64_t>(getMaxValue(T{}))));
    } else if constexpr (std::is_unsigned_v<T>) {
      value = readVarint();
    } else if constexpr (std::is_integral_v<T>) {
      uint64_t zigzag = readVarint();
      auto decoded = static_cast<int64_t>((zigzag >> 1) ^ -(zigzag & 1));
      if (!std::in_range<T>(decoded))
        throwMalformed("an integer is {}, expected {} to {}", decoded,
                       std::numeric_limits<T>::min(),
                       std::numeric_limits<T>::max());
      value = static_cast<T>(decoded);
    } else if constexpr (std::is_floating_point_v<T>) {
      readBytes(sizeof value)
          .copy(reinterpret_cast<char *>(&value), sizeof value);
    } else {
      visitFields(*this, value);
    }
  }
  void readValue(std::string &value) { value = readBytes(readVarint()); }
  /// Appends elements one by one instead of reserving, so that a corrupt length
  /// cannot cause a large allocation.
  template <typename T>
  void readValue(std::vector<T> &values) {
    for (uint64_t count = readVarint(remaining.size()); count > 0; --count)
      readValue(values.emplace_back());
  }
  template <typename T>
  void readValue(std::optional<T> &value) {
    if (readVarint(1))
      readValue(value.emplace());
  }
  template <typename... Alternatives>
  void readValue(std::variant<Alternatives...> &value) {
    uint64_t storedIndex = readVarint(sizeof...(Alternatives) - 1), index = 0;
    ((index++ == storedIndex ? readValue(value.template emplace<Alternatives>())
                             : void()),
     ...);
  }

  std::string_view body;
  /// The unread suffix of `body`.
  std::string_view remaining;
  std::string_view location;
};

std::string encodeFile(auto &value) {
  ProgramWriter writer;
  writer(value);
  std::string_view body =
      std::string_view(writer.bytes).substr(sizeof(FileHeader));
  if (body.size() > kMaxBodyBytes)
    throw RunError(
        std::format("the compiled program has {} bytes, expected at most 2 GiB",
                    body.size()));
  FileHeader header{{},
                    kFormatVersion,
                    static_cast<uint32_t>(body.size()),
                    computeChecksum(body)};
  kMagic.copy(header.magic.data(), kMagic.size());
  std::memcpy(writer.bytes.data(), &header, sizeof header);
  return std::move(writer.bytes);
}

template <typename T>
T decodeFile(std::string_view bytes, std::string_view location) {
  if (!isEncodedProgram(bytes) || bytes.size() < sizeof(FileHeader))
    throwInputError(location, "this is not a compiled program; expected the "
                              "output of 'meshwright compile'");
  FileHeader header{};
  std::memcpy(&header, bytes.data(), sizeof header);
  if (header.version != kFormatVersion)
    throwInputError(location,
                    "the program has format version {}, but this Meshwright "
                    "reads version {}; compile it again",
                    header.version, kFormatVersion);
  std::string_view body = bytes.substr(sizeof header);
  if (body.size() > kMaxBodyBytes)
    throwInputError(location,
                    "the compiled program has {} bytes, expected at most 2 GiB",
                    body.size());
  if (body.size() != header.bodyBytes)
    throwInputError(location,
                    "the compiled program is corrupt or truncated: its body "
                    "has {} bytes, expected {}; compile it again",
                    body.size(), header.bodyBytes);
  if (uint64_t bodyChecksum = computeChecksum(body);
      bodyChecksum != header.bodyChecksum)
    throwInputError(location,
                    "the compiled program is corrupt: its checksum is {:016x}, "
                    "expected {:016x}; compile it again",
                    bodyChecksum, header.bodyChecksum);

  T value;
  ProgramReader reader(body, location);
  reader(value);
  reader.requireEndOfInput();
  return value;
}

} // namespace

// `visitFields` takes mutable references for the reader. The writer does not
// modify them.
std::string encodeProgram(const Program &program) {
  return encodeFile(const_cast<Program &>(program));
}

std::string encodeTokenPacking(TokenPacking packing) {
  return encodeFile(packing);
}

bool isEncodedProgram(std::string_view bytes) {
  return bytes.starts_with(kMagic);
}

Program decodeProgram(std::string_view bytes, std::string_view location) {
  auto program = decodeFile<Program>(bytes, location);
  validateProgram(program, location);
  return program;
}

TokenPacking decodeTokenPacking(std::string_view bytes,
                                std::string_view location) {
  auto packing = decodeFile<TokenPacking>(bytes, location);
  validateTokenPacking(packing, location);
  return packing;
}

} // namespace meshwright::program
