// Matrix multiplication ops.

#ifndef MESHWRIGHT_DIALECTS_NN_OPS_MATMUL_TD
#define MESHWRIGHT_DIALECTS_NN_OPS_MATMUL_TD

include "dialects/nn/NnBase.td"

defvar Nn_Fp8SlotsAttr = OptionalAttr<ConfinedAttr<DenseI64ArrayAttr, [DenseArrayMinCt<3>]>>;

class Nn_MatmulLikeOp<string mnemonic>
    : Nn_Op<mnemonic, [SameOperandsAndResultElementType, Multiplies],
            ["lower", "lowerGradient", "getFlops"]> {
  let definitions = [{
    double $cppClass::getFlops() {
      double flops = 2;
      for (const ShardingRule::Factor &factor : getRule().factors)
        flops *= static_cast<double>(factor.size);
      return flops;
    }
  }];
}

def Nn_MatmulOp : Nn_MatmulLikeOp<"matmul"> {
  let summary = "Multiplies [..., m, k] by [..., k, n]; leading dimensions broadcast";
  let description = "With `keep_precision`, the strategy's `precision` does not apply to the op.";
  let arguments = (ins Nn_FloatTensor<2>:$lhs, Nn_FloatTensor<2>:$rhs,
                       Nn_FlagAttr:$transpose_lhs, Nn_FlagAttr:$transpose_rhs,
                       Nn_FlagAttr:$keep_precision);
  let results = (outs Nn_FloatTensor<>:$result);
}

def Nn_LinearOp : Nn_MatmulLikeOp<"linear"> {
  let summary = "Multiplies [..., in] by a transposed weight [out, in], and adds a bias [out]";
  let description = [{
    `keep_precision` is as for `nn.matmul`. `--select-fp8` sets `fp8_slots` to the
    indices of the scales of the input, the weight and the result's gradient, and of
    the result if the backward pass reads an FP8 copy of it.
  }];
  let arguments = (ins Nn_FloatTensor<1>:$input, Nn_FloatTensor<2>:$weight,
                       Optional<Nn_FloatTensor<>>:$bias, Nn_FlagAttr:$keep_precision,
                       Nn_Fp8SlotsAttr:$fp8_slots);
  let results = (outs Nn_FloatTensor<>:$result);
}

def Nn_AdaptedLinearOp : Nn_Op<"adapted_linear", [SameOperandsAndResultElementType, Multiplies],
                               ["lower", "lowerGradient", "getFlops"]> {
  let summary = "A linear layer with a low-rank adapter (LoRA)";
  let description = [{
    The result is `linear(input, weight, bias) + scale * linear(linear(input, down), up)`,
    for `down` [rank, in] and `up` [out, rank]. `--fuse-adapters` creates this op.
  }];
  let arguments = (ins Nn_FloatTensor<1>:$input, Nn_FloatTensor<2>:$weight, Nn_FloatTensor<2>:$down,
                       Nn_FloatTensor<2>:$up, Optional<Nn_FloatTensor<>>:$bias,
                       Nn_DefaultValuedAttr<Nn_Real, "1.0">:$scale, Nn_Fp8SlotsAttr:$fp8_slots);
  let results = (outs Nn_FloatTensor<>:$result);
}

#endif // MESHWRIGHT_DIALECTS_NN_OPS_MATMUL_TD
