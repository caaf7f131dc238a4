// Ops that rearrange elements without computing on them.

#ifndef MESHWRIGHT_DIALECTS_NN_OPS_SHAPES_TD
#define MESHWRIGHT_DIALECTS_NN_OPS_SHAPES_TD

include "dialects/nn/NnBase.td"

class Nn_ShapeOp<string mnemonic, string opSummary>
    : Nn_Op<mnemonic, [SameOperandsAndResultElementType, DataMovement]> {
  let summary = opSummary;
  let arguments = (ins Nn_AnyTensor<>:$input);
  let results = (outs Nn_AnyTensor<>:$result);
  let hasVerifier = 1;
}

let hasFolder = 1 in
def Nn_ReshapeOp : Nn_ShapeOp<"reshape",
    "Reshapes to the result's shape, in row-major order">;

def Nn_BroadcastOp : Nn_ShapeOp<"broadcast", "Broadcasts to the result's shape"> {
  let hasVerifier = 0;
}

def Nn_TransposeOp : Nn_ShapeOp<"transpose",
    "Dimension i of the result is dimension `dims[i]` of the input"> {
  let arguments = (ins Nn_AnyTensor<>:$input, I64ArrayAttr:$dims);
  let hasFolder = 1;
}

def Nn_SliceOp : Nn_ShapeOp<"slice",
    "Extracts the index range [`start`, `end`) along `dim`"> {
  let arguments = (ins Nn_AnyTensor<1>:$input, Nn_Integer:$dim, Nn_Integer:$start,
                       Nn_Integer:$end);
}

def Nn_SplitOp : Nn_ShapeOp<"split", "Splits `dim` into parts of the given sizes"> {
  let arguments = (ins Nn_AnyTensor<1>:$input, Nn_Integer:$dim, I64ArrayAttr:$sizes);
  let results = (outs Variadic<Nn_AnyTensor<>>:$parts);
}

def Nn_ConcatOp : Nn_ShapeOp<"concat", "Concatenates its operands along `dim`"> {
  let arguments = (ins Variadic<Nn_AnyTensor<1>>:$inputs, Nn_Integer:$dim);
}

#endif // MESHWRIGHT_DIALECTS_NN_OPS_SHAPES_TD
