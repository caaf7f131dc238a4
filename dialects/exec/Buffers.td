// Ops that allocate buffers, access them, and bind them to runtime tensors.

#ifndef MESHWRIGHT_DIALECTS_EXEC_BUFFERS_TD
#define MESHWRIGHT_DIALECTS_EXEC_BUFFERS_TD

include "dialects/exec/ExecBase.td"

def Exec_BufferOp : Exec_Op<"buffer"> {
  let summary = "Allocates a buffer, which keeps its contents across steps if `persistent`";
  let description = [{
    `--plan-memory` sets `offset`. It also sets `frame` if the buffer has a
    separate instance per micro-batch. The last op that reads elements of a
    non-persistent buffer may overwrite them.

    Persistent buffers are the state that programs for other input shapes share,
    unless they are `local` to this program, as inputs and constants are.
    Evaluation programs share only the `weights`, and only programs that
    accumulate gradients across batches share an `accumulator`.
  }];
  let arguments = (ins UnitAttr:$persistent, UnitAttr:$host,
                       OptionalAttr<I64Attr>:$offset,
                       OptionalAttr<I32Attr>:$frame, UnitAttr:$local,
                       UnitAttr:$weights, UnitAttr:$accumulator);
  let results = (outs Exec_Buffer:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
}

def Exec_ReadOp : Exec_Op<"read", [MemoryEffects<[MemRead]>]> {
  let summary = "Reads a buffer; the result is invalid after the next write to the buffer";
  let arguments = (ins Exec_Buffer:$buffer);
  let results = (outs Exec_Array:$result);
  let assemblyFormat = "$buffer attr-dict `:` type($buffer) `->` type($result)";
}

def Exec_WriteOp : Exec_Op<"write"> {
  let summary = "Writes a flat tensor to a buffer";
  let arguments = (ins Exec_Array:$source, Exec_Buffer:$buffer,
                       Exec_BufferAccessAttr:$bufferAccess);
  let assemblyFormat = [{
    $source `to` $buffer $bufferAccess attr-dict `:` type($source) `,` type($buffer)
  }];
}

def Exec_BindTensorOp : Exec_Op<"bind_tensor"> {
  let summary = "Binds a rank's shard of a runtime tensor to its storage";
  let description = [{
    Elements [`begin`, `end`) of the shard are stored in `storage`, starting at
    element `offset`.
  }];
  let arguments = (ins AnyTypeOf<[Exec_Array, Exec_Buffer]>:$storage, Exec_TensorAttr:$tensor,
                       Exec_ShardAttr:$shard, Exec_RankDependentIntAttr:$begin,
                       Exec_RankDependentIntAttr:$end, Exec_RankDependentIntAttr:$offset);
  let assemblyFormat = "$storage `as` $tensor attr-dict `:` type($storage)";
}

def Exec_MetricsBufferOp : Exec_Op<"metrics_buffer"> {
  let summary = "Declares the ring buffer to which each step writes its metrics";
  let arguments = (ins Exec_Buffer:$buffer);
  let assemblyFormat = "$buffer attr-dict `:` type($buffer)";
}

#endif // MESHWRIGHT_DIALECTS_EXEC_BUFFERS_TD
