// Converts the strides of a `Matmul` to the storage order and leading dimension
// that BLAS libraries take.

#ifndef MESHWRIGHT_PROGRAM_MATRIXLAYOUT_H
#define MESHWRIGHT_PROGRAM_MATRIXLAYOUT_H

#include "program/Program.h"

#include <algorithm>
#include <cstdint>

namespace meshwright::program {

/// The BLAS layout of a matrix with `strides` and `columnCount` columns.
struct MatrixLayout {
  MatrixLayout(MatrixStrides strides, int64_t columnCount)
      : isRowMajor(strides.column == 1 && strides.row >= columnCount),
        leadingDimension(isRowMajor ? strides.row : strides.column) {}

  bool isRowMajor;
  int64_t leadingDimension;
};

/// Returns the leading dimension of the row-major result of `call`. BLAS
/// requires at least `call.n`, but the row stride of a single-row result may be
/// smaller.
inline int64_t getResultLeadingDimension(const Matmul &call) {
  return std::max(call.c.row, call.n);
}

} // namespace meshwright::program

#endif // MESHWRIGHT_PROGRAM_MATRIXLAYOUT_H
