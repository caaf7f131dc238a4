// Ops without operands: parameters, inputs and constants.

#ifndef MESHWRIGHT_DIALECTS_NN_OPS_SOURCES_TD
#define MESHWRIGHT_DIALECTS_NN_OPS_SOURCES_TD

include "dialects/nn/NnBase.td"

class Nn_SourceOp<string mnemonic, list<string> methods = ["lower"]>
    : Nn_Op<mnemonic, [], methods> {
  let results = (outs Nn_AnyTensor<>:$result);
  let definitions = [{
    ShardingRule $cppClass::getRule() {
      ShardingRule rule;
      rule.results = {rule.addParallelFactors(dist::getGlobalShape(getResult()))};
      return rule;
    }
  }];
}

def Nn_ParameterOp : Nn_SourceOp<"parameter"> {
  let summary = "A weight, with its name and its initializer";
  let description = [{
    `nn.parameter "up.weight" normal(0.0, 0.02) : tensor<64x16xf32>`. The
    initializer is `zeros`, `ones`, `constant(c)`, `uniform(low, high)` or
    `normal(mean, stddev)`; its values depend only on the seed and the name.
    An `external` parameter has no initializer, and a run must load it.
    A trained parameter is f32. One marked `frozen` has any type, and gets no
    gradient. Parameters with the same name are the same weight.
  }];
  let arguments = (ins StrAttr:$label,
      Nn_KeywordAttr<["zeros", "ones", "constant", "uniform", "normal", "external"]>:$init,
      DenseF64ArrayAttr:$init_arguments, UnitAttr:$frozen);
  let assemblyDefinitions = "";
  let hasVerifier = 1;
}

def Nn_InputOp : Nn_SourceOp<"input", []> {
  let summary = "A model argument, after `--annotate`";
  let arguments = (ins StrAttr:$label, OptionalAttr<Nn_Integer>:$limit,
                       OptionalAttr<Nn_Integer>:$ignored);
  let assemblyDefinitions = "";
  let hasCustomAssemblyFormat = 0;
  let assemblyFormat = "$label attr-dict `:` type($result)";
}

def Nn_ConstantOp : Nn_SourceOp<"constant"> {
  let summary = "A tensor filled with one value: `nn.constant 0.5 : tensor<4xf32>`";
  let arguments = (ins Nn_Real:$value);
  let assemblyDefinitions = "";
}

def Nn_IotaOp : Nn_SourceOp<"iota"> {
  let summary = "Each element's index along `dim`";
  let arguments = (ins Nn_DefaultValuedAttr<Nn_Integer, "0">:$dim);
  let results = (outs Nn_NumericTensor<1>:$result);
  let hasVerifier = 1;
}

#endif // MESHWRIGHT_DIALECTS_NN_OPS_SOURCES_TD
