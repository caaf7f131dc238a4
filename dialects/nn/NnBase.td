// The nn dialect, and the type constraints, attribute constraints and base class
// that its ops share.

#ifndef MESHWRIGHT_DIALECTS_NN_NNBASE_TD
#define MESHWRIGHT_DIALECTS_NN_NNBASE_TD

include "dialects/nn/NnInterfaces.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Nn_Dialect : Dialect {
  let name = "nn";
  let cppNamespace = "::meshwright::nn";
  let summary = "Tensor ops, their gradients and the optimizers";
  let description = [{
    Each op has the semantics of the PyTorch op of the same name. Unless noted
    otherwise, an op is written `nn.op %a, %b {attributes} : (types) -> type`, or
    with one type if all types are equal. Negative dimensions count from the end.

    Every op with operands has a gradient op, as in
    `nn.linear_grad %dy of %y wrt [0, 1]`: the gradients of operands 0 and 1 of
    the op that defines `%y`.
  }];
  let isExtensible = 1;
  let dependentDialects = ["::meshwright::dist::DistDialect",
                           "::meshwright::exec::ExecDialect"];
}

class Nn_TensorOf<list<Type> types, string name, int minRank = 0>
    : Type<And<[StaticShapeTensorOf<types>.predicate,
                HasRankGreaterOrEqualPred<minRank>]>,
           name # !if(minRank, " with " # minRank # " or more dimensions",
                      ""), "::mlir::RankedTensorType">;

class Nn_FloatTensor<int minRank = 0>
    : Nn_TensorOf<[F32, BF16, F16], "tensor of f32, bf16 or f16", minRank>;
class Nn_NumericTensor<int minRank = 0>
    : Nn_TensorOf<[F32, BF16, F16, I64, I32], "tensor of integers or floats", minRank>;
class Nn_AnyTensor<int minRank = 0>
    : Nn_TensorOf<[F32, BF16, F16, I64, I32, I1], "tensor", minRank>;
def Nn_IndexTensor : Nn_TensorOf<[I64, I32], "tensor of i64 or i32">;
def Nn_MaskTensor : Nn_TensorOf<[I1], "tensor of i1">;

// An integer or floating-point literal, read as a double.
def Nn_Real : Attr<Or<[F64Attr.predicate, I64Attr.predicate]>, "number"> {
  let storageType = "::mlir::Attribute";
  let returnType = "double";
  let convertFromStorage = "::meshwright::nn::toDouble($_self)";
  let constBuilderCall = "$_builder.getF64FloatAttr($0)";
}

def Nn_Probability : ConfinedAttr<Nn_Real, [AttrConstraint<
    CPred<[{::meshwright::nn::toDouble($_self) >= 0 &&
            ::meshwright::nn::toDouble($_self) <= 1}]>, "from 0 to 1">]>;

// A string that is one of `keywords`.
class Nn_KeywordAttr<list<string> keywords> : StringBasedAttr<
    Or<!foreach(keyword, keywords, CPred<
        "::llvm::isa<::mlir::StringAttr>($_self) && "
        "::llvm::cast<::mlir::StringAttr>($_self) == \"" # keyword # "\"">)>,
    "one of " # !interleave(keywords, ", ")>;

class Nn_DefaultValuedAttr<Attr attr, string value> : DefaultValuedOptionalAttr<attr, value>;
defvar Nn_FlagAttr = Nn_DefaultValuedAttr<BoolAttr, "false">;

// Like I64Attr, but with a signed accessor.
def Nn_Integer : Attr<I64Attr.predicate, "integer"> {
  let storageType = "::mlir::IntegerAttr";
  let returnType = "int64_t";
  let convertFromStorage = "$_self.getInt()";
  let constBuilderCall = "$_builder.getI64IntegerAttr($0)";
}

def Multiplies : NativeOpTrait<"Multiplies">;
def DataMovement : NativeOpTrait<"DataMovement">;
def PointwiseFormula : NativeOpTrait<"PointwiseFormula">;
def HasDropout : NativeOpTrait<"HasDropout">;

// `methods` lists the optional methods of TensorOp that the op defines. A
// subclass can override `assemblyDefinitions`, and add C++ in `definitions`.
class Nn_Op<string mnemonic, list<Trait> traits = [],
            list<string> methods = ["lower", "lowerGradient"]>
    : Op<Nn_Dialect, mnemonic,
         traits # [Pure, DeclareOpInterfaceMethods<Nn_TensorOp, methods>]> {
  code definitions = "";
  let hasCustomAssemblyFormat = 1;
  let skipDefaultBuilders = 1;
  let builders = [OpBuilder<(ins "::mlir::TypeRange":$types,
      "::mlir::ValueRange":$operands,
      CArg<"::llvm::ArrayRef<::mlir::NamedAttribute>", "{}">:$attributes), [{
    $_state.addTypes(types);
    $_state.addOperands(operands);
    $_state.addAttributes(attributes);
  }]>];
  code assemblyDefinitions = [{
    ::mlir::ParseResult $cppClass::parse(::mlir::OpAsmParser &parser,
                                         ::mlir::OperationState &state) {
      return parseTensorOp(parser, state);
    }
    void $cppClass::print(::mlir::OpAsmPrinter &printer) {
      printTensorOp(printer, *this);
    }
  }];
  let extraClassDefinition = assemblyDefinitions # definitions;
}

#endif // MESHWRIGHT_DIALECTS_NN_NNBASE_TD
