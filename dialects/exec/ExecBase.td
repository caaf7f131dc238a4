// The op base class and the type constraints of the exec dialect.

#ifndef MESHWRIGHT_DIALECTS_EXEC_EXECBASE_TD
#define MESHWRIGHT_DIALECTS_EXEC_EXECBASE_TD

include "dialects/exec/Attributes.td"
include "dialects/exec/ExecInterfaces.td"

class Exec_Op<string mnemonic, list<Trait> traits = []>
    : Op<Exec_Dialect, mnemonic, traits> {
  let hasVerifier = 1;
}

defvar Exec_ElementTypes = [F32, BF16, F16, F8E4M3FN, F8E5M2, I64, I32, I1];
def Exec_Scalar : AnyTypeOf<Exec_ElementTypes>;
def Exec_Array : Type<And<[StaticShapeTensorOf<Exec_ElementTypes>.predicate,
                           HasAnyRankOfPred<[1]>]>,
                      "flat tensor", "::mlir::RankedTensorType">;
def Exec_Buffer : Type<And<[StaticShapeMemRefOf<Exec_ElementTypes>.predicate,
                            HasAnyRankOfPred<[1]>]>,
                       "flat memref", "::mlir::MemRefType">;
// Inside a kernel, element-wise ops take scalars.
def Exec_ArrayOrScalar : AnyTypeOf<[Exec_Array, Exec_Scalar]>;


def Exec_Integer : TypedSignlessIntegerAttrBase<I64, "int64_t", "64-bit integer"> {
  let convertFromStorage = "$_self.getInt()";
}

// A library call. It is pure unless it communicates or is inside a launch.
class Exec_LibraryOp<string mnemonic, list<string> overrides = [], list<Trait> traits = []>
    : Exec_Op<mnemonic, traits # [MemoryEffectsOpInterface,
          DeclareOpInterfaceMethods<Exec_LibraryCallOp, overrides>]> {
  code libraryDeclaration = "";
  let extraClassDeclaration = libraryDeclaration # [{
    void getEffects(MemoryEffectList &effects) {
      getLibraryCallEffects(*this, effects);
    }
  }];
}

#endif // MESHWRIGHT_DIALECTS_EXEC_EXECBASE_TD
