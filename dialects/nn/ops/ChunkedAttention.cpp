// Lowers `nn.attention` to matmuls and softmaxes over chunks of queries. This
// lowering supports every device, element type, shape and mask.

#include "dialects/nn/ops/AttentionLowering.h"

#include <algorithm>
#include <limits>

using namespace mlir;

namespace meshwright::nn {

namespace {

/// Emits matmuls and a softmax for each chunk of queries. The backward pass
/// recomputes the attention probabilities.
class ChunkedAttentionLowering {
public:
  ChunkedAttentionLowering(AttentionOp op, Emitter &emitter)
      : op(op), emitter(emitter), query(emitter.getLocalArray(op.getQuery())),
        key(emitter.getLocalArray(op.getKey())),
        value(emitter.getLocalArray(op.getValue())),
        f32Type(emitter.getBuilder().getF32Type()) {}

  Array forward() {
    SmallVector<Array> chunkResults;
    for (Chunk chunk : getChunks()) {
      Array droppedProbabilities =
          applyDropout(chunk, computeSoftmax(chunk).probabilities);
      chunkResults.push_back(multiplyGrouped(droppedProbabilities,
                                             sliceKeys(chunk, value),
                                             query.getElementType()));
    }
    return concat(chunkResults, 2);
  }

  Arrays backward(const Array &outputGradient) {
    SmallVector<Array> queryGradients, maskGradients;
    Array keyGradient, valueGradient, sinkGradient;
    for (Chunk chunk : getChunks()) {
      Array outputGradientChunk = sliceQueries(chunk, outputGradient);
      auto [probabilities, sinkProbabilities, tanhs] = computeSoftmax(chunk);
      Array probabilityGradient = applyDropout(
          chunk, multiplyGrouped(outputGradientChunk,
                                 transpose(sliceKeys(chunk, value)), f32Type));
      Array meanGradient = sum(probabilityGradient * probabilities, -1);
      Array scoreGradient =
          probabilities * (probabilityGradient - meanGradient);
      Array scaledScoreGradient = convert(
          (tanhs ? scoreGradient * fma(-tanhs, tanhs, 1) : scoreGradient) *
              getScoreScale(op),
          query.getElementType());
      if (sinkProbabilities) {
        Array term = flatten(sum(-sinkProbabilities * meanGradient, {0, 2}));
        sinkGradient = sinkGradient ? sinkGradient + term : term;
      }
      valueGradient = accumulateKvGradient(valueGradient,
                                           applyDropout(chunk, probabilities),
                                           outputGradientChunk);
      keyGradient = accumulateKvGradient(keyGradient, scaledScoreGradient,
                                         sliceQueries(chunk, query));
      queryGradients.push_back(multiplyGrouped(
          scaledScoreGradient, sliceKeys(chunk, key), query.getElementType()));
      if (op.hasBias())
        maskGradients.push_back(computeMaskGradient(scoreGradient));
    }
    Arrays gradients{concat(queryGradients, 2),
                     pad(keyGradient, 2, 0, key.getDimSize(2)),
                     pad(valueGradient, 2, 0, key.getDimSize(2))};
    if (op.getMask())
      gradients.push_back(combineMaskGradients(maskGradients));
    gradients.push_back(sinkGradient);
    return gradients;
  }

private:
  /// The queries [begin, end), which attend only to the first `keyCount` keys.
  struct Chunk {
    int64_t begin, end, keyCount;
  };

  SmallVector<Chunk> getChunks() {
    constexpr int64_t kQueriesPerChunk = 128;
    // Round up to at most four distinct key counts, because each count needs
    // separate kernels.
    int64_t keyCountMultiple =
        llvm::divideCeilSigned(key.getDimSize(2), 4 * kQueriesPerChunk) *
        kQueriesPerChunk;
    SmallVector<Chunk> chunks;
    for (int64_t begin = 0; begin < query.getDimSize(2);
         begin += kQueriesPerChunk) {
      int64_t end = std::min(begin + kQueriesPerChunk, query.getDimSize(2)),
              keyCount = key.getDimSize(2);
      if (op.getCausal() && hasUnshardedQueries(op) && !op.getFiniteMask())
        keyCount =
            std::min(keyCount, llvm::divideCeilSigned(end, keyCountMultiple) *
                                   keyCountMultiple);
      chunks.push_back({begin, end, keyCount});
    }
    return chunks;
  }

  static Array sliceQueries(Chunk chunk, const Array &x) {
    return slice(x, 2, chunk.begin, chunk.end);
  }
  static Array sliceKeys(Chunk chunk, const Array &x) {
    return slice(x, 2, 0, chunk.keyCount);
  }
  /// Broadcasts `x` to the shape of the scores, and returns the slice for
  /// `chunk`.
  Array sliceScores(Chunk chunk, const Array &x) {
    Array scores = broadcast(x, getScoresShape(op, emitter));
    return slice(sliceQueries(chunk, scores), 3, 0, chunk.keyCount);
  }

