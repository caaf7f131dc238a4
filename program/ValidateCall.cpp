#include "program/ValidateCall.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string_view>
#include <utility>
#include <variant>

namespace meshwright::program {
namespace {

std::string_view getTypeName(ElementType type) {
  switch (type) {
  case ElementType::F32:
    return "f32";
  case ElementType::BF16:
    return "bf16";
  case ElementType::F16:
    return "f16";
  case ElementType::I64:
    return "i64";
  case ElementType::I32:
    return "i32";
  case ElementType::Bool:
    return "bool";
  case ElementType::F8E4M3:
    return "f8E4M3";
  case ElementType::F8E5M2:
    return "f8E5M2";
  }
  std::unreachable();
}

bool isHalfPrecision(ElementType type) {
  return type == ElementType::BF16 || type == ElementType::F16;
}

/// A visitor with one overload per alternative of `Call`.
class CallValidator {
public:
  CallValidator(const ValidationContext &context, const Launch &launch,
                Device device)
      : context(context), launch(launch), device(device) {}

  /// A generated kernel has no signature to check the operands against.
  void operator()(const KernelCall &) const {}

  void operator()(const Matmul &call) const {
    requireOperandCount(call.getOperandCount(),
                        call.hasBias ? "with bias" : "without bias");
    validateMatrix(0, call.aType, call.batchSize, call.m, call.k, call.a);
    validateMatrix(1, call.bType, call.batchSize, call.k, call.n, call.b);
    validateMatrix(2, call.resultType, call.batchSize, call.m, call.n, call.c);
    context.require(call.c.column == 1,
                    "the column stride of the result is {}, expected 1",
                    call.c.column);
    if (call.hasBias)
      requireArrayFits(3, call.resultType, {{call.n, 1}});
    validateMatmulType(call.resultType, "result");
    if (isFp8(call.aType) && isFp8(call.bType) && device == Device::Cuda)
      return validateFp8Operands(call);
    validateMatmulType(call.aType, "input");
    context.require(call.bType == call.aType,
                    "the type of b is {}, expected {}", getTypeName(call.bType),
                    getTypeName(call.aType));
  }

  void operator()(const GroupedMatmul &call) const {
    bool hasScales =
        isFp8(call.aType) && isFp8(call.bType) && device == Device::Cuda;
    requireOperandCount(hasScales ? 6 : 4,
                        "a, b, ends, c and, in FP8, two scales");
    validateMatmulType(call.resultType, "result");
    context.require(hasScales
                        ? call.resultType == ElementType::BF16 &&
                              (call.k | call.n) % Matmul::kFp8Alignment == 0
                        : call.aType == call.resultType &&
                              call.bType == call.resultType,
                    "the types are {}, {} and {}, expected equal types, or "
                    "aligned FP8 operands and a bf16 result",
                    getTypeName(call.aType), getTypeName(call.bType),
                    getTypeName(call.resultType));
    auto requireMatricesFit = [&](size_t index, int64_t count, int64_t rowCount,
                                  int64_t width) {
      ElementType type = index == 3 ? call.resultType : call.aType;
      requireArrayFits(index, type, {{width, 1}, {rowCount, width}});
      requireArrayFits(index, type,
                       {{rowCount * width, 1}, {count, rowCount * width}});
    };
    bool contractsRows = call.kind == GroupedMatmul::Kind::Contraction;
    requireMatricesFit(0, 1, call.rowCount, call.k);
    requireMatricesFit(contractsRows ? 1 : 3, 1, call.rowCount, call.n);
    requireMatricesFit(contractsRows ? 3 : 1, call.groupCount, call.k, call.n);
    requireArrayFits(2, ElementType::I32, {{call.groupCount, 1}});
    for (size_t index = 4; index < launch.operands.size(); ++index)
      requireArrayFits(index, ElementType::F32, {{1, 1}});
    context.require(std::max({call.rowCount, call.groupCount, call.k,
                              call.n}) <= INT32_MAX / 2,
                    "the row count is {}, the group count {}, k {} and n {}, "
                    "expected each below 2^30",
                    call.rowCount, call.groupCount, call.k, call.n);
  }

