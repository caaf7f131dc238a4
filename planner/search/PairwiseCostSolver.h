// Minimizes a sum of unary and pairwise costs over discrete variables, by
// variable elimination (non-serial dynamic programming).

#ifndef MESHWRIGHT_PLANNER_SEARCH_PAIRWISECOSTSOLVER_H
#define MESHWRIGHT_PLANNER_SEARCH_PAIRWISECOSTSOLVER_H

#include <cstddef>
#include <functional>
#include <vector>

namespace meshwright::planner {

/// The running time is exponential only in the treewidth of the graph of
/// pairwise costs, which is small because a model's graph is nearly a chain.
class PairwiseCostSolver {
public:
  /// For each variable, the index of its value.
  using Assignment = std::vector<size_t>;

  /// Adds a variable whose value `i` costs `unaryCosts[i]`, and returns the
  /// variable's index.
  size_t addVariable(std::vector<double> unaryCosts);
  /// Adds the term `getCost(value of first, value of second)`. The variables
  /// `first` and `second` must differ.
  void addPairwiseCost(size_t first, size_t second,
                       const std::function<double(size_t, size_t)> &getCost);

  /// Returns an assignment of minimum cost. A variable whose elimination would
  /// create a table of more than `maxTableSize` entries is instead fixed to the
  /// value with the lowest unary cost, so the result may then be suboptimal.
  Assignment findMinimum(size_t maxTableSize = 1 << 16) const;

  double computeCost(const Assignment &assignment) const;

private:
  /// The cost of each combination of values of `variables`, in row-major order.
  struct CostTable {
    std::vector<size_t> variables;
    std::vector<double> costs;
  };
  class Eliminator;

  double lookUpCost(const CostTable &table, const Assignment &assignment) const;

  std::vector<size_t> domainSizes;
  std::vector<CostTable> tables;
};

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_SEARCH_PAIRWISECOSTSOLVER_H
