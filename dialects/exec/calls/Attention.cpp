// Verifies, constrains and serializes `exec.attention` and
// `exec.attention_backward`.

#include "dialects/exec/Exec.h"
#include "dialects/exec/OpChecker.h"

using namespace mlir;

namespace meshwright::exec {

namespace {

/// The required alignment of offsets and strides in elements: 16 bytes of half
/// precision.
constexpr int64_t kHeadAlignment = 8;

/// The shape of an operand or result.
enum class TensorKind : uint8_t {
  Mask,
  KeyRanges,
  Bias,
  BiasGradient,
  QueryLike,
  KeyLike,
  LogSumExp
};

/// The logic that the forward and the backward op share.
class AttentionCall {
public:
  template <typename Op>
  explicit AttentionCall(Op op)
      : op(op), config(op.getConfig()), query(op.getQuery()),
        hasMask(op.getMask() != nullptr),
        hasDropoutMask(op.getDropoutMask() != nullptr),
        hasKeyRanges(op.getKeyRanges() != nullptr),
        hasBias(op.getBias() != nullptr),
        isBackward(std::is_same_v<Op, AttentionBackwardOp>) {
    using enum TensorKind;
    kinds.append(hasKeyRanges, KeyRanges);
    kinds.append(hasBias, Bias);
    kinds.append(hasMask + hasDropoutMask, Mask);
    // The kinds of query, key, value, output and logSumExp.
    kinds.append({QueryLike, KeyLike, KeyLike, QueryLike, LogSumExp});
    // The gradients of output, query, key and value.
    if (isBackward)
      kinds.append({QueryLike, QueryLike, KeyLike, KeyLike});
    if (op->getNumResults() > 3)
      kinds.push_back(BiasGradient);
  }

  LogicalResult verify() const {
    OpChecker check(op);
    check
        .require(isHalf(getScalarType(query)), "computes in ",
                 getScalarType(query), "; expected bf16 or f16")
        .requireMultiple("head_count", config.getHeadCount(),
                         config.getKvHeadCount())
        .require(hasDropoutMask == !config.getDropout().getValue().isZero(),
                 "has dropout ", config.getDropout().getValueAsDouble(),
                 " and ", hasDropoutMask ? "a" : "no",
                 " dropout_mask; expected both or neither")
        .require(hasDropoutMask || !hasMask,
                 "has a mask; expected a dropout_mask too");
    for (auto [position, kind] : llvm::enumerate(kinds)) {
      bool isOperand = position < op->getNumOperands();
      size_t index = isOperand ? position : position - op->getNumOperands();
      check.requireElementCount(
          (isOperand ? "operand " : "result ") + Twine(index),
          isOperand ? op->getOperand(index) : op->getResult(index),
          llvm::product_of(getShape(kind)));
    }
    return check;
  }

  bool supportsLayout(unsigned position, const StridedIndexMap &indexMap,
                      const RankDependentInt &shift) const {
    return getStrides(kinds[position], indexMap) &&
           std::gcd(indexMap.offset, shift.getCommonDivisor()) %
                   kHeadAlignment ==
               0;
  }

  /// The forward pass has two matmuls, and the backward pass five.
  double getFlops() const {
    if (hasKeyRanges)
      return (isBackward ? 10 : 4) *
             static_cast<double>(getElementCount(query)) *
             static_cast<double>(config.getMeanKeyCount());
    return (isBackward ? 5 : 2) * (config.getCausal() ? 1 : 2) *
           static_cast<double>(getElementCount(query)) *
           static_cast<double>(config.getKeyLength());
  }

  program::Attention serialize() const {
    program::Attention call{
        config.getBatchSize(),
        config.getHeadCount(),
        config.getKvHeadCount(),
        config.getQueryLength(),
        config.getKeyLength(),
        config.getHeadDim(),
        getProgramElementType(query),
        static_cast<float>(config.getScale().getValueAsDouble()),
        config.getCausal(),
        isBackward};
    for (auto [position, kind] : llvm::enumerate(kinds))
      call.strides.push_back(
          getStrides(kind, getLaunchIndexMap(op, position)).value());
    call.hasMask = hasMask;
    call.hasBias = hasBias;
    call.hasBiasGradient = kinds.back() == TensorKind::BiasGradient;
    if (FloatAttr softCap = config.getSoftCap())
      call.softCap = static_cast<float>(softCap.getValueAsDouble());
    call.hasKeyRanges = hasKeyRanges;
    call.meanKeyCount = config.getMeanKeyCount();
    call.dropoutProbability =
        static_cast<float>(config.getDropout().getValueAsDouble());
    return call;
  }

private:
  int64_t getMaskRowLength() const {
    return config.getKeyLength() / program::Attention::kKeysPerMaskWord;
  }

