// Lowers `nn.attention` to the fused attention library calls of a GPU.

#include "dialects/nn/ops/AttentionLowering.h"

#include <cmath>
#include <cstdint>
#include <limits>

using namespace mlir;

namespace meshwright::nn {

bool hasFusibleHeads(AttentionOp op) {
  int64_t headDim = dist::getGlobalShape(op.getQuery())[3];
  return headDim >= dist::getGlobalShape(op.getValue())[3] &&
         headDim % 8 == 0 && headDim <= 256;
}

namespace {

constexpr int64_t kKeysPerWord = program::Attention::kKeysPerMaskWord;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Returns whether `op` has a window that masks any score.
bool hasWindow(AttentionOp op) {
  return op.getWindow() &&
         *op.getWindow() < std::max(dist::getGlobalShape(op.getQuery())[2],
                                    dist::getGlobalShape(op.getKey())[2]);
}

/// Without key ranges, a call has no query offset.
bool needsQueryOffset(AttentionOp op) {
  return op.getCausal() && !hasUnshardedQueries(op);
}

/// Key ranges serve everything without dropout that cuDNN does not.
bool usesKeyRanges(AttentionOp op) {
  return op.getP() == 0 &&
         (op.getMask() || hasWindow(op) || op.getSoftCap() ||
          needsQueryOffset(op) || dist::getGlobalShape(op.getQuery())[3] > 128);
}

/// With key ranges, a boolean mask becomes a bias too.
bool usesBias(AttentionOp op) {
  return op.hasBias() ||
         (usesKeyRanges(op) && op.getMask() && !op.hasKeyRanges());
}

bool needsBiasGradient(AttentionOp op, Emitter &emitter) {
  return op.hasBias() && emitter.isGradientRequested(static_cast<int32_t>(
                             op.getMaskAndSinks().getBeginOperandIndex()));
}

/// Emits `exec.attention`, and optionally its backward call. The call's tensors
/// are [batch, sequence, head, headDim], so that merging the heads of its
/// result needs no copy.
class FusedAttentionLowering {
public:
  FusedAttentionLowering(AttentionOp op, Emitter &emitter)
      : op(op), emitter(emitter), builder(emitter.getBuilder()),
        scoresShape(getScoresShape(op, emitter)), paddedShape(scoresShape) {
    for (int64_t &length :
         MutableArrayRef(paddedShape).take_back(usesKeyRanges(op) ? 2 : 0))
      length = llvm::divideCeilSigned(length, kKeysPerWord) * kKeysPerWord;
    if (usesKeyRanges(op))
      keyRanges = createKeyRanges().value;
    if (usesBias(op))
      bias = createBias().value;
    if (op.getP() > 0) {
      if (Array attendMask = getAttendMask())
        mask = packBits(attendMask).value;
      dropoutMask = createDropoutMask(getScorePositions(op, emitter)).value;
    }
    query = toCallLayout(emitter.getLocalArray(op.getQuery()), paddedShape[2]);
    key = toCallLayout(emitter.getLocalArray(op.getKey()), paddedShape[3]);
    value = toValueLayout(emitter.getLocalArray(op.getValue()), paddedShape[3]);
    // Deduplicate the call, so that the backward pass reuses the forward pass's
    // results.
    Shape rowShape{paddedShape[0], paddedShape[1], paddedShape[2], 1};
    auto call =
        cast<exec::AttentionOp>(builder.deduplicateOp(exec::AttentionOp::create(
            builder, query.value.getType(),
            exec::Builder::getFlatType(rowShape, builder.getF32Type()),
            keyRanges, bias, mask, dropoutMask, query.value, key.value,
            value.value, getConfig())));
    output = {&builder, call.getOutput(), query.shape};
    logSumExp = {&builder, call.getLogSumExp(), rowShape};
    if (op.getSinks())
      addSinks();
  }

  Array forward() { return fromValueLayout(output, scoresShape[2]); }

