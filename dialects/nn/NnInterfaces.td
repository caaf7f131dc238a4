// The op interfaces of the nn dialect.

#ifndef MESHWRIGHT_DIALECTS_NN_NNINTERFACES_TD
#define MESHWRIGHT_DIALECTS_NN_NNINTERFACES_TD

include "mlir/IR/OpBase.td"

def Nn_TensorOp : OpInterface<"TensorOp"> {
  let cppNamespace = "::meshwright::nn";
  let description = [{
    The interface through which passes handle every tensor op. The verifier
    checks an op's shapes and layouts against its sharding rule.
  }];
  let methods = [
    InterfaceMethod<"Returns the op's sharding rule.",
      "ShardingRule", "getRule">,
    InterfaceMethod<"Emits a rank's shards of the results. Returns none if the op must be expanded.",
      "Arrays", "lower", (ins "Emitter &":$emitter), "", [{
        return {};
      }]>,
    InterfaceMethod<[{
        Emits the operands' gradients from the results' `gradients`. Unused
        gradients are removed as dead code. A gradient may keep the dimensions
        that its operand broadcasts to; the caller sums over them.
      }],
      "Arrays", "lowerGradient",
      (ins "Emitter &":$emitter, "::llvm::ArrayRef<Array>":$gradients), "", [{
        llvm_unreachable("the op has no differentiable operand");
      }]>,
    InterfaceMethod<"Whether a gradient flows to the floating-point operand `operandIndex`.",
      "bool", "isDifferentiable", (ins "unsigned":$operandIndex), "", [{
        return true;
      }]>,
    InterfaceMethod<[{
        Builds the result from simpler ops, or returns null to keep the op. An
        op needs this if it may require communication between its steps.
      }],
      "::mlir::Value", "expand",
      (ins "::mlir::ImplicitLocOpBuilder &":$builder, "bool":$needsGradient),
      "", [{ return {}; }]>,
    InterfaceMethod<"Returns the valid values of the integer operand `operandIndex`.",
      "std::optional<IndexRange>", "getIndexRange", (ins "unsigned":$operandIndex),
      "", [{ return std::nullopt; }]>,
    InterfaceMethod<"Returns the floating-point operation count of the op's matmuls.",
      "double", "getFlops", (ins), "", [{ return 0; }]>,
    InterfaceMethod<"Whether the op divides a sum by its term count.",
      "bool", "isMeanReduction", (ins), "", [{ return false; }]>,
    StaticInterfaceMethod<"Returns a random valid instance of the op, for the fuzzer.",
      "OpSpec", "sample", (ins "Sampler &":$sampler)>,
  ];
  let verify = [{ return verifyTensorOp($_op); }];
  let verifyWithRegions = 1;
}

def Nn_UpdateOp : OpInterface<"UpdateOp"> {
  let cppNamespace = "::meshwright::nn";
  let description = "An optimizer update of one weight, or of a flat bucket of weights.";
  let methods = [
    InterfaceMethod<"", "::mlir::TypedValue<::mlir::RankedTensorType>",
                    "getWeight">,
    InterfaceMethod<"", "::mlir::TypedValue<::mlir::RankedTensorType>",
                    "getGradient">,
    InterfaceMethod<"Returns the row of the hyperparameter input that the op reads, if any.",
      "std::optional<uint64_t>", "getInputRow">,
    InterfaceMethod<"Whether `update` takes whole tensors instead of single elements.",
      "bool", "isPerTensor">,
    InterfaceMethod<"Returns the optimizer state for a weight of the global shape `shape`.",
      "::llvm::SmallVector<OptimizerState>", "getStates",
      (ins "::llvm::ArrayRef<int64_t>":$shape)>,
    InterfaceMethod<"Emits the new weight, followed by the new optimizer state.",
      "Arrays", "update", (ins "const UpdateInputs &":$inputs)>,
  ];
}

#endif // MESHWRIGHT_DIALECTS_NN_NNINTERFACES_TD
