// The optimizer ops that --lower-to-exec creates. --zero, --scale-loss,
// --clip-gradients and --lower-update rewrite them to primitives, buffers and
// collectives.

#ifndef MESHWRIGHT_DIALECTS_EXEC_TRAINING_TD
#define MESHWRIGHT_DIALECTS_EXEC_TRAINING_TD

include "dialects/exec/ExecBase.td"


def Exec_BucketMemberAttr : Exec_StructAttr<"BucketMember", "bucket_member"> {
  let summary = "A parameter, whose shard is `size` elements from `offset` in its bucket";
  let parameters = (ins "::mlir::StringAttr":$label, "::meshwright::dist::LayoutAttr":$layout,
                        "int64_t":$offset, "int64_t":$size,
                        OptionalParameter<"::mlir::LocationAttr">:$source);
}

def Exec_BucketOp : Exec_Op<"bucket"> {
  let summary = "Parameters that are stored, reduced and updated as one flat array";
  let description = [{
    The result represents the master weights, before `--zero` decides how to
    store them. A bucket without rules is frozen. The step reads the weights
    in their own type if `readsMasterType`, and in `halfType` if that is set.
    Gradients are partial sums along `partialAxes`, and are multiplied by
    `gradientScale` after their reduction. `index` is equal on all ranks.

    `rule` updates the flat array element by element. A bucket may instead have
    a per-tensor rule for each member in `memberRules`. A bucket without rules
    that is `trainedElsewhere` is stored as the training program stores it.

    With `fp8Buffers`, the scales and maxima of an `Fp8Slot`, the weights of
    `halfType` are stored and read as E4M3, with the scale `fp8Index`.
  }];
  let arguments = (ins Exec_Integer:$index, TypedArrayAttrBase<Exec_BucketMemberAttr, "bucket members">:$members,
                       UnitAttr:$readsMasterType, OptionalAttr<TypeAttr>:$halfType,
                       OptionalAttr<FlatSymbolRefAttr>:$rule,
                       DefaultValuedAttr<DenseI32ArrayAttr, "{}">:$partialAxes,
                       DefaultValuedAttr<F64Attr, "1.0">:$gradientScale,
                       OptionalAttr<FlatSymbolRefArrayAttr>:$memberRules,
                       UnitAttr:$trainedElsewhere, Variadic<Exec_Buffer>:$fp8Buffers,
                       OptionalAttr<Exec_Integer>:$fp8Index);
  let results = (outs Exec_Buffer:$result);
  let assemblyFormat = "$index $members (`fp8` `(` $fp8Buffers^ `:` type($fp8Buffers) `)`)? attr-dict `:` type($result)";
  let extraClassDeclaration = [{
    /// The alignment of each member in elements: 256 bytes of half precision.
    static constexpr int64_t kAlignment = 128;

    bool isUpdated() { return getRule() || getMemberRules(); }

    BucketMemberAttr getMember(size_t index) {
      return ::llvm::cast<BucketMemberAttr>(getMembers()[index]);
    }
  }];
}

def Exec_Bucket : Type<Exec_Buffer.predicate, "bucket", "::mlir::MemRefType">;

def Exec_InitializeWeightsOp : Exec_Op<"initialize_weights"> {
  let summary = "Initializes each member of a bucket, and zeroes its optimizer state";
  let arguments = (ins Exec_Bucket:$bucket, Variadic<Exec_Array>:$values);
  let assemblyFormat = "$bucket `with` $values attr-dict `:` type(operands)";
}

def Exec_RefreshWeightsOp : Exec_Op<"refresh_weights"> {
  let summary = "Derives a bucket's compute weights from its master weights";
  let arguments = (ins Exec_Bucket:$bucket);
  let assemblyFormat = "$bucket attr-dict `:` type($bucket)";
}

def Exec_ReadWeightsOp : Exec_Op<"read_weights"> {
  let summary = "Reads all weights of a bucket, in the master type and in its `halfType`";
  let description = [{
    Under ZeRO this op becomes an all-gather, so all ranks of a mesh must
    execute these ops in the same order.
  }];
  let arguments = (ins Exec_Bucket:$bucket);
  let results = (outs Exec_Array:$weights, Optional<Exec_Array>:$halfWeights);
  let assemblyFormat = "$bucket attr-dict `:` functional-type(operands, results)";
}