  Shape getShape(TensorKind kind) const {
    int64_t batchSize = config.getBatchSize();
    switch (kind) {
    case TensorKind::Mask:
      return {batchSize, config.getHeadCount(),
              config.getQueryLength() * getMaskRowLength()};
    case TensorKind::Bias:
    case TensorKind::BiasGradient:
      return {batchSize, config.getHeadCount(), config.getQueryLength(),
              config.getKeyLength()};
    case TensorKind::KeyRanges:
      return {batchSize, 2 * config.getQueryLength()};
    case TensorKind::QueryLike:
      return {batchSize, config.getQueryLength(), config.getHeadCount(),
              config.getHeadDim()};
    case TensorKind::KeyLike:
      return {batchSize, config.getKeyLength(), config.getKvHeadCount(),
              config.getHeadDim()};
    case TensorKind::LogSumExp:
      return {batchSize, config.getHeadCount(), config.getQueryLength()};
    }
    llvm_unreachable("invalid TensorKind");
  }

  /// Returns nullopt if the libraries cannot access `indexMap` in place.
  std::optional<program::AttentionStrides>
  getStrides(TensorKind kind, const StridedIndexMap &indexMap) const {
    if (kind == TensorKind::LogSumExp)
      return indexMap.isContiguous()
                 ? std::optional(program::AttentionStrides{})
                 : std::nullopt;
    Shape shape = getShape(kind);
    std::optional<Shape> strides = indexMap.getStrides(shape);
    if (!strides || strides->back() != 1)
      return std::nullopt;
    if (kind == TensorKind::Bias || kind == TensorKind::BiasGradient)
      return kind == TensorKind::Bias || indexMap.isContiguous()
                 ? std::optional(program::AttentionStrides{
                       (*strides)[0], (*strides)[1], (*strides)[2]})
                 : std::nullopt;
    if (kind == TensorKind::KeyRanges)
      return (*strides)[0] % kHeadAlignment == 0
                 ? std::optional(program::AttentionStrides{(*strides)[0], 0, 2})
                 : std::nullopt;
    // The mask of each head is contiguous, but may be broadcast across batches
    // or heads.
    if (kind == TensorKind::Mask) {
      if (std::gcd((*strides)[0], (*strides)[1]) % kHeadAlignment != 0)
        return std::nullopt;
      return program::AttentionStrides{(*strides)[0], (*strides)[1],
                                       getMaskRowLength()};
    }
    if (indexMap.isBroadcast())
      return std::nullopt;
    for (int dim : {2, 1, 0}) {
      int64_t &stride = (*strides)[dim];
      if (shape[dim] == 1)
        stride = (*strides)[dim + 1] * shape[dim + 1];
      if (stride % kHeadAlignment != 0)
        return std::nullopt;
    }
    return program::AttentionStrides{(*strides)[0], (*strides)[2],
                                     (*strides)[1]};
  }

  Operation *op;
  AttentionAttr config;
  Value query;
  bool hasMask, hasDropoutMask, hasKeyRanges, hasBias, isBackward;
  /// The kind of each operand, followed by the kind of each result.
  SmallVector<TensorKind, 11> kinds;
};

} // namespace

LogicalResult AttentionOp::verify() { return AttentionCall(*this).verify(); }

bool AttentionOp::supportsLayout(unsigned position,
                                 const StridedIndexMap &indexMap,
                                 const RankDependentInt &shift) {
  return AttentionCall(*this).supportsLayout(position, indexMap, shift);
}

double AttentionOp::getFlops() { return AttentionCall(*this).getFlops(); }

std::optional<Stream> AttentionOp::getRequiredStream() {
  return Stream::Compute;
}

void AttentionOp::serialize(CallSerializer &serializer,
                            program::Launch &launch) {
  launch.call = AttentionCall(*this).serialize();
}

LogicalResult AttentionBackwardOp::verify() {
  return AttentionCall(*this).verify();
}

bool AttentionBackwardOp::supportsLayout(unsigned position,
                                         const StridedIndexMap &indexMap,
                                         const RankDependentInt &shift) {
  return AttentionCall(*this).supportsLayout(position, indexMap, shift);
}

double AttentionBackwardOp::getFlops() {
  return AttentionCall(*this).getFlops();
}

std::optional<Stream> AttentionBackwardOp::getRequiredStream() {
  return Stream::Compute;
}

void AttentionBackwardOp::serialize(CallSerializer &serializer,
                                    program::Launch &launch) {
  launch.call = AttentionCall(*this).serialize();
}

} // namespace meshwright::exec
