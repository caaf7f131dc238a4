// Sorts the rows of a matrix into groups whose sizes only the device knows, and
// multiplies each group by its own matrix. docs/design/experts.md has an
// example.

#ifndef MESHWRIGHT_DIALECTS_EXEC_GROUPEDROWS_H
#define MESHWRIGHT_DIALECTS_EXEC_GROUPEDROWS_H

#include "dialects/exec/Fp8.h"

namespace meshwright::exec {

/// A stable order of items by their group. Each group is padded to whole tiles
/// of a GEMM, and there are enough rows for any group sizes.
class GroupedRows {
public:
  /// `groups` has the i64 group of each item, or -1 for an item in no group. It
  /// is not empty, and `meanItemCount` of its items are expected in groups.
  GroupedRows(const Array &groups, int64_t groupCount, int64_t meanItemCount);

  /// Returns an equal order whose gathers are not shared with this one's.
  GroupedRows createAlias() const;

  /// Returns the grouped rows of `table`, which has a row for every
  /// `itemsPerRow` items. Rows without an item are zero.
  Array gatherItems(const Array &table, int64_t itemsPerRow = 1) const;
  /// Returns the row of `table` for the group of each row.
  Array gatherGroups(const Array &table) const;
  /// The transpose of `gatherItems`: sums the rows of every `itemsPerRow`
  /// items. An item in no group contributes zeros.
  Array restoreItems(const Array &rows, int64_t itemsPerRow = 1) const;
  /// Zeroes the rows without an item.
  Array zeroPadding(const Array &rows) const;

  /// Multiplies each group of `rows` [_, k] by its matrix of `matrices`
  /// [groupCount, k, n], or [groupCount, n, k] if `isTransposed`. Rows after
  /// the last group are undefined.
  Array multiply(const ScaledMatrix &rows, const ScaledMatrix &matrices,
                 bool isTransposed) const;
  /// Returns `transpose(a) * b` for the rows of each group.
  Array contract(const ScaledMatrix &a, const ScaledMatrix &b) const;
  /// Returns the sum of the rows of each group.
  Array sumGroups(const Array &rows) const;

private:
  /// The result has the type of `a`, or bf16 if that is FP8.
  Array createCall(GroupKind kind, const ScaledMatrix &a, const ScaledMatrix &b,
                   ArrayRef<int64_t> shape) const;

  int64_t groupCount, meanItemCount, rowCount;
  Array groupByItem, ends;
  /// Columns in which -1 stands for none.
  Array rowByItem, itemByRow;
};

} // namespace meshwright::exec

#endif // MESHWRIGHT_DIALECTS_EXEC_GROUPEDROWS_H
