// The library calls that exchange data between ranks.

#ifndef MESHWRIGHT_DIALECTS_EXEC_CALLS_COMMUNICATION_TD
#define MESHWRIGHT_DIALECTS_EXEC_CALLS_COMMUNICATION_TD

include "dialects/exec/ExecBase.td"


def Exec_CollectiveOp : Exec_LibraryOp<"collective", ["getInPlaceOperand", "getRequiredStream"]> {
  let summary = "A collective with equal chunk sizes along `axes` of `mesh`";
  let description = [{
    Matching calls on the ranks of a process group have the same `channelId`.
  }];
  let arguments = (ins Exec_CollectiveKind:$kind, Exec_Combiner:$combiner, Exec_Array:$source,
                       Dist_MeshAttr:$mesh, DenseI32ArrayAttr:$axes, Exec_Integer:$channelId);
  let results = (outs Exec_Array:$result);
  let assemblyFormat = [{
    $kind $combiner $source `on` qualified($mesh) `axes` $axes `channel` $channelId attr-dict
    `:` type($source) `->` type($result)
  }];
}

def Exec_ExchangeOp : Exec_LibraryOp<"exchange", ["getRequiredStream"]> {
  let summary = "A group of concurrent sends and receives";
  let description = [{
    `peers` has the destination rank of each operand, and then the source rank
    of each result.
  }];
  let arguments = (ins Variadic<Exec_Array>:$sent, Exec_RankDependentInts:$peers, Exec_Integer:$channelId);
  let results = (outs Variadic<Exec_Array>:$received);
  let assemblyFormat = [{
    `(` $sent `)` `peers` $peers `channel` $channelId attr-dict `:` functional-type($sent, $received)
  }];
}

#endif // MESHWRIGHT_DIALECTS_EXEC_CALLS_COMMUNICATION_TD
