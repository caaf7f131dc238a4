// Size arithmetic in `double`, where products of extents cannot overflow.

#ifndef MESHWRIGHT_PLANNER_COST_ARITHMETIC_H
#define MESHWRIGHT_PLANNER_COST_ARITHMETIC_H

#include <cmath>
#include <cstdint>
#include <initializer_list>

namespace meshwright::planner {

inline double toDouble(int64_t value) { return static_cast<double>(value); }

inline double multiplyAsDouble(std::initializer_list<int64_t> factors) {
  double product = 1;
  for (int64_t factor : factors)
    product *= toDouble(factor);
  return product;
}

inline double getTileCount(int64_t extent, int64_t tileSize) {
  return std::ceil(toDouble(extent) / toDouble(tileSize));
}

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_COST_ARITHMETIC_H
