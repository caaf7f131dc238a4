// Ops that sort, accumulate or move elements along a dimension.

#ifndef MESHWRIGHT_DIALECTS_NN_OPS_INDEXING_TD
#define MESHWRIGHT_DIALECTS_NN_OPS_INDEXING_TD

include "dialects/nn/NnBase.td"

def Nn_ArgsortOp : Nn_Op<"argsort", [], ["lower"]> {
  let summary = "The indices that sort the last dimension, or the first `count` of them";
  let description = [{
    Equal elements keep their order, and NaN is greater than every number. With
    `descending` and `count`, the op is a top-k.
  }];
  let arguments = (ins Nn_NumericTensor<1>:$input, Nn_FlagAttr:$descending, OptionalAttr<Nn_Integer>:$count);
  let results = (outs Nn_IndexTensor:$result);
  let hasVerifier = 1;
}

def Nn_CumsumOp : Nn_Op<"cumsum", [SameOperandsAndResultElementType]> {
  let summary = "The inclusive prefix sums along the last dimension";
  let arguments = (ins Nn_NumericTensor<1>:$input);
  let results = (outs Nn_NumericTensor<1>:$result);
}

def Nn_GatherOp : Nn_Op<"gather", [AllElementTypesMatch<["input", "result"]>],
    ["lower", "lowerGradient", "getIndexRange"]> {
  let summary = "Selects the rows `indices` [..., m] of [..., n, width]";
  let arguments = (ins Nn_IndexTensor:$indices, Nn_NumericTensor<2>:$input);
  let results = (outs Nn_NumericTensor<2>:$result);
}

def Nn_ScatterOp : Nn_Op<"scatter", [AllElementTypesMatch<["input", "result"]>],
    ["lower", "lowerGradient", "getIndexRange"]> {
  let summary = "Sums the rows of [..., m, width] into the rows `indices` [..., m] of [..., n, width]";
  let description = [{
    With `maximum`, it takes the maximum of integers instead. A row without an
    index is then the type's minimum.
  }];
  let arguments = (ins Nn_IndexTensor:$indices, Nn_NumericTensor<2>:$input, Nn_FlagAttr:$maximum);
  let results = (outs Nn_NumericTensor<2>:$result);
  let hasVerifier = 1;
}

#endif // MESHWRIGHT_DIALECTS_NN_OPS_INDEXING_TD
