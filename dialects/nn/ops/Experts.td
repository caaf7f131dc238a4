// Ops that multiply each row by one of several matrices.

#ifndef MESHWRIGHT_DIALECTS_NN_OPS_EXPERTS_TD
#define MESHWRIGHT_DIALECTS_NN_OPS_EXPERTS_TD

include "dialects/nn/NnBase.td"

def Nn_GroupedLinearOp : Nn_Op<"grouped_linear", [AllElementTypesMatch<["input", "weight", "result"]>, Multiplies],
    ["lower", "lowerGradient", "getFlops"]> {
  let summary = "Multiplies each row of [..., in] by the transposed matrix `groups` [...] of [count, out, in]";
  let description = "The rows need not be sorted by group. A row whose group is out of range gives zeros.";
  let arguments = (ins Nn_FloatTensor<1>:$input, Nn_FloatTensor<3>:$weight, Nn_IndexTensor:$groups);
  let results = (outs Nn_FloatTensor<1>:$result);
}

def Nn_ExpertsOp : Nn_Op<"experts",
    [AllElementTypesMatch<["input", "scores", "up", "down", "result"]>, Multiplies, IsolatedFromAbove],
    ["lower", "lowerGradient", "getFlops", "getIndexRange"]> {
  let summary = "Sums the MLPs `experts` [..., k] of each token of [..., width], weighted by `scores` [..., k]";
  let description = [{
    Expert e computes `linear(activation(linear(input, up[e], bias[e])), down[e])`.
    `down` is [count, width, hidden]. `up` is [count, hidden, width], or has
    2 * hidden rows if the activation has two arguments. Those are the two halves,
    or if `interleaved` the even and the odd elements.

    The activation follows the types, as a block of element-wise ops on
    `tensor<f32>` that ends with `nn.yield`. `fp8_slots` has three slots as for
    `nn.linear` for each of the two layers, or -1 if a layer stays in bf16.
  }];
  let arguments = (ins Nn_FloatTensor<1>:$input, Nn_IndexTensor:$experts, Nn_FloatTensor<1>:$scores,
                       Nn_FloatTensor<3>:$up, Nn_FloatTensor<3>:$down, Optional<Nn_FloatTensor<2>>:$bias,
                       Nn_FlagAttr:$interleaved,
                       OptionalAttr<ConfinedAttr<DenseI64ArrayAttr, [DenseArrayCount<6>]>>:$fp8_slots);
  let results = (outs Nn_FloatTensor<1>:$result);
  let regions = (region SizedRegion<1>:$activation);
  let hasVerifier = 1;
}

def Nn_YieldOp : Op<Nn_Dialect, "yield", [Pure, Terminator, HasParent<"ExpertsOp">]> {
  let summary = "Returns the value of an activation function";
  let arguments = (ins 0DTensorOf<[F32]>:$value);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

#endif // MESHWRIGHT_DIALECTS_NN_OPS_EXPERTS_TD
