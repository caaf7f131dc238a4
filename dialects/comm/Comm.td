// The comm dialect: collectives and point-to-point transfers.

#ifndef MESHWRIGHT_DIALECTS_COMM_COMM_TD
#define MESHWRIGHT_DIALECTS_COMM_COMM_TD

include "dialects/dist/Dist.td"

def Comm_Dialect : Dialect {
  let name = "comm";
  let cppNamespace = "::meshwright::comm";
  let summary = "Layout changes that communicate between ranks";
  let description = [{
    The operand and result layouts fully determine an op's effect. `axes` names
    the mesh axes that its process groups span. After partitioning, `ranks` lists
    the process group or the peers of the function's first rank.
  }];
  let dependentDialects = ["::meshwright::dist::DistDialect"];
}

class Comm_CollectiveOp<string mnemonic>
    : Dist_LayoutChangeOp<Comm_Dialect, mnemonic,
                          [NativeOpTrait<"Collective">]> {
  let arguments = (ins AnyStaticShapeTensor:$input, StrArrayAttr:$axes,
                       OptionalAttr<DenseI64ArrayAttr>:$ranks);
  let assemblyFormat = [{
    $input `over` $axes (`ranks` $ranks^)? attr-dict
    `:` type($input) `->` type($result)
  }];
}

def Comm_AllReduceOp : Comm_CollectiveOp<"all_reduce"> {
  let summary = "Converts a partial value to a replicated one";
}

def Comm_ReduceScatterOp : Comm_CollectiveOp<"reduce_scatter"> {
  let summary = "Converts a partial value to a sharded one";
}

def Comm_AllGatherOp : Comm_CollectiveOp<"all_gather"> {
  let summary = "Converts a sharded value to a replicated one";
}

def Comm_AllToAllOp : Comm_CollectiveOp<"all_to_all"> {
  let summary = "Changes the sharding; each rank receives only the elements that it lacks";
}

def Comm_PermuteOp : Comm_CollectiveOp<"permute"> {
  let summary = "An all-to-all in which each rank receives from at most one peer";
}

def Comm_TransferOp : Dist_LayoutChangeOp<Comm_Dialect, "transfer"> {
  let summary = "Transfers a value from one mesh to another";
  let description = [{
    Each rank receives only the elements that it lacks, and the sends are
    distributed over the replicas. After partitioning, the op remains only on
    ranks that are in both meshes.
  }];
}

def Comm_SendOp : Op<Comm_Dialect, "send"> {
  let summary = "The sending side of a transfer, on a rank of the source mesh";
  let arguments = (ins AnyStaticShapeTensor:$input, Dist_LayoutAttr:$target,
                       DenseI64ArrayAttr:$ranks);
  let assemblyFormat = [{
    $input `(` qualified($target) `)` `to` $ranks attr-dict `:` type($input)
  }];
}

def Comm_RecvOp : Op<Comm_Dialect, "recv"> {
  let summary = "The receiving side of a transfer, on a rank of the target mesh";
  let arguments = (ins Dist_LayoutAttr:$source, DenseI64ArrayAttr:$ranks);
  let results = (outs AnyStaticShapeTensor:$result);
  let assemblyFormat = [{
    `(` qualified($source) `)` `from` $ranks attr-dict `:` type($result)
  }];
}

#endif // MESHWRIGHT_DIALECTS_COMM_COMM_TD
