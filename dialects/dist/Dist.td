// The dist dialect: meshes, sharding annotations, layouts, and the layout changes
// that need no communication.

#ifndef MESHWRIGHT_DIALECTS_DIST_DIST_TD
#define MESHWRIGHT_DIALECTS_DIST_DIST_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/OpBase.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Dist_Dialect : Dialect {
  let name = "dist";
  let cppNamespace = "::meshwright::dist";
  let summary = "Device meshes, tensor layouts and the strategy";
  let useDefaultAttributePrinterParser = 1;
  let hasOperationAttrVerify = 1;
}

// An attribute that wraps a value of the C++ type `name`.
class Dist_Attr<string name, string attrMnemonic>
    : AttrDef<Dist_Dialect, name> {
  let mnemonic = attrMnemonic;
  let parameters = (ins AttrParameter<name, "", "const " # name # " &">:$value);
  let hasCustomAssemblyFormat = 1;
}

def Dist_MeshAttr : Dist_Attr<"Mesh", "mesh"> {
  let summary = "A grid of ranks with named axes";
  let description = [{
    `#dist.mesh<@world ["dp" = 2, "tp" = 2] ranks [0, 1, 2, 3]>`, followed by
    `micro_batches 4` when the batch is also divided into micro-batches.
  }];
}

def Dist_PlacementAttr : Dist_Attr<"Placement", "placement"> {
  let summary = "How a tensor is distributed along one mesh axis";
  let description = [{
    `replicate`, `partial(sum)`, `partial(max)`, `partial(min)` or `shard(d)`.
    The long form `shard(0, factor 1 of [3, 12, 64], order 1)` fixes which
    factor of the dimension is sharded, and which of several axes is major.
  }];
}

def Dist_LayoutAttr : Dist_Attr<"Layout", "layout"> {
  let summary = "The encoding of every tensor type after completion";
  let description = [{
    `#dist.layout<#world, [8 ["dp"], 3 * 64 ["tp"]], sum "x">` gives each
    dimension as a product of global factors, each with the axes that shard it,
    and then the partial axes.
  }];
}

def Dist_Placements : TypedArrayAttrBase<Dist_PlacementAttr, "placements">;

def Dist_MeshOp : Op<Dist_Dialect, "mesh",
                     [Symbol, HasParent<"::mlir::ModuleOp">]> {
  let summary = "Declares a mesh";
  let description = [{
    `dist.mesh @world ["dp" = 2, "tp" = 2] ranks [0, 1, 2, 3]`. Ranks are listed
    in row-major order; if omitted, they count from 0. Meshes may overlap.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, Dist_MeshAttr:$mesh);
  let hasCustomAssemblyFormat = 1;
}

class Dist_AnnotationOp<string mnemonic, string keyword>
    : Op<Dist_Dialect, mnemonic, [Pure, AllTypesMatch<["input", "result"]>,
         DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let arguments = (ins AnyStaticShapeTensor:$input, FlatSymbolRefAttr:$mesh,
                       Dist_Placements:$placements);
  let results = (outs AnyStaticShapeTensor:$result);
  let assemblyFormat = "$input `" # keyword # [{` $mesh
    custom<Placements>($placements) attr-dict `:` type($result)}];
  let extraClassDefinition = [{
    ::llvm::LogicalResult
    $cppClass::verifySymbolUses(::mlir::SymbolTableCollection &symbols) {
      return verifyAnnotation(*this, getMeshAttr(), getPlacements(), symbols);
    }
  }];
}

def Dist_ShardOp : Dist_AnnotationOp<"shard", "on"> {
  let summary = "Constrains the mesh and placements of a value";
  let description = [{
    The op that defines the value runs on this mesh, and a parameter or an input
    is stored with these placements.
  }];
}

def Dist_ReshardOp : Dist_AnnotationOp<"reshard", "to"> {
  let summary = "Redistributes a value to a mesh and placements";
  let description = [{
    Unlike `dist.shard`, it does not constrain the op that defines the value.
  }];
}

// An op that preserves the global value and changes its layout.
class Dist_LayoutChangeOp<Dialect dialect, string mnemonic,
                          list<Trait> traits = []>
    : Op<dialect, mnemonic, traits> {
  let arguments = (ins AnyStaticShapeTensor:$input);
  let results = (outs AnyStaticShapeTensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
  let hasVerifier = 1;
  let extraClassDefinition = [{
    ::llvm::LogicalResult $cppClass::verify() {
      return ::meshwright::dist::verifyLayoutChange(*this);
    }
  }];
}

def Dist_ConvertOp : Dist_LayoutChangeOp<Dist_Dialect, "convert", [Pure]> {
  let summary = "An arbitrary layout change, which `--reshard` lowers";
}

def Dist_SliceOp : Dist_LayoutChangeOp<Dist_Dialect, "slice", [Pure]> {
  let summary = "Shards a value further by slicing each rank's local tensor";
}

def Dist_MakePartialOp
    : Dist_LayoutChangeOp<Dist_Dialect, "make_partial", [Pure]> {
  let summary = "Converts a replicated or sharded value to a partial one";
  let description = [{
    For a sum, the first replica keeps the value and the others hold zeros,
    and a shard is padded with zeros. For max and min nothing changes.
  }];
}

#endif // MESHWRIGHT_DIALECTS_DIST_DIST_TD
