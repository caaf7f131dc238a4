// The definition of the exec dialect, its enums and its shared attributes.

#ifndef MESHWRIGHT_DIALECTS_EXEC_ATTRIBUTES_TD
#define MESHWRIGHT_DIALECTS_EXEC_ATTRIBUTES_TD

include "dialects/dist/Dist.td"
include "mlir/IR/EnumAttr.td"

def Exec_Dialect : Dialect {
  let name = "exec";
  let cppNamespace = "::meshwright::exec";
  let summary = "The program of one rank: flat arrays, then kernels and buffers";
  let description = [{
    `--lower-to-exec` lowers every op to primitives on flat tensors. `--fuse`
    converts the primitives to launches on buffers, and to kernels whose bodies
    compute one element.
  }];
  let useDefaultAttributePrinterParser = 1;
  let dependentDialects = ["::meshwright::dist::DistDialect"];
}

// The spelling of an enum case in the IR.
class Exec_Keyword<string name> {
  string value = !cond(!eq(name, "AuxiliaryCompute") : "auxiliary_compute",
                       !eq(name, "SmallKernels") : "small_kernels",
                       !eq(name, "FloorPowerOfTwo") : "floor_power_of_two",
                       !eq(name, "OptimizerState") : "optimizer_state",
                       !eq(name, "RowsByTransposed") : "rows_by_transposed",
                       true : !tolower(name));
}

class Exec_Enum<string name, list<string> cases>
    : I32EnumAttr<name, name, !foreach(i, !range(cases),
          I32EnumAttrCase<cases[i], i, Exec_Keyword<cases[i]>.value>)> {
  let cppNamespace = "::meshwright::exec";
}

def Exec_Function : Exec_Enum<"Function", [
  "Add", "Subtract", "Multiply", "Divide", "Remainder", "Fma", "Negate", "Abs",
  "Max", "Min", "Sqrt", "Exp", "Log", "Sin", "Cos", "Tanh", "Sigmoid", "Erf",
  "Equal", "Less", "LessEqual", "And", "Or", "Not", "Select", "Convert",
  "Random16", "Random24", "FloorPowerOfTwo"]>;

// Exec.h converts these to the enums of `meshwright::program`.
def Exec_GroupKind : Exec_Enum<"GroupKind", ["Rows", "RowsByTransposed", "Contraction"]>;
def Exec_Combiner : Exec_Enum<"Combiner", ["Sum", "Max", "Min"]>;
def Exec_CollectiveKind
    : Exec_Enum<"CollectiveKind", ["AllReduce", "AllGather", "ReduceScatter"]>;
def Exec_Stream : Exec_Enum<"Stream",
    ["Compute", "AuxiliaryCompute", "SmallKernels", "Communication", "Copy", "Host"]>;
def Exec_Role : Exec_Enum<"Role",
    ["Input", "Output", "Weight", "OptimizerState", "Counter", "Gradient", "Statistic"]>;

class Exec_Attr<string name, string attrMnemonic>
    : AttrDef<Exec_Dialect, name> {
  let mnemonic = attrMnemonic;
}

class Exec_ValueAttr<string name, string attrMnemonic>
    : Exec_Attr<name, attrMnemonic> {
  let parameters = (ins AttrParameter<name, "", "const " # name # " &">:$value);
  let hasCustomAssemblyFormat = 1;
  let returnType = "const " # name # " &";
  let convertFromStorage = "$_self.getValue()";
  let constBuilderCall = name # "Attr::get($_builder.getContext(), $0)";
}

def Exec_StridedIndexMapAttr : Exec_ValueAttr<"StridedIndexMap", "index_map"> {
  let summary = "A strided index map: `<offset, size : stride, ...>`";
}

def Exec_RankDependentIntAttr : Exec_Attr<"RankDependentInt", "rank_dependent_int"> {
  let summary = "A rank-dependent integer, the sum of the terms of `<constant rank [...] micro_batch [...]>`";
  let parameters = (ins AttrParameter<"RankDependentInt", "", "const RankDependentInt &">:$value);
  let hasCustomAssemblyFormat = 1;
}

def Exec_RankDependentInts : TypedArrayAttrBase<Exec_RankDependentIntAttr, "rank-dependent integers">;

def Exec_BufferAccessAttr : Exec_Attr<"BufferAccess", "buffer_access"> {
  let summary = "The buffer elements that an op accesses: an index map plus a rank-dependent shift";
  let parameters = (ins "StridedIndexMapAttr":$indexMap,
                        OptionalParameter<"RankDependentIntAttr">:$shift);
  let assemblyFormat = "`<` $indexMap (`+` $shift^)? `>`";
}

def Exec_BufferAccesses : TypedArrayAttrBase<Exec_BufferAccessAttr, "buffer accesses">;

class Exec_StructAttr<string name, string attrMnemonic>
    : Exec_Attr<name, attrMnemonic> {
  let assemblyFormat = "`<` struct(params) `>`";
}

def Exec_FusedGemmAttr : Exec_StructAttr<"FusedGemm", "fused_gemm"> {
  let summary = "The GEMM for which a kernel is the epilogue";
  let description = [{
    The kernel's first pointers are the GEMM operands a and b, followed by the
    bias if `bias` is true. The columns of the GEMM output are divided evenly
    among the pointers in `parts`. `stores_output` is true if the GEMM output must be
    stored for other launches. If `transposed` is true, b is stored as [n, k].
    An FP8 GEMM has `a_type` and `b_type`, and the scales of a and b follow the bias.
  }];
  let parameters = (ins "int64_t":$m, "int64_t":$n, "int64_t":$k,
                        "bool":$transposed, "bool":$bias, "bool":$stores_output,
                        "::mlir::DenseI32ArrayAttr":$parts,
                        OptionalParameter<"::mlir::Type">:$a_type,
                        OptionalParameter<"::mlir::Type">:$b_type);
}

def Exec_TensorAttr : Exec_StructAttr<"Tensor", "tensor"> {
  let summary = "The name, role and global shape of a tensor that the runtime accesses";
  let parameters = (ins "::mlir::StringAttr":$label,
                        EnumParameter<Exec_Role>:$role,
                        "::mlir::DenseI64ArrayAttr":$shape,
                        OptionalParameter<"::mlir::FloatAttr">:$scale,
                        OptionalParameter<"std::optional<int64_t>">:$limit,
                        OptionalParameter<"::mlir::IntegerAttr">:$ignored);
}

def Exec_ShardAttr : Exec_StructAttr<"Shard", "shard"> {
  let summary = "A rank's shard of a tensor, as an extent and an offset per factor";
  let parameters = (ins "::mlir::DenseI64ArrayAttr":$sizes,
                        "::mlir::DenseI64ArrayAttr":$extents,
                        "::mlir::ArrayAttr":$offsets, "RankDependentIntAttr":$replica,
                        "int64_t":$firstMicroBatch, "int64_t":$microBatches);
}

#endif // MESHWRIGHT_DIALECTS_EXEC_ATTRIBUTES_TD