  void operator()(const Attention &call) const {
    context.require(device == Device::Cuda,
                    "the program's device is cpu, expected cuda");
    context.require(isHalfPrecision(call.type),
                    "the element type is {}, expected bf16 or f16",
                    getTypeName(call.type));
    context.require(call.dropoutProbability >= 0 && call.dropoutProbability < 1,
                    "the dropout probability is {}, expected a value in [0, 1)",
                    call.dropoutProbability);
    bool hasDropout = call.dropoutProbability > 0;
    context.require(!call.hasKeyRanges ||
                        !(hasDropout || call.hasMask || call.isCausal),
                    "there are key ranges and another mask, expected only one");
    context.require(
        hasDropout ||
            (!call.hasMask && (call.hasKeyRanges || !call.modifiesScores())),
        "there is a mask, a bias or a soft cap, expected dropout or, "
        "for the last two, key ranges");
    context.require(
        !call.hasBiasGradient || (call.hasBias && call.isBackward),
        "there is a bias gradient, expected a backward call with a bias");
    context.require(call.headDim <= 256,
                    "the head dimension is {}, expected at most 256",
                    call.headDim);
    context.require(!(hasDropout || call.hasKeyRanges) ||
                        (call.queryLength % Attention::kKeysPerMaskWord == 0 &&
                         call.keyLength % Attention::kKeysPerMaskWord == 0),
                    "the query length is {} and the key length {}, expected "
                    "multiples of {} with dropout or key ranges",
                    call.queryLength, call.keyLength,
                    Attention::kKeysPerMaskWord);
    size_t operandCount = call.getOperandCount();
    requireOperandCount(operandCount, call.isBackward
                                          ? "9 for backward, plus the masks"
                                          : "5 for forward, plus the masks");
    context.require(
        call.strides.size() == operandCount,
        "there are {} sets of strides, expected {} (one per operand)",
        call.strides.size(), operandCount);

    if (call.hasKeyRanges)
      requireHeadsFit(call, 0, ElementType::I32, 1, call.queryLength, 2);
    auto requireScoresFit = [&](size_t index) {
      requireHeadsFit(call, index, call.type, call.headCount, call.queryLength,
                      call.keyLength);
    };
    if (call.hasBias)
      requireScoresFit(call.hasKeyRanges);
    if (call.hasBiasGradient)
      requireScoresFit(operandCount - 1);
    for (size_t index = call.hasKeyRanges + call.hasBias;
         index < call.getMaskCount(); ++index)
      requireHeadsFit(call, index, ElementType::I32, call.headCount,
                      call.queryLength,
                      call.keyLength / Attention::kKeysPerMaskWord);
    for (size_t index = call.getMaskCount();
         index < operandCount - call.hasBiasGradient; ++index)
      validateAttentionOperand(
          call, static_cast<AttentionOperand>(index - call.getMaskCount()));
  }

  void operator()(const Collective &call) const {
    requireOperandCount(2, "source and result");
    validateMessages(call.type);
  }

  void operator()(const Exchange &call) const {
    requireOperandCount(call.peers.size(), "one per peer");
    validateMessages(call.type);
    for (size_t index = 0; index < launch.operands.size(); ++index) {
      const Operand &operand = launch.operands[index];
      context.require(
          operand.isRead != operand.isWritten,
          "operand {} is {}, expected either read (send) or written (receive)",
          index,
          operand.isRead ? "both read and written"
                         : "neither read nor written");
    }
  }

  void operator()(const Copy &) const {
    requireOperandCount(2, "source and result");
    int64_t sourceBytes = launch.operands[0].byteCount;
    int64_t resultBytes = launch.operands[1].byteCount;
    context.require(resultBytes == sourceBytes,
                    "the result has {} bytes, expected {} (the source's size)",
                    resultBytes, sourceBytes);
  }

  void operator()(const ZeroFill &) const {
    requireOperandCount(1, "the result");
  }

private:
  struct StridedDimension {
    int64_t extent, stride;
  };

  void requireOperandCount(size_t expectedCount,
                           std::string_view explanation) const {
    context.require(launch.operands.size() == expectedCount,
                    "the operand count is {}, expected {} ({})",
                    launch.operands.size(), expectedCount, explanation);
  }

  /// Requires a strided array of `type` with `dimensions` to be non-empty and
  /// to fit in the operand at `operandIndex`.
  void
  requireArrayFits(size_t operandIndex, ElementType type,
                   std::initializer_list<StridedDimension> dimensions) const {
    int64_t lastElementOffset = 0;
    for (auto [extent, stride] : dimensions) {
      context.require(extent > 0,
                      "operand {} has an extent of {}, expected at least 1",
                      operandIndex, extent);
      std::optional<int64_t> lastIndexOffset =
          computeCheckedProduct(std::array{extent - 1, stride});
      if (!lastIndexOffset)
        context.throwError("operand {} has a dimension with extent {} and "
                           "stride {}, expected it to span 0 to {} elements",
                           operandIndex, extent, stride, kMaxSize);
      lastElementOffset += *lastIndexOffset;
    }
    int64_t actualBytes = launch.operands[operandIndex].byteCount;
    int64_t requiredBytes = (lastElementOffset + 1) * getElementByteWidth(type);
    context.require(actualBytes >= requiredBytes,
                    "operand {} has {} bytes, expected at least {} for its "
                    "shape and strides",
                    operandIndex, actualBytes, requiredBytes);
  }