def Exec_ZeroGradientsOp : Exec_Op<"zero_gradients"> {
  let summary = "Starts a step's gradient accumulation for a bucket";
  let arguments = (ins Exec_Bucket:$bucket);
  let assemblyFormat = "$bucket attr-dict `:` type($bucket)";
}

def Exec_AddGradientOp : Exec_Op<"add_gradient"> {
  let summary = "Adds one micro-batch's local gradient of a bucket's member";
  let description = [{
    The bucket's reduction can start once every member has its gradient.
  }];
  let arguments = (ins Exec_Array:$gradient, Exec_Bucket:$bucket, Exec_Integer:$member);
  let assemblyFormat = "$gradient `to` $bucket `[` $member `]` attr-dict `:` type(operands)";
}

def Exec_ReduceTotalsOp : Exec_Op<"reduce_totals"> {
  let summary = "Sums the loss and the squared gradient norm over all ranks";
  let description = [{
    Also completes the reduction of the gradients of `buckets`.
  }];
  let arguments = (ins Exec_Array:$localLoss, Variadic<Exec_Bucket>:$buckets);
  let results = (outs Exec_Array:$totals);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
}

// A flat tensor with one element.
class Exec_Single<Type element> : Type<
    And<[Exec_Array.predicate, TensorOf<[element]>.predicate,
         CPred<"::llvm::cast<::mlir::ShapedType>($_self).getNumElements() == 1">]>,
    "tensor of one " # element.summary, "::mlir::RankedTensorType">,
    BuildableType<"::mlir::RankedTensorType::get(1, " # element.builderCall # ")">;
def Exec_SingleFloat : Exec_Single<F32>;
def Exec_SingleBool : Exec_Single<I1>;

def Exec_AssignWeightOp : Exec_Op<"assign_weight"> {
  let summary = "Replaces a member of a frozen bucket if `condition` is true";
  let arguments = (ins Exec_Array:$value, Exec_Bucket:$bucket, Exec_Integer:$member,
                       Exec_SingleBool:$condition);
  let assemblyFormat = [{
    $value `to` $bucket `[` $member `]` `if` $condition attr-dict `:` type($value) `,` type($bucket)
  }];
}

def Exec_LossScaleOp : Exec_Op<"loss_scale", [Pure]> {
  let summary = "Returns the loss scale, which multiplies the gradient seed in f16 training";
  let results = (outs Exec_SingleFloat:$result);
  let hasVerifier = 0;
  let assemblyFormat = "attr-dict";
}

def Exec_OptimizerStepOp : Exec_Op<"optimizer_step",
    [AttrSizedOperandSegments, NoTerminator, SingleBlock, NoRegionArguments]> {
  let summary = "Updates the weights, and records the step's metrics";
  let description = [{
    Gradients are multiplied by `gradientScale`. `gradientNorm` and `lossScale`
    are only reported. The step fails and changes no state if `indexError` is
    positive, or if `loss` or `squaredNorm` is not finite. If `canSkip` is true,
    a non-finite `squaredNorm` only skips the update: then `succeeded` is true
    and `applied` is false.

    `--zero` replaces `buckets` with `exec.update` ops in the region, and with
    `exec.update_tensor` ops among the primitives that move their operands.
    `--clip-gradients` folds its factor into `gradientScale` and sets `clipped`.
  }];
  let arguments = (ins Exec_Buffer:$stepCounter, Exec_SingleFloat:$loss, Exec_SingleFloat:$squaredNorm,
                       Exec_SingleFloat:$gradientNorm, Exec_SingleFloat:$gradientScale,
                       Optional<Exec_SingleFloat>:$indexError, Optional<Exec_SingleFloat>:$lossScale,
                       Optional<Exec_SingleBool>:$canSkip, Variadic<Exec_Bucket>:$buckets,
                       UnitAttr:$clipped);
  let results = (outs Exec_SingleBool:$succeeded, Exec_SingleBool:$applied);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    $stepCounter `:` type($stepCounter) `loss` $loss `squared_norm` $squaredNorm
    `gradient_norm` $gradientNorm `gradient_scale` $gradientScale (`index_error` $indexError^)?
    (`loss_scale` $lossScale^)? (`can_skip` $canSkip^)? (`buckets` $buckets^ `:` type($buckets))?
    attr-dict-with-keyword $region
  }];
}

