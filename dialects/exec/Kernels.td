// Generated kernels, and the ops of their bodies.

#ifndef MESHWRIGHT_DIALECTS_EXEC_KERNELS_TD
#define MESHWRIGHT_DIALECTS_EXEC_KERNELS_TD

include "dialects/exec/ExecBase.td"

def Exec_KernelCodeAttr : Exec_StructAttr<"KernelCode", "kernel_code"> {
  let summary = "The launch configuration and the PTX or x86-64 code of a kernel";
  let parameters = (ins "int64_t":$entry, "int64_t":$blocks, "int32_t":$threads,
                        "::mlir::StringAttr":$bytes);
}

def Exec_FusedGemmCodeAttr : Exec_StructAttr<"FusedGemmCode", "fused_gemm_code"> {
  let summary = "The launch configuration and the sm_90a PTX of a GEMM with its epilogue";
  let parameters = (ins "int32_t":$max_clusters, "int32_t":$threads,
                        "int32_t":$shared_bytes, "::mlir::StringAttr":$bytes);
}

def Exec_KernelOp : Exec_Op<"kernel",
    [Symbol, IsolatedFromAbove, NoTerminator, SingleBlock]> {
  let summary = "A generated kernel that computes each element of a `rows` by `columns` grid";
  let description = [{
    The index maps in the body take the index `row * columns + column`.
    `alignments` has a power-of-two divisor of each operand's element offset,
    followed by one of each scalar argument. `--generate-kernels` adds `code`,
    and for the epilogue of a fused GEMM also `fusedCode`.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, I64Attr:$rows,
                       I64Attr:$columns, I64Attr:$operandCount,
                       DenseI32ArrayAttr:$alignments, UnitAttr:$host,
                       OptionalAttr<Exec_KernelCodeAttr>:$code,
                       OptionalAttr<Exec_FusedGemmAttr>:$fusedGemm,
                       OptionalAttr<Exec_FusedGemmCodeAttr>:$fusedCode);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$sym_name attr-dict-with-keyword $region";
}

class Exec_KernelBodyOp<string mnemonic, list<Trait> traits = []>
    : Exec_Op<mnemonic, traits # [HasParent<"KernelOp">]> {
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
}

def Exec_LoadOp : Exec_KernelBodyOp<"load", [Pure]> {
  let summary = "Loads an element of an operand, at an extra offset of `row * width` if `row` is given";
  let arguments = (ins I32Attr:$pointer, Exec_StridedIndexMapAttr:$indexMap,
                       Optional<I64>:$row, I64Attr:$width);
  let results = (outs Exec_Scalar:$result);
}

def Exec_GlobalIndexOp : Exec_KernelBodyOp<"global_index", [Pure]> {
  let summary = "Adds a scalar argument of the launch to the result of an index map";
  let arguments = (ins I32Attr:$scalar, Exec_StridedIndexMapAttr:$indexMap);
  let results = (outs AnyInteger:$result);
}

def Exec_RowReduceOp : Exec_KernelBodyOp<"row_reduce", [Pure]> {
  let summary = "Reduces a value over the columns of the current row";
  let arguments = (ins Exec_Scalar:$source, Exec_Combiner:$combiner);
  let results = (outs Exec_Scalar:$result);
}

def Exec_StoreOp : Exec_KernelBodyOp<"store"> {
  let summary = "Stores one value per element, or one per row if `perRow`";
  let arguments = (ins Exec_Scalar:$source, I32Attr:$pointer,
                       Exec_StridedIndexMapAttr:$indexMap, UnitAttr:$perRow);
}

def Exec_StoreColumnReductionOp : Exec_KernelBodyOp<"store_column_reduction"> {
  let summary = "Reduces each column within each of `groups` row groups, and stores the results";
  let arguments = (ins Exec_Scalar:$source, I32Attr:$pointer,
                       Exec_Combiner:$combiner, I64Attr:$groups);
}

def Exec_AtomicMaxOp : Exec_KernelBodyOp<"atomic_max"> {
  let summary = "Raises a scalar operand to the largest magnitude of a value";
  let arguments = (ins F32:$source, I32Attr:$pointer);
}

def Exec_ScatterAddOp : Exec_KernelBodyOp<"scatter_add"> {
  let summary = "Adds a value to row `row` of a table, unless `row` is negative";
  let description = "`maximum` is as for `exec.scatter`.";
  let arguments = (ins Exec_Scalar:$source, I64:$row, I32Attr:$pointer, UnitAttr:$maximum);
}

#endif // MESHWRIGHT_DIALECTS_EXEC_KERNELS_TD