  Arrays backward(const Array &outputGradient) {
    // For longer keys, regenerate the dropout mask: saving it for the backward
    // pass would take about as much memory as query, key and value.
    constexpr int64_t kMaxSavedMaskKeyLength = 2048;
    if (op.getP() > 0 && scoresShape[3] > kMaxSavedMaskKeyLength)
      dropoutMask =
          createDropoutMask(createAlias(getScorePositions(op, emitter))).value;
    Array dOutput = toValueLayout(outputGradient, paddedShape[2]);
    auto call = exec::AttentionBackwardOp::create(
        builder, query.value.getType(), key.value.getType(),
        value.value.getType(),
        needsBiasGradient(op, emitter) ? bias.getType() : nullptr, keyRanges,
        bias, mask, dropoutMask, query.value, key.value, value.value,
        output.value, logSumExp.value, dOutput.value, getConfig());
    Arrays gradients{
        fromCallLayout({&builder, call.getQueryGradient(), query.shape},
                       scoresShape[2]),
        fromCallLayout({&builder, call.getKeyGradient(), key.shape},
                       scoresShape[3]),
        fromValueLayout({&builder, call.getValueGradient(), value.shape},
                        scoresShape[3])};
    if (op.getMask())
      gradients.emplace_back();
    if (Value dBias = call.getBiasGradient())
      gradients.back() = slice(
          slice(Array{&builder, dBias, paddedShape}, 2, 0, scoresShape[2]), 3,
          0, scoresShape[3]);
    if (op.getSinks())
      gradients.push_back(
          flatten(sum(-exp(getSinkScores(op, emitter) - logSumExp) *
                          swapHeadAndSequenceDims(sum(dOutput * output, -1)),
                      {0, 2})));
    return gradients;
  }

private:
  /// The backward call is correct for a softmax with sinks, given its output
  /// and its log-sum-exp.
  void addSinks() {
    Array sinks = getSinkScores(op, emitter),
          larger = maximum(logSumExp, sinks);
    Array total = larger + log(exp(logSumExp - larger) + exp(sinks - larger));
    output = convert(output * swapHeadAndSequenceDims(exp(logSumExp - total)),
                     output.getElementType());
    logSumExp = total;
  }

  /// Returns the local mask with four dimensions and all keys.
  Array getMaskRows() {
    Shape shape = getMaskShape(op, emitter);
    Array rows = reshape(emitter.getLocalArray(op.getMask()), shape);
    shape.back() = scoresShape[3];
    return broadcast(rows, shape);
  }

  Array createKeyRanges() {
    auto [begin, end] = getKeyRanges(op, emitter);
    // Skips the padding on both sides.
    if (usesBias(op) && !op.hasBias()) {
      Array keys = getQueryAndKeyPositions(op, emitter).second,
            isVisible = getMaskRows();
      begin = maximum(begin, reduce(select(isVisible, keys,
                                           static_cast<double>(scoresShape[3])),
                                    {1, 3}, ReductionKind::Min));
      end = minimum(end, reduce(select(isVisible, keys + 1, 0), {1, 3},
                                ReductionKind::Max));
    }
    if (paddedShape != scoresShape)
      end = minimum(end, static_cast<double>(scoresShape[3]));
    bool isGiven = op.hasKeyRanges() && !op.getCausal() && !op.getWindow() &&
                   paddedShape == scoresShape;
    Array ranges = isGiven
                       ? emitter.getLocalArray(op.getMask())
                       : select(equal(builder.createIota(2), 0), begin, end);
    return pad(broadcast(ranges, {scoresShape[0], 1, scoresShape[2], 2}), 2, 0,
               paddedShape[2]);
  }

  Array createBias() {
    Array rows = convert(op.hasBias() ? getMaskRows()
                                      : select(getMaskRows(), 0, -kInfinity),
                         dist::getScalarType(op.getQuery()));
    if (rows.shape[2] > 1)
      rows = pad(rows, 2, 0, paddedShape[2]);
    return broadcast(pad(rows, 3, 0, paddedShape[3]), paddedShape);
  }

  /// Returns the boolean mask and the window, broadcast along the query and key
  /// dimensions only, or null if there is neither.
  Array getAttendMask() {
    Array attendMask;
    if (op.getMask() && !op.hasKeyRanges() && !op.hasBias())
      attendMask = getMaskRows();
    if (op.hasKeyRanges() || hasWindow(op)) {
      auto [begin, end] = getKeyRanges(op, emitter);
      Array keys = getQueryAndKeyPositions(op, emitter).second;
      Array isInRange = (begin <= keys) & (keys < end);
      attendMask = attendMask ? attendMask & isInRange : isInRange;
    }
    return attendMask ? broadcast(attendMask,
                                  exec::broadcastShapes(
                                      attendMask.shape,
                                      {1, 1, scoresShape[2], scoresShape[3]}))
                      : attendMask;
  }

  Array createDropoutMask(const Array &positions) {
    return packBits(
        emitter.emitDropoutKeepMask(positions, op.getP(), op.getStream()));
  }

  /// Packs the last dimension of `bits` into i32 words: key k is bit k % 32 of
  /// word k / 32.
  Array packBits(const Array &bits) {
    Array bitIndices =
        convert(builder.createIota(kKeysPerWord), builder.getI32Type());
    Array bitValues =
        builder.createConstant(kKeysPerWord, bitIndices.getElementType(), 1);
    for (int powerOfTwo = 1; powerOfTwo < kKeysPerWord; powerOfTwo *= 2)
      bitValues = select(
          equal(map(exec::Function::Remainder, {bitIndices / powerOfTwo, 2}),
                1),
          bitValues * std::ldexp(1, powerOfTwo), bitValues);
    Array words =
        sum(select(reshape(bits, {bits.size() / kKeysPerWord, kKeysPerWord}),
                   bitValues, 0),
            -1);
    Shape shape = bits.shape;
    shape.back() /= kKeysPerWord;
    return broadcast(reshape(words, shape), {scoresShape[0], scoresShape[1],
                                             scoresShape[2], shape.back()});
  }

