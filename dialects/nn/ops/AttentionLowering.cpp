#include "dialects/nn/ops/AttentionLowering.h"

#include <cmath>

using namespace mlir;

namespace meshwright::nn {

double getScoreScale(AttentionOp op) {
  return op.getScale().value_or(
      1 / std::sqrt(dist::getGlobalShape(op.getQuery())[3]));
}

bool hasUnshardedQueries(AttentionOp op) {
  return dist::getMeshAxes(dist::getLayout(op.getQuery()).dims[2]).empty();
}

Shape getScoresShape(AttentionOp op, Emitter &emitter) {
  Shape shape = emitter.getLocalShape(op.getQuery());
  shape.back() = emitter.getLocalShape(op.getKey())[2];
  return shape;
}

Shape getMaskShape(AttentionOp op, Emitter &emitter) {
  Shape shape = emitter.getLocalShape(op.getMask());
  shape.insert(shape.begin(), 4 - shape.size(), 1);
  return shape;
}

Array getScorePositions(AttentionOp op, Emitter &emitter) {
  Value query = op.getQuery();
  return emitter.emitGlobalIndices(
      {{query, 0}, {query, 1}, {query, 2}, {op.getKey(), 2}});
}

std::pair<Array, Array> getQueryAndKeyPositions(AttentionOp op,
                                                Emitter &emitter) {
  Type i32 = emitter.getBuilder().getI32Type();
  Array query = emitter.emitGlobalIndices({{op.getQuery(), 2}}, i32);
  return {reshape(query, {query.size(), 1}),
          emitter.emitGlobalIndices({{op.getKey(), 2}}, i32)};
}

std::pair<Array, Array> getKeyRanges(AttentionOp op, Emitter &emitter) {
  exec::Builder &builder = emitter.getBuilder();
  int64_t keyLength = dist::getGlobalShape(op.getKey())[2];
  Array query = getQueryAndKeyPositions(op, emitter).first;
  Array begin = builder.createConstant({}, builder.getI32Type(), 0),
        end = builder.createConstant({}, builder.getI32Type(),
                                     static_cast<double>(keyLength));
  if (op.hasKeyRanges()) {
    begin = slice(emitter.getLocalArray(op.getMask()), 3, 0, 1);
    end = slice(emitter.getLocalArray(op.getMask()), 3, 1, 2);
  }
  if (op.getCausal())
    end = minimum(end, query + 1);
  if (op.getWindow()) {
    // The limit keeps the sum within i32.
    auto window =
        static_cast<double>(std::min<int64_t>(*op.getWindow(), 1 << 30));
    begin = maximum(begin, query + (1 - window));
    end = minimum(end, query + window);
  }
  return {begin, end};
}

Array getSinkScores(AttentionOp op, Emitter &emitter) {
  Array sinks = upcastToF32(emitter.getLocalArray(op.getSinks()));
  return reshape(sinks, {sinks.size(), 1, 1});
}

double estimateKeyCount(AttentionOp op) {
  // The ranges are data. This is typical of fine-tuning sets.
  constexpr double kKeysPerPackedQuery = 512;
  auto keyLength = static_cast<double>(dist::getGlobalShape(op.getKey())[2]);
  double count = op.getCausal() ? keyLength / 2 : keyLength;
  if (op.getWindow())
    count = std::min(count, static_cast<double>(*op.getWindow()) *
                                (op.getCausal() ? 1 : 2));
  return op.hasKeyRanges() ? std::min(count, kKeysPerPackedQuery) : count;
}

Arrays AttentionOp::lower(Emitter &emitter) {
  if (emitter.getLocalArray(getQuery()).size() == 0)
    return {emitter.emitZerosLike(getResult())};
  return {supportsFusedAttention(*this, emitter)
              ? emitFusedAttention(*this, emitter)
              : emitChunkedAttention(*this, emitter)};
}

Arrays AttentionOp::lowerGradient(Emitter &emitter, ArrayRef<Array> gradients) {
  if (emitter.getLocalArray(getQuery()).size() == 0)
    return llvm::map_to_vector<3>(getOperands(), [&](Value operand) {
      return emitter.emitZerosLike(operand);
    });
  return supportsFusedAttentionGradients(*this, emitter)
             ? emitFusedAttentionGradients(*this, emitter, gradients[0])
             : emitChunkedAttentionGradients(*this, emitter, gradients[0]);
}

} // namespace meshwright::nn
