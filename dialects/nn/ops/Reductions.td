// Ops that reduce along dimensions.

#ifndef MESHWRIGHT_DIALECTS_NN_OPS_REDUCTIONS_TD
#define MESHWRIGHT_DIALECTS_NN_OPS_REDUCTIONS_TD

include "dialects/nn/NnBase.td"

class Nn_ReductionOp<string mnemonic, string opSummary, Type type,
                     list<string> methods = ["lower", "lowerGradient"]>
    : Nn_Op<mnemonic, [SameOperandsAndResultElementType], methods> {
  let summary = opSummary # " over `dims`, by default all";
  let arguments = (ins type:$input, OptionalAttr<I64ArrayAttr>:$dims,
                       Nn_FlagAttr:$keepdim);
  let results = (outs type:$result);
  let hasVerifier = 1;
}

def Nn_SumOp : Nn_ReductionOp<"sum", "The sum", Nn_NumericTensor<>>;
def Nn_MeanOp : Nn_ReductionOp<"mean", "The mean", Nn_FloatTensor<>,
                               ["lower", "lowerGradient", "isMeanReduction"]>;

let description = "Tied elements share the gradient evenly." in {
  def Nn_MaxOp : Nn_ReductionOp<"max", "The maximum", Nn_NumericTensor<>,
                                ["lower", "expand"]>;
  def Nn_MinOp : Nn_ReductionOp<"min", "The minimum", Nn_NumericTensor<>,
                                ["lower", "expand"]>;
}

def Nn_ArgmaxOp : Nn_Op<"argmax", [], ["lower"]> {
  let summary = "The index of the first maximum along `dim`";
  let arguments = (ins Nn_NumericTensor<1>:$input, Nn_DefaultValuedAttr<Nn_Integer, "-1">:$dim);
  let results = (outs Nn_IndexTensor:$result);
  let hasVerifier = 1;
}

#endif // MESHWRIGHT_DIALECTS_NN_OPS_REDUCTIONS_TD
