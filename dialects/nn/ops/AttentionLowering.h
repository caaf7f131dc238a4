// The fused and the chunked lowering of `nn.attention`, and their shared
// helpers. The op uses the fused lowering wherever it is supported.

#ifndef MESHWRIGHT_DIALECTS_NN_OPS_ATTENTIONLOWERING_H
#define MESHWRIGHT_DIALECTS_NN_OPS_ATTENTIONLOWERING_H

#include "dialects/nn/Nn.h"

#include <utility>

namespace meshwright::nn {

/// Returns the `scale` of `op`, which defaults to `1 / sqrt(headDim)`.
double getScoreScale(AttentionOp op);
/// Returns whether each rank has the full sequence dimension of the query.
bool hasUnshardedQueries(AttentionOp op);
/// Returns the local shape [batch, head, query, key] of the scores.
Shape getScoresShape(AttentionOp op, Emitter &emitter);
/// Returns the local shape of the mask, with leading 1s added up to rank 4.
Shape getMaskShape(AttentionOp op, Emitter &emitter);
/// Returns the row-major global index of each local score.
Array getScorePositions(AttentionOp op, Emitter &emitter);
/// Returns the global sequence indices of the local queries and keys, with
/// shapes [queryLength, 1] and [keyLength].
std::pair<Array, Array> getQueryAndKeyPositions(AttentionOp op,
                                                Emitter &emitter);
/// Returns the keys [begin, end) that `causal`, `window` and an i32 mask leave
/// to each query, as two i32 arrays that broadcast to [batch, 1, query, 1].
std::pair<Array, Array> getKeyRanges(AttentionOp op, Emitter &emitter);
/// Returns the sinks as f32 [head, 1, 1].
Array getSinkScores(AttentionOp op, Emitter &emitter);
/// Returns the approximate mean number of keys per query.
double estimateKeyCount(AttentionOp op);

/// Returns whether `exec.attention` supports the head sizes of `op`.
bool hasFusibleHeads(AttentionOp op);
/// Returns whether `exec.attention` supports the target, element type, local
/// shapes and masks of `op`.
bool supportsFusedAttention(AttentionOp op, Emitter &emitter);
bool supportsFusedAttentionGradients(AttentionOp op, Emitter &emitter);
Array emitFusedAttention(AttentionOp op, Emitter &emitter);
/// Returns the gradients of the query, key and value.
Arrays emitFusedAttentionGradients(AttentionOp op, Emitter &emitter,
                                   const Array &outputGradient);

Array emitChunkedAttention(AttentionOp op, Emitter &emitter);
/// Returns the gradients of the query, key, value and mask. The last is null if
/// `op` has no mask.
Arrays emitChunkedAttentionGradients(AttentionOp op, Emitter &emitter,
                                     const Array &outputGradient);

} // namespace meshwright::nn

#endif // MESHWRIGHT_DIALECTS_NN_OPS_ATTENTIONLOWERING_H
