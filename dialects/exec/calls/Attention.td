// The fused attention library calls.

#ifndef MESHWRIGHT_DIALECTS_EXEC_CALLS_ATTENTION_TD
#define MESHWRIGHT_DIALECTS_EXEC_CALLS_ATTENTION_TD

include "dialects/exec/ExecBase.td"


def Exec_AttentionAttr : Exec_StructAttr<"Attention", "attention"> {
  let summary = "The sizes and options that the forward and backward calls share";
  let parameters = (ins "int64_t":$batch_size, "int64_t":$head_count,
                        "int64_t":$kv_head_count, "int64_t":$query_length,
                        "int64_t":$key_length, "int64_t":$head_dim,
                        "::mlir::FloatAttr":$scale, "bool":$causal,
                        "::mlir::FloatAttr":$dropout,
                        DefaultValuedParameter<"int64_t", "0">:$mean_key_count,
                        OptionalParameter<"::mlir::FloatAttr">:$soft_cap);
}

class Exec_AttentionOpBase<string mnemonic, dag extraOperands>
    : Exec_LibraryOp<mnemonic, ["supportsLayout", "getFlops", "getRequiredStream"],
                     [AttrSizedOperandSegments]> {
  let description = [{
    `query`, `key`, `value` and `output` are [batch, sequence, head, head_dim],
    and `logSumExp` is the dense f32 [batch, head, query]. `keyRanges` is the i32
    [batch, query, 2], the keys [begin, end) of each query; `mean_key_count`
    estimates their number. `bias` and the masks are [batch, head, query, key].
    The masks require dropout, and hold one bit per key in i32 words: `mask` is set
    for unmasked keys, and `dropoutMask` for the probabilities that are kept.
    `bias` and `soft_cap` require key ranges or dropout.
  }];
  let arguments = !con(
      (ins Optional<Exec_Array>:$keyRanges, Optional<Exec_Array>:$bias,
           Optional<Exec_Array>:$mask, Optional<Exec_Array>:$dropoutMask,
           Exec_Array:$query, Exec_Array:$key, Exec_Array:$value),
      extraOperands, (ins Exec_AttentionAttr:$config));
  string leadingFormat = [{
    $config (`key_ranges` $keyRanges^ `:` type($keyRanges))? (`bias` $bias^ `:` type($bias))?
    (`mask` $mask^ `:` type($mask))? (`dropout_mask` $dropoutMask^ `:` type($dropoutMask))?
    `(` $query `,` $key `,` $value
  }];
}

def Exec_AttentionOp : Exec_AttentionOpBase<"attention", (ins)> {
  let summary = "Fused scaled dot-product attention in half precision";
  let results = (outs Exec_Array:$output, Exec_Array:$logSumExp);
  let assemblyFormat = leadingFormat # [{
    `)` attr-dict `:` type($query) `,` type($key) `,` type($value) `->` type(results)
  }];
}

def Exec_AttentionBackwardOp : Exec_AttentionOpBase<"attention_backward",
    (ins Exec_Array:$output, Exec_Array:$logSumExp, Exec_Array:$outputGradient)> {
  let summary = "The gradients of `exec.attention`";
  let results = (outs Exec_Array:$queryGradient, Exec_Array:$keyGradient, Exec_Array:$valueGradient,
                      Optional<Exec_Array>:$biasGradient);
  let assemblyFormat = leadingFormat # [{
    `,` $output `,` $logSumExp `,` $outputGradient `)` attr-dict `:` type($query) `,` type($key) `,`
    type($value) `,` type($output) `,` type($logSumExp) `,` type($outputGradient) `->` type(results)
  }];
}

#endif // MESHWRIGHT_DIALECTS_EXEC_CALLS_ATTENTION_TD
