// Call ops that open a name scope. `--annotate` inlines them.

#ifndef MESHWRIGHT_DIALECTS_NN_OPS_SCOPES_TD
#define MESHWRIGHT_DIALECTS_NN_OPS_SCOPES_TD

include "dialects/nn/NnBase.td"

class Nn_ScopeOp<string mnemonic, string countFormat = "">
    : Op<Nn_Dialect, mnemonic,
         [DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let results = (outs Variadic<Nn_AnyTensor<>>:$outputs);
  let assemblyFormat = "$scope " # countFormat # [{ $callee `(` $inputs `)` attr-dict
    `:` functional-type($inputs, $outputs)
  }];
}

def Nn_CallOp : Nn_ScopeOp<"call"> {
  let summary = "Calls a function in a nested name scope";
  let description = [{
    In `nn.call "mlp" @feed_forward(%x) : ...` the function's parameter
    "up.weight" is "mlp.up.weight", and a strategy can name the result "mlp".
    Further results are "mlp.1" and so on.
  }];
  let arguments = (ins StrAttr:$scope, FlatSymbolRefAttr:$callee,
                       Variadic<Nn_AnyTensor<>>:$inputs);
}

def Nn_RepeatOp : Nn_ScopeOp<"repeat", "$count `times`"> {
  let summary = "Calls a function `count` times, passing each call the previous results";
  let description = [{
    `nn.repeat "h" 12 times @layer(%x, %mask) : ...` calls it in the scopes
    "h.0" to "h.11". The results of each call are the first operands of the next.
  }];
  let arguments = (ins StrAttr:$scope, ConfinedAttr<I64Attr, [IntPositive]>:$count,
                       FlatSymbolRefAttr:$callee, Variadic<Nn_AnyTensor<>>:$inputs);
}

#endif // MESHWRIGHT_DIALECTS_NN_OPS_SCOPES_TD
