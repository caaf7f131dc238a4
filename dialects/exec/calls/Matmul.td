// The GEMM library calls.

#ifndef MESHWRIGHT_DIALECTS_EXEC_CALLS_MATMUL_TD
#define MESHWRIGHT_DIALECTS_EXEC_CALLS_MATMUL_TD

include "dialects/exec/ExecBase.td"


def Exec_MatmulOp : Exec_LibraryOp<"matmul",
    ["supportsLayout", "getInPlaceOperand", "requiresInPlace", "getFlops", "getRequiredStream"],
    [AttrSizedOperandSegments]> {
  let summary = "[batch, m, k] times [batch, k, n], accumulated in f32";
  let description = [{
    Adds either a `bias` of n elements or an `accumulator` of the result's
    type, which the result overwrites. FP8 operands have `scales`: an f32 scalar
    by which each is multiplied. Unless the op has `precise_sums`, a GPU may sum
    their products with fewer bits than f32.
  }];
  let arguments = (ins Exec_Array:$a, Exec_Array:$b, Optional<Exec_Array>:$bias, Variadic<Exec_Array>:$scales,
                       Optional<Exec_Array>:$accumulator, Exec_Integer:$batch,
                       Exec_Integer:$m, Exec_Integer:$n, Exec_Integer:$k, UnitAttr:$precise_sums);
  let results = (outs Exec_Array:$result);
  let assemblyFormat = [{
    `<` `batch` `=` $batch `,` `m` `=` $m `,` `n` `=` $n `,` `k` `=` $k `>` $a `,` $b
    (`bias` $bias^ `:` type($bias))? (`scales` $scales^ `:` type($scales))?
    (`accumulator` $accumulator^ `:` type($accumulator))?
    attr-dict `:` type($a) `,` type($b) `->` type($result)
  }];
  let libraryDeclaration = [{
    enum class Matrix : uint8_t { A, B, Result };
    /// Returns the BLAS strides of `matrix` at `indexMap`, if it has any. `A`
    /// and `B` may be column-major, except that FP8 needs a contiguous k.
    std::optional<program::MatrixStrides> getStrides(Matrix matrix, const StridedIndexMap &indexMap);
    /// Returns the strides of `matrix` in the enclosing launch.
    program::MatrixStrides getLaunchStrides(Matrix matrix);
    /// Returns `program::Matmul::allowFastAccumulation`.
    bool allowsFastAccumulation();
  }];
}

def Exec_GroupedMatmulOp : Exec_LibraryOp<"grouped_matmul", ["getFlops", "getRequiredStream"]> {
  let summary = "Multiplies each group of the rows of `a` [rows, k] by its own matrix";
  let description = [{
    The i32 `ends` delimit the groups. `b` has a matrix [k, n] for each group, or
    [n, k] for `rows_by_transposed`. For `contraction`, `b` is [rows, n] and the result has a
    matrix [k, n] for each group. Rows after the last group are not read, and are
    undefined in the result. `mean_rows` is the expected number of rows in groups.

    FP8 operands have `scales`, and a contiguous contraction: `b` is [n, group, k]
    for `rows`, and `a` and `b` are transposed for `contraction`.
  }];
  let arguments = (ins Exec_GroupKind:$kind, Exec_Array:$a, Exec_Array:$b, Exec_Array:$ends,
                       Variadic<Exec_Array>:$scales,
                       Exec_Integer:$k, Exec_Integer:$n, Exec_Integer:$mean_rows);
  let results = (outs Exec_Array:$result);
  let assemblyFormat = [{
    $kind `<` `k` `=` $k `,` `n` `=` $n `,` `mean_rows` `=` $mean_rows `>` operands attr-dict
    `:` functional-type(operands, results)
  }];
}

def Exec_AppendProductOp : Exec_LibraryOp<"append_product",
    ["supportsLayout", "getInPlaceOperand", "requiresInPlace", "getFlops", "getRequiredStream"]> {
  let summary = "Stores `x[:, :k]` times `b` [k, n] in `x[:, k : k + n]`";
  let description = [{
    `x` has m rows, and the result overwrites it. A later matmul can then contract
    over both the columns and their product.
  }];
  let arguments = (ins Exec_Array:$b, Exec_Array:$x, Exec_Integer:$m, Exec_Integer:$n, Exec_Integer:$k);
  let results = (outs Exec_Array:$result);
  let assemblyFormat = [{
    `<` `m` `=` $m `,` `n` `=` $n `,` `k` `=` $k `>` $b `,` $x attr-dict `:` type($b) `,` type($x) `->` type($result)
  }];
}

#endif // MESHWRIGHT_DIALECTS_EXEC_CALLS_MATMUL_TD
