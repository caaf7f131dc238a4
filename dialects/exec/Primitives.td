// Pure ops on flat tensors, which --fuse converts to kernel bodies.

#ifndef MESHWRIGHT_DIALECTS_EXEC_PRIMITIVES_TD
#define MESHWRIGHT_DIALECTS_EXEC_PRIMITIVES_TD

include "dialects/exec/ExecBase.td"

def Exec_ConstantOp : Exec_Op<"constant", [Pure]> {
  let summary = "A scalar constant, or a flat tensor filled with one";
  let arguments = (ins AnyAttrOf<[F64Attr, I64Attr]>:$value);
  let results = (outs Exec_ArrayOrScalar:$result);
  let assemblyFormat = "`(` $value `)` attr-dict `:` type($result)";
}

def Exec_MapOp : Exec_Op<"map", [Pure]> {
  let summary = "Applies a function element-wise";
  let description = [{
    Floating-point functions take f32 operands. `random16` and `random24` return
    16 or 24 bits of Philox4x32-10, given an element index, the step and a key.
    `convert` to an FP8 type saturates. `floor_power_of_two` clears the sign and the mantissa.
  }];
  let arguments = (ins Exec_Function:$function, Variadic<Exec_ArrayOrScalar>:$inputs);
  let results = (outs Exec_ArrayOrScalar:$result);
  let assemblyFormat = [{
    $function $inputs attr-dict `:` functional-type($inputs, $result)
  }];
}

def Exec_RecordMaxOp : Exec_Op<"record_max", [Pure, AllTypesMatch<["source", "result"]>]> {
  let summary = "Returns `source`, and raises element `index` of `maxima` to its largest magnitude";
  let description = [{
    The op may be duplicated, and is removed if it is unused. Only a later fragment may read `maxima`.
  }];
  let arguments = (ins Exec_Array:$source, Exec_Buffer:$maxima, Exec_Integer:$index);
  let results = (outs Exec_Array:$result);
  let assemblyFormat = "$source `in` $maxima `[` $index `]` attr-dict `:` type($source) `,` type($maxima)";
}

def Exec_IndexOp : Exec_Op<"index", [Pure]> {
  let summary = "Returns the element indices of a buffer access";
  let arguments = (ins Exec_BufferAccessAttr:$bufferAccess);
  let results = (outs Exec_Array:$result);
  let assemblyFormat = "$bufferAccess attr-dict `:` type($result)";
}

def Exec_ViewOp : Exec_Op<"view", [Pure]> {
  let summary = "A strided view of a flat tensor: a transpose, slice or broadcast";
  let arguments = (ins Exec_Array:$source, Exec_BufferAccessAttr:$bufferAccess);
  let results = (outs Exec_Array:$result);
  let assemblyFormat = [{
    $source $bufferAccess attr-dict `:` type($source) `->` type($result)
  }];
}

def Exec_ReduceRowsOp : Exec_Op<"reduce_rows", [Pure]> {
  let summary = "Reduces each row to one element";
  let arguments = (ins Exec_Combiner:$combiner, Exec_Array:$source);
  let results = (outs Exec_Array:$result);
  let assemblyFormat = [{
    $combiner $source attr-dict `:` type($source) `->` type($result)
  }];
}

def Exec_ReduceColumnsOp : Exec_Op<"reduce_columns", [Pure]> {
  let summary = "Reduces each column within row groups; the kernel assigns rows to groups";
  let arguments = (ins Exec_Combiner:$combiner, Exec_Array:$source,
                       I64Attr:$columns);
  let results = (outs Exec_Array:$result);
  let assemblyFormat = [{
    $combiner $source attr-dict `:` type($source) `->` type($result)
  }];
}

def Exec_GatherOp : Exec_Op<"gather", [Pure]> {
  let summary = "Returns the rows of `table` at the indices `rows`";
  let arguments = (ins Exec_Array:$table, Exec_Array:$rows);
  let results = (outs Exec_Array:$result);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
}

def Exec_ScatterOp : Exec_Op<"scatter", [Pure]> {
  let summary = "Adds the rows of `source` to `table` at the indices `rows`, skipping negative indices";
  let description = "With `maximum`, an element of an integer table becomes the larger of the two values instead.";
  let arguments = (ins Exec_Array:$table, Exec_Array:$rows, Exec_Array:$source, UnitAttr:$maximum);
  let results = (outs Exec_Array:$result);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
}

def Exec_InsertSlicesOp : Exec_Op<"insert_slices", [Pure]> {
  let summary = "Inserts disjoint slices into the result; other elements are zero if `padded`, else undefined";
  let arguments = (ins Variadic<Exec_Array>:$slices, Exec_BufferAccesses:$bufferAccesses,
                       UnitAttr:$padded);
  let results = (outs Exec_Array:$result);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
}

#endif // MESHWRIGHT_DIALECTS_EXEC_PRIMITIVES_TD