  /// Folds the query heads that share a key/value head into the row dimension.
  Array groupByKvHead(const Array &x) {
    return convert(
        reshape(x, {x.shape[0], key.shape[1],
                    x.shape[1] / key.shape[1] * x.shape[2], x.shape[3]}),
        query.getElementType());
  }
  Array multiplyGrouped(const Array &perQueryHead, const Array &perKvHead,
                        Type type) {
    Shape shape = perQueryHead.shape;
    shape.back() = perKvHead.getDimSize(-1);
    return reshape(matmul(groupByKvHead(perQueryHead), perKvHead, type), shape);
  }
  /// Adds `transpose(probabilities) @ queryRows` to `accumulator`, which is
  /// null for the first chunk.
  Array accumulateKvGradient(const Array &accumulator,
                             const Array &probabilities,
                             const Array &queryRows) {
    Array left = transpose(groupByKvHead(probabilities));
    return accumulator ? addMatmul(pad(accumulator, 2, 0, left.getDimSize(2)),
                                   left, groupByKvHead(queryRows))
                       : matmul(left, groupByKvHead(queryRows), f32Type);
  }

  /// Returns null if the queries of `chunk` see all keys.
  Array computeVisibility(Chunk chunk) {
    auto [queries, keys] = getQueryAndKeyPositions(op, emitter);
    keys = sliceScores(chunk, keys);
    Array isVisible;
    if (op.hasKeyRanges() || op.getWindow()) {
      auto [begin, end] = getKeyRanges(op, emitter);
      isVisible = (sliceScores(chunk, begin) <= keys) &
                  (keys < sliceScores(chunk, end));
    } else if (op.getCausal()) {
      isVisible = keys <= sliceScores(chunk, queries);
    }
    if (!op.getMask() || op.hasKeyRanges() || op.hasBias())
      return isVisible;
    Array mask = sliceScores(chunk, emitter.getLocalArray(op.getMask()));
    return isVisible ? isVisible & mask : mask;
  }

  struct Softmax {
    /// The last two are null without sinks, and without a soft cap.
    Array probabilities, sinkProbabilities, tanhs;
  };
  Softmax computeSoftmax(Chunk chunk) {
    constexpr double kInfinity = std::numeric_limits<double>::infinity(),
                     kLowest = std::numeric_limits<float>::lowest();
    Array scores = multiplyGrouped(sliceQueries(chunk, query),
                                   transpose(sliceKeys(chunk, key)), f32Type) *
                   getScoreScale(op);
    Array tanhs;
    if (std::optional<double> softCap = op.getSoftCap()) {
      tanhs = tanh(scores * (1 / *softCap));
      scores = tanhs * *softCap;
    }
    if (op.hasBias())
      scores = scores + sliceScores(chunk, emitter.getLocalArray(op.getMask()));
    if (Array isVisible = computeVisibility(chunk))
      scores = op.getFiniteMask() ? select(isVisible, scores, scores + kLowest)
                                  : select(isVisible, scores, -kInfinity);
    // Clamping `rowMax` and the row sum makes a fully masked row zero instead
    // of NaN.
    Array rowMax = maximum(reduce(scores, -1, ReductionKind::Max), kLowest);
    if (op.getSinks())
      rowMax = maximum(rowMax, getSinkScores(op, emitter));
    Array exponentials = exp(scores - rowMax), rowSum = sum(exponentials, -1);
    Array sinkTerms =
        op.getSinks() ? exp(getSinkScores(op, emitter) - rowMax) : Array();
    Array factor = 1 / maximum(sinkTerms ? rowSum + sinkTerms : rowSum, 1);
    return {exponentials * factor, sinkTerms ? sinkTerms * factor : Array(),
            tanhs};
  }

  Array applyDropout(Chunk chunk, const Array &x) {
    return emitter.emitDropout(
        x, sliceScores(chunk, getScorePositions(op, emitter)), op.getP(),
        op.getStream());
  }

  Array computeMaskGradient(const Array &scoreGradient) {
    Shape shape = getMaskShape(op, emitter);
    if (shape[2] != 1)
      shape[2] = scoreGradient.getDimSize(2);
    return sumTo(pad(scoreGradient, 3, 0, key.getDimSize(2)), shape);
  }
  Array combineMaskGradients(ArrayRef<Array> chunkResults) {
    return chunkResults.empty()
               ? Array()
               : sumTo(concat(chunkResults, 2), getMaskShape(op, emitter));
  }

  AttentionOp op;
  Emitter &emitter;
  Array query, key, value;
  Type f32Type;
};

} // namespace

Array emitChunkedAttention(AttentionOp op, Emitter &emitter) {
  return ChunkedAttentionLowering(op, emitter).forward();
}

Arrays emitChunkedAttentionGradients(AttentionOp op, Emitter &emitter,
                                     const Array &outputGradient) {
  return ChunkedAttentionLowering(op, emitter).backward(outputGradient);
}

} // namespace meshwright::nn
