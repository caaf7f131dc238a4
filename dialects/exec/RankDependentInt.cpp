#include "dialects/exec/RankDependentInt.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/STLExtras.h"

#include <numeric>

namespace meshwright::exec {

int64_t RankDependentInt::getCommonDivisor() const {
  int64_t commonDivisor = constant;
  for (int64_t term : llvm::concat<const int64_t>(byRank, byMicroBatch))
    commonDivisor = std::gcd(commonDivisor, term);
  return commonDivisor;
}

int64_t RankDependentInt::getMaxValue() const {
  auto getMaxTerm = [](llvm::ArrayRef<int64_t> terms) {
    return terms.empty() ? 0 : *llvm::max_element(terms);
  };
  return constant + getMaxTerm(byRank) + getMaxTerm(byMicroBatch);
}

int64_t RankDependentInt::getMinValue() const {
  return -(*this * -1).getMaxValue();
}

RankDependentInt RankDependentInt::operator*(int64_t factor) const {
  RankDependentInt result = *this;
  result.constant *= factor;
  for (int64_t &term :
       llvm::concat<int64_t>(result.byRank, result.byMicroBatch))
    term *= factor;
  return result;
}

llvm::hash_code hash_value(const RankDependentInt &number) {
  return llvm::hash_combine(number.constant,
                            llvm::hash_combine_range(number.byRank),
                            llvm::hash_combine_range(number.byMicroBatch));
}

} // namespace meshwright::exec
