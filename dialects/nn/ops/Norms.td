// Normalization and softmax ops.

#ifndef MESHWRIGHT_DIALECTS_NN_OPS_NORMS_TD
#define MESHWRIGHT_DIALECTS_NN_OPS_NORMS_TD

include "dialects/nn/NnBase.td"

def Nn_LayerNormOp : Nn_Op<"layer_norm", [SameOperandsAndResultElementType]> {
  let summary = "Normalizes the last dimension, with an optional weight and bias";
  let arguments = (ins Nn_FloatTensor<1>:$input, Variadic<Nn_FloatTensor<>>:$affine,
                       Nn_DefaultValuedAttr<Nn_Real, "1e-5">:$eps);
  let results = (outs Nn_FloatTensor<>:$result);
}

def Nn_RmsNormOp : Nn_Op<"rms_norm", [SameOperandsAndResultElementType]> {
  let summary = "Divides the last dimension by its root mean square";
  let arguments = (ins Nn_FloatTensor<1>:$input, Optional<Nn_FloatTensor<>>:$weight,
                       Nn_DefaultValuedAttr<Nn_Real, "1e-6">:$eps);
  let results = (outs Nn_FloatTensor<>:$result);
}

class Nn_SoftmaxLikeOp<string mnemonic, string opSummary>
    : Nn_Op<mnemonic, [SameOperandsAndResultElementType]> {
  let summary = opSummary;
  let arguments = (ins Nn_FloatTensor<1>:$input, Nn_DefaultValuedAttr<Nn_Integer, "-1">:$dim);
  let results = (outs Nn_FloatTensor<>:$result);
  let hasVerifier = 1;
}

def Nn_SoftmaxOp : Nn_SoftmaxLikeOp<"softmax", "Softmax along `dim`">;
def Nn_LogSoftmaxOp
    : Nn_SoftmaxLikeOp<"log_softmax", "The logarithm of softmax along `dim`">;

#endif // MESHWRIGHT_DIALECTS_NN_OPS_NORMS_TD
