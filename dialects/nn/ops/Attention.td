// Attention and rotary position embedding.

#ifndef MESHWRIGHT_DIALECTS_NN_OPS_ATTENTION_TD
#define MESHWRIGHT_DIALECTS_NN_OPS_ATTENTION_TD

include "dialects/nn/NnBase.td"

def Nn_AttentionOp : Nn_Op<"attention",
    [AllElementTypesMatch<["query", "key", "value", "result"]>, Multiplies,
     HasDropout], ["lower", "lowerGradient", "getFlops"]> {
  let summary = "Scaled dot-product attention on [batch, head, sequence, head_dim]";
  let description = [{
    `key` and `value` may have fewer heads than `query`; consecutive query heads
    then share one key/value head (grouped-query attention). `mask` broadcasts
    to [batch, head, query, key]. An i1 mask is true where the query may attend
    to the key, and a floating-point mask is added to the scores. An i32 mask
    is [batch, 1, query, 2], the keys [begin, end) of each query. With `window`,
    query i sees key j only if |i - j| < `window`. The output for
    a fully masked query is zero. `scale` defaults to `1 / sqrt(head_dim)`, and
    `p` is the dropout probability of the attention probabilities. Only masks,
    up to `memory.mask_bytes`, use memory that is quadratic in the sequence
    length.

    With `soft_cap` c, a score s becomes `c * tanh(s / c)` before the mask. With
    `has_sinks`, the last operand is [head]: a further score in each softmax, which
    has no value. With `finite_mask`, a masked score gets the smallest finite f32
    added instead, so a fully masked query averages all values.
  }];
  let arguments = (ins Nn_FloatTensor<4>:$query, Nn_FloatTensor<4>:$key,
                       Nn_FloatTensor<4>:$value,
                       Variadic<AnyTypeOf<[Nn_MaskTensor, Nn_FloatTensor<>, Nn_TensorOf<[I32], "tensor of i32">]>>:$mask_and_sinks,
                       Nn_FlagAttr:$causal, OptionalAttr<Nn_Real>:$scale,
                       Nn_DefaultValuedAttr<Nn_Probability, "0.0">:$p,
                       Nn_DefaultValuedAttr<Nn_Integer, "0">:$stream,
                       OptionalAttr<Nn_Integer>:$window, OptionalAttr<Nn_Real>:$soft_cap,
                       Nn_FlagAttr:$has_sinks, Nn_FlagAttr:$finite_mask);
  let results = (outs Nn_FloatTensor<>:$result);
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// Each is null if absent.
    ::mlir::Value getMask() {
      return getMaskAndSinks().size() > size_t{getHasSinks()} ? getMaskAndSinks().front() : nullptr;
    }
    ::mlir::Value getSinks() {
      return getHasSinks() && !getMaskAndSinks().empty() ? getMaskAndSinks().back() : nullptr;
    }
    bool hasBias() { return getMask() && dist::getScalarType(getMask()).isFloat(); }
    bool hasKeyRanges() { return getMask() && dist::getScalarType(getMask()).isInteger(32); }
  }];
}

def Nn_SequenceMaskOp : Nn_Op<"sequence_mask", [], ["lower"]> {
  let summary = "The attention mask of packed sequences, from their [batch, length] positions";
  let description = [{
    The result is [batch, 1, query, key], and is true where both are in the same
    sequence. A sequence starts wherever a position is not its predecessor plus 1.
  }];
  let arguments = (ins Nn_IndexTensor:$positions);
  let results = (outs Nn_MaskTensor:$result);
  let hasVerifier = 1;
}

def Nn_RotaryOp : Nn_Op<"rotary", [AllElementTypesMatch<["input", "result"]>]> {
  let summary = "Rotary position embedding of [..., sequence, head_dim]";
  let description = [{
    As in Llama, each pair of elements `i` and `i + head_dim / 2` is rotated by
    the angle `position * base^(-2i / head_dim)`. `positions` broadcasts to
    [..., sequence, 1], and defaults to the index along the sequence.
  }];
  let arguments = (ins Nn_FloatTensor<2>:$input, Optional<Nn_IndexTensor>:$positions,
                       Nn_DefaultValuedAttr<Nn_Real, "10000.0">:$base);
  let results = (outs Nn_FloatTensor<>:$result);
  let hasVerifier = 1;
}

#endif // MESHWRIGHT_DIALECTS_NN_OPS_ATTENTION_TD
