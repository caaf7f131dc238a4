// The interface between library calls and the passes.

#ifndef MESHWRIGHT_DIALECTS_EXEC_EXECINTERFACES_TD
#define MESHWRIGHT_DIALECTS_EXEC_EXECINTERFACES_TD

include "mlir/IR/OpBase.td"

def Exec_LibraryCallOp : OpInterface<"LibraryCallOp"> {
  let cppNamespace = "::meshwright::exec";
  let description = [{
    An op that a back end implements with a library such as cuBLASLt, cuDNN or NCCL.
    Fusion, stream assignment, memory planning and serialization query a call
    only through this interface.
  }];
  let methods = [
    InterfaceMethod<[{
        Whether the library can access a value in place, at `indexMap` plus
        `shift`. `position` counts the operands and then the results. Fusion
        copies a value whose layout is not supported.
      }],
      "bool", "supportsLayout",
      (ins "unsigned":$position, "const StridedIndexMap &":$indexMap, "const RankDependentInt &":$shift),
      "", [{ return indexMap.isContiguous(); }]>,
    InterfaceMethod<"Returns the last operand if the single result can overwrite it, or null.",
      "::mlir::OpOperand *", "getInPlaceOperand", (ins), "", [{ return nullptr; }]>,
    InterfaceMethod<"Whether the result must overwrite `getInPlaceOperand()`.",
      "bool", "requiresInPlace", (ins), "", [{ return false; }]>,
    InterfaceMethod<"Returns the FLOP count of the call's matmuls.",
      "double", "getFlops", (ins), "", [{ return 0; }]>,
    InterfaceMethod<"Returns the stream on which the call must run, if any.",
      "std::optional<::meshwright::exec::Stream>", "getRequiredStream", (ins), "", [{ return std::nullopt; }]>,
    InterfaceMethod<[{
        Sets `launch.call`. `launch.operands` holds the buffers of the
        enclosing `exec.launch`, and may be rearranged for the back end.
      }],
      "void", "serialize", (ins "CallSerializer &":$serializer, "program::Launch &":$launch)>,
  ];
}

#endif // MESHWRIGHT_DIALECTS_EXEC_EXECINTERFACES_TD
