// Ops that take integer indices: embedding, token selection, cross-entropy and the range check.

#ifndef MESHWRIGHT_DIALECTS_NN_OPS_LOOKUPS_TD
#define MESHWRIGHT_DIALECTS_NN_OPS_LOOKUPS_TD

include "dialects/nn/NnBase.td"

def Nn_EmbeddingOp : Nn_Op<"embedding",
    [AllElementTypesMatch<["table", "result"]>],
    ["lower", "lowerGradient", "getIndexRange"]> {
  let summary = "Gathers the rows `ids` of a [count, width] table";
  let description = "The row `padding_idx` gets no gradient.";
  let arguments = (ins Nn_IndexTensor:$ids, Nn_FloatTensor<2>:$table,
                       OptionalAttr<Nn_Integer>:$padding_idx);
  let results = (outs Nn_FloatTensor<>:$result);
  let hasVerifier = 1;
}

def Nn_SelectTokensOp : Nn_Op<"select_tokens", [AllElementTypesMatch<["input", "result"]>]> {
  let summary = "Selects distinct tokens from each row of [row, token, ...]";
  let description = [{
    `result[r, i]` is `input[r, slots[r, i]]`, or zero if that slot is out of range.
    `inverse[r, slot]` must be i for each selected slot, and -1 for the others; the
    gradient is then a selection too.
  }];
  let arguments = (ins Nn_FloatTensor<2>:$input, Nn_IndexTensor:$slots, Nn_IndexTensor:$inverse);
  let results = (outs Nn_FloatTensor<>:$result);
}

def Nn_CrossEntropyOp : Nn_Op<"cross_entropy",
    [AllElementTypesMatch<["logits", "result"]>], ["expand", "getIndexRange", "isMeanReduction"]> {
  let summary = "The cross-entropy of logits [..., classes] and labels [...]";
  let description = [{
    The mean is over the labels that are not `ignore_index`, counted on all
    ranks and micro-batches. It expands into simpler ops, so that the classes
    can be sharded without gathering the logits; those ops fuse into one kernel.
  }];
  let arguments = (ins Nn_FloatTensor<1>:$logits, Nn_IndexTensor:$labels,
      Nn_DefaultValuedAttr<Nn_Integer, "-100">:$ignore_index,
      Nn_DefaultValuedAttr<Nn_Probability, "0.0">:$label_smoothing,
      Nn_DefaultValuedAttr<Nn_KeywordAttr<["mean", "sum", "none"]>, "\"mean\"">:$reduction);
  let results = (outs Nn_FloatTensor<>:$result);
}

def Nn_CheckIndexOp : Nn_Op<"check_index", [SameOperandsAndResultElementType],
    ["lower", "getIndexRange"]> {
  let summary = "Returns `indices`, and fails the step if one is out of range";
  let description = [{
    Each index must be in [0, `limit`) or equal `ignore_index`. Otherwise the
    step applies no update, and the run reports this op's location. The compiler
    sets `id`, and adds this check to `nn.embedding` and `nn.cross_entropy`.
  }];
  let arguments = (ins Nn_IndexTensor:$indices, Nn_Integer:$limit,
      OptionalAttr<Nn_Integer>:$ignore_index, Nn_DefaultValuedAttr<Nn_Integer, "0">:$id);
  let results = (outs Nn_IndexTensor:$result);
  let hasVerifier = 1;
}

#endif // MESHWRIGHT_DIALECTS_NN_OPS_LOOKUPS_TD