  static Array swapHeadAndSequenceDims(const Array &x) {
    return transpose(x, {0, 2, 1, 3});
  }
  /// Rounds after the transposition, so that the kernel that computes `x` runs
  /// in the order of the projection that it reads, and can fuse with its norm.
  Array toCallLayout(const Array &x, int64_t paddedLength) {
    auto rounding = x.value.getDefiningOp<exec::MapOp>();
    bool isRounded =
        rounding && rounding.getFunction() == exec::Function::Convert;
    Array source{&builder, isRounded ? rounding.getOperand(0) : x.value,
                 x.shape};
    return pad(convert(swapHeadAndSequenceDims(source), x.getElementType()), 1,
               0, paddedLength);
  }
  static Array fromCallLayout(const Array &x, int64_t length) {
    return swapHeadAndSequenceDims(slice(x, 1, 0, length));
  }
  /// Values with smaller heads than the keys, as in latent attention, are
  /// padded.
  Array toValueLayout(const Array &x, int64_t paddedLength) {
    return pad(toCallLayout(x, paddedLength), 3, 0, key.shape[3]);
  }
  Array fromValueLayout(const Array &x, int64_t length) {
    return fromCallLayout(
        slice(x, 3, 0, emitter.getLocalShape(op.getValue())[3]), length);
  }

  exec::AttentionAttr getConfig() {
    std::optional<double> softCap = op.getSoftCap();
    return exec::AttentionAttr::get(
        builder.getContext(), paddedShape[0], paddedShape[1], key.shape[2],
        paddedShape[2], paddedShape[3], key.shape[3],
        builder.getF64FloatAttr(getScoreScale(op)),
        op.getCausal() && !keyRanges, builder.getF64FloatAttr(op.getP()),
        keyRanges ? std::llround(estimateKeyCount(op)) : 0,
        softCap ? builder.getF64FloatAttr(*softCap) : nullptr);
  }

  AttentionOp op;
  Emitter &emitter;
  exec::Builder &builder;
  /// [batch, head, query, key], and that with the lengths of the call.
  Shape scoresShape, paddedShape;
  Value keyRanges, bias, mask, dropoutMask;
  Array query, key, value, output, logSumExp;
};

} // namespace

Array emitFusedAttention(AttentionOp op, Emitter &emitter) {
  return FusedAttentionLowering(op, emitter).forward();
}

Arrays emitFusedAttentionGradients(AttentionOp op, Emitter &emitter,
                                   const Array &outputGradient) {
  return FusedAttentionLowering(op, emitter).backward(outputGradient);
}

bool supportsFusedAttention(AttentionOp op, Emitter &emitter) {
  const exec::Target &target = emitter.getBuilder().getTarget();
  Shape shape = getScoresShape(op, emitter);
  bool mayAverageValues =
      op.getFiniteMask() &&
      (op.getMask() || dist::getGlobalShape(op.getQuery())[2] > shape[3]);
  if (!target.isGpu() || !exec::isHalf(dist::getScalarType(op.getQuery())) ||
      !hasFusibleHeads(op) || shape[2] < 2 || shape[3] < 2 ||
      mayAverageValues ||
      ((usesBias(op) || op.getSoftCap()) && !(getScoreScale(op) > 0)))
    return false;
  if (usesBias(op) && !op.hasBias() &&
      2 * llvm::product_of(ArrayRef(getMaskShape(op, emitter)).drop_back()) *
              shape[3] >
          target.maxMaskBytes)
    return false;
  // The compiled program stores the dropout probability as a float.
  auto probability = static_cast<float>(op.getP());
  return op.getP() == 0 ||
         (probability > 0 && probability < 1 && !needsQueryOffset(op) &&
          shape[2] % kKeysPerWord == 0 && shape[3] % kKeysPerWord == 0 &&
          llvm::product_of(shape) / 8 <= target.maxMaskBytes &&
          llvm::product_of(shape) / kKeysPerWord <= UINT32_MAX);
}

bool supportsFusedAttentionGradients(AttentionOp op, Emitter &emitter) {
  return supportsFusedAttention(op, emitter) &&
         (!needsBiasGradient(op, emitter) ||
          2 * llvm::product_of(getScoresShape(op, emitter)) <=
              emitter.getBuilder().getTarget().maxMaskBytes);
}

} // namespace meshwright::nn
