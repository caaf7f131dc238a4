// Optimizer update ops.

#ifndef MESHWRIGHT_DIALECTS_NN_OPS_OPTIMIZERS_TD
#define MESHWRIGHT_DIALECTS_NN_OPS_OPTIMIZERS_TD

include "dialects/nn/NnBase.td"

class Nn_OptimizerOp<string mnemonic, string opSummary, dag hyperparameters,
                     bit perTensor = 0>
    : Op<Nn_Dialect, mnemonic, [DeclareOpInterfaceMethods<Nn_UpdateOp>]> {
  let summary = opSummary;
  let description = [{
    `--differentiate` appends one for each trained parameter. Gradient clipping
    and the learning rate schedule apply to all updates, and are in the strategy.

    With `input_row`, each step reads the real hyperparameters from that row of
    the input `optimizer.hyperparameters`. The attributes then only decide which
    optimizer state exists.
  }];
  let arguments = !con((ins Nn_FloatTensor<>:$weight, Nn_FloatTensor<>:$gradient,
                            Nn_Real:$lr, Nn_Real:$weight_decay), hyperparameters,
                       (ins OptionalAttr<I64Attr>:$input_row));
  let assemblyFormat = [{
    $weight `,` $gradient attr-dict `:` type($weight) `,` type($gradient)
  }];
  let extraClassDefinition = "bool $cppClass::isPerTensor() { return " # !if(perTensor, "true", "false") # "; }";
}

defvar Nn_AdamHyperparameters = (ins Nn_Real:$beta1, Nn_Real:$beta2, Nn_Real:$eps,
                                     UnitAttr:$amsgrad);

def Nn_SgdOp : Nn_OptimizerOp<"sgd", "Stochastic gradient descent",
    (ins Nn_Real:$momentum, Nn_Real:$dampening, BoolAttr:$nesterov)>;
def Nn_AdamOp : Nn_OptimizerOp<"adam", "Adam, with weight decay added to the gradient",
    Nn_AdamHyperparameters>;
def Nn_AdamWOp : Nn_OptimizerOp<"adamw", "Adam, with decoupled weight decay",
    Nn_AdamHyperparameters>;
def Nn_RmsPropOp : Nn_OptimizerOp<"rmsprop", "RMSprop, with optional momentum and centering",
    (ins Nn_Real:$alpha, Nn_Real:$eps, Nn_Real:$momentum, UnitAttr:$centered)>;
def Nn_AdagradOp : Nn_OptimizerOp<"adagrad", "Adagrad",
    (ins Nn_Real:$lr_decay, Nn_Real:$eps)>;
def Nn_AdafactorOp : Nn_OptimizerOp<"adafactor", "Adafactor, as PyTorch defines it",
    (ins Nn_Real:$eps, Nn_Real:$beta2_decay, Nn_Real:$eps2, Nn_Real:$d), 1>;
def Nn_MuonOp : Nn_OptimizerOp<"muon", "Momentum, orthogonalized by a Newton-Schulz iteration in bf16",
    (ins Nn_Real:$momentum, BoolAttr:$nesterov, Nn_Real:$eps,
         ConfinedAttr<DenseF64ArrayAttr, [DenseArrayCount<3>]>:$ns_coefficients,
         ConfinedAttr<I64Attr, [IntNonNegative, IntMaxValue<99>]>:$ns_steps,
         UnitAttr:$match_rms_adamw), 1> {
  let hasVerifier = 1;
}
def Nn_CustomUpdateOp : Nn_OptimizerOp<"custom_update", "An element-wise optimizer that a function of the model's file defines",
    (ins SymbolRefAttr:$function, Nn_Real:$momentum, Nn_Real:$dampening, Nn_Real:$beta1,
         Nn_Real:$beta2, Nn_Real:$eps, Nn_Real:$alpha, Nn_Real:$lr_decay)> {
  let hasVerifier = 1;
}

#endif // MESHWRIGHT_DIALECTS_NN_OPS_OPTIMIZERS_TD