def Exec_UpdateOp : Exec_Op<"update", [AttrSizedOperandSegments, HasParent<"OptimizerStepOp">,
                                       DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "Applies an update rule to a rank's shard of a bucket";
  let description = [{
    If `computeWeights` is given, the updated weights are also written to it,
    quantized if there are `fp8Buffers` as in `exec.bucket`.
  }];
  let arguments = (ins FlatSymbolRefAttr:$rule, Exec_Array:$gradient, Exec_Buffer:$weights,
                       Variadic<Exec_Buffer>:$states, Optional<Exec_Buffer>:$computeWeights,
                       Variadic<Exec_Buffer>:$fp8Buffers, OptionalAttr<Exec_Integer>:$fp8Index);
  let assemblyFormat = [{
    $rule `gradient` $gradient `:` type($gradient) `weights` $weights `:` type($weights)
    (`states` $states^ `:` type($states))?
    (`compute_weights` $computeWeights^ `:` type($computeWeights))?
    (`fp8` `(` $fp8Buffers^ `:` type($fp8Buffers) `)`)? attr-dict
  }];
}

def Exec_UpdateTensorOp : Exec_Op<"update_tensor", [HasParent<"OptimizerStepOp">,
                                                    DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "Applies a per-tensor update rule to an unsharded parameter";
  let description = [{
    `values` are the weight and its optimizer state. The results are their new
    values, or their old ones if the step applies no update.
  }];
  let arguments = (ins FlatSymbolRefAttr:$rule, Exec_Array:$gradient, Variadic<Exec_Array>:$values);
  let results = (outs Variadic<Exec_Array>:$results);
  let hasVerifier = 0;
  let assemblyFormat = "$rule `gradient` $gradient `values` $values attr-dict `:` functional-type(operands, results)";
}

def Exec_UpdateRuleOp : Exec_Op<"update_rule", [Symbol, IsolatedFromAbove, SingleBlock]> {
  let summary = "An optimizer, as a function of one element or of one tensor";
  let description = [{
    The block arguments are the weight, the gradient, the learning rate scale of
    the schedule, the update count including the current update, and one
    optimizer state per entry of `stateNames`. The block yields the new weight
    and the new states.

    A per-tensor rule has `stateShapes`, one for each state. It is specialized
    for one weight shape, and may use any primitive.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, StrArrayAttr:$stateNames,
                       OptionalAttr<TypedArrayAttrBase<DenseI64ArrayAttr, "shapes">>:$stateShapes);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$sym_name `states` $stateNames attr-dict-with-keyword $region";
  let extraClassDeclaration = [{
    enum Argument : uint8_t { Weight, Gradient, LearningRateScale, UpdateCount, FirstState };
  }];
}

def Exec_HyperparameterOp : Exec_Op<"hyperparameter", [Pure, HasParent<"UpdateRuleOp">]> {
  let summary = "An element of the step's input `optimizer.hyperparameters`";
  let arguments = (ins ConfinedAttr<Exec_Integer, [IntNonNegative]>:$index);
  let results = (outs Exec_SingleFloat:$result);
  let hasVerifier = 0;
  let assemblyFormat = "$index attr-dict";
}

def Exec_YieldOp : Exec_Op<"yield", [Pure, Terminator, HasParent<"UpdateRuleOp">]> {
  let summary = "Returns the results of an update rule";
  let arguments = (ins Variadic<Exec_Array>:$values);
  let assemblyFormat = "$values attr-dict `:` type($values)";
}

#endif // MESHWRIGHT_DIALECTS_EXEC_TRAINING_TD