  void validateMatrix(size_t operandIndex, ElementType type, int64_t batchSize,
                      int64_t rowCount, int64_t columnCount,
                      MatrixStrides strides) const {
    requireArrayFits(operandIndex, type,
                     {{batchSize, strides.batch},
                      {rowCount, strides.row},
                      {columnCount, strides.column}});
    bool isRowMajor = strides.column == 1 && strides.row >= columnCount;
    bool isColumnMajor = strides.row == 1 && strides.column >= rowCount;
    context.require(isRowMajor || isColumnMajor,
                    "the row and column strides of operand {} are ({}, {}), "
                    "expected (at least {}, 1) or (1, at least {})",
                    operandIndex, strides.row, strides.column, columnCount,
                    rowCount);
  }

  void validateFp8Operands(const Matmul &call) const {
    context.require(
        call.a.column == 1 && call.b.row == 1 &&
            (call.k | call.a.row | call.b.column) % Matmul::kFp8Alignment == 0,
        "the FP8 operands have k = {} and the strides ({}, {}) and ({}, {}), "
        "expected k to be contiguous and aligned to {}",
        call.k, call.a.row, call.a.column, call.b.row, call.b.column,
        Matmul::kFp8Alignment);
    for (size_t index :
         {call.getOperandCount() - 2, call.getOperandCount() - 1})
      requireArrayFits(index, ElementType::F32, {{1, 1}});
  }

  void validateMatmulType(ElementType type, std::string_view name) const {
    bool isCuda = device == Device::Cuda;
    context.require(type == ElementType::F32 ||
                        (isCuda && isHalfPrecision(type)),
                    "the {} type is {}, expected {}", name, getTypeName(type),
                    isCuda ? "f32, bf16 or f16" : "f32 on the CPU");
  }

  /// Requires the attention operand at `operandIndex` to hold an array of shape
  /// [call.batchSize, headCount, rowCount, columnCount].
  void requireHeadsFit(const Attention &call, size_t operandIndex,
                       ElementType type, int64_t headCount, int64_t rowCount,
                       int64_t columnCount) const {
    const AttentionStrides &strides = call.strides[operandIndex];
    requireArrayFits(operandIndex, type,
                     {{call.batchSize, strides.batch},
                      {headCount, strides.head},
                      {rowCount, strides.position},
                      {columnCount, 1}});
  }

  void validateAttentionOperand(const Attention &call,
                                AttentionOperand operand) const {
    size_t index = call.getOperandIndex(operand);
    if (operand == AttentionOperand::LogSumExp) {
      int64_t elementCount = context.requireProduct(
          std::array{call.batchSize, call.headCount, call.queryLength},
          "the dimensions of the log-sum-exp");
      requireArrayFits(index, ElementType::F32, {{elementCount, 1}});
    } else if (hasKeyShape(operand)) {
      requireHeadsFit(call, index, call.type, call.kvHeadCount, call.keyLength,
                      call.headDim);
    } else {
      requireHeadsFit(call, index, call.type, call.headCount, call.queryLength,
                      call.headDim);
    }
  }

  /// Checks the stream and the operand sizes of a collective or an exchange.
  void validateMessages(ElementType type) const {
    context.require(launch.stream == Stream::Communication,
                    "the stream is {}, expected {} (the communication stream)",
                    std::to_underlying(launch.stream),
                    std::to_underlying(Stream::Communication));
    for (size_t index = 0; index < launch.operands.size(); ++index) {
      int64_t byteCount = launch.operands[index].byteCount;
      context.require(
          byteCount > 0 && byteCount % getElementByteWidth(type) == 0,
          "operand {} has {} bytes, expected a positive multiple of {} for {}",
          index, byteCount, getElementByteWidth(type), getTypeName(type));
    }
  }

  const ValidationContext &context;
  const Launch &launch;
  Device device;
};

} // namespace

void validateCall(const ValidationContext &context, const Launch &launch,
                  Device device) {
  std::visit(CallValidator(context, launch, device), launch.call);
}

} // namespace meshwright::program
