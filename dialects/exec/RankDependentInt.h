// An integer whose value may differ among ranks and micro-batches.

#ifndef MESHWRIGHT_DIALECTS_EXEC_RANKDEPENDENTINT_H
#define MESHWRIGHT_DIALECTS_EXEC_RANKDEPENDENTINT_H

#include "llvm/ADT/Hashing.h"

#include <cstdint>
#include <vector>

namespace meshwright::exec {

/// An integer whose value is `constant + byRank[rank] +
/// byMicroBatch[microBatch]`. An empty table contributes 0.
struct RankDependentInt {
  int64_t constant = 0;
  std::vector<int64_t> byRank, byMicroBatch;

  bool isConstant() const { return byRank.empty() && byMicroBatch.empty(); }
  /// Returns a common divisor of all values, or 0 if all values are 0.
  int64_t getCommonDivisor() const;
  int64_t getMaxValue() const;
  int64_t getMinValue() const;
  RankDependentInt operator*(int64_t factor) const;

  bool operator==(const RankDependentInt &) const = default;
  friend llvm::hash_code hash_value(const RankDependentInt &number);
};

} // namespace meshwright::exec

#endif // MESHWRIGHT_DIALECTS_EXEC_RANKDEPENDENTINT_H
