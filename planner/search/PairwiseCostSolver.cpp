#include "planner/search/PairwiseCostSolver.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <ranges>
#include <set>

namespace meshwright::planner {

size_t PairwiseCostSolver::addVariable(std::vector<double> unaryCosts) {
  size_t variable = domainSizes.size();
  domainSizes.push_back(unaryCosts.size());
  tables.push_back({{variable}, std::move(unaryCosts)});
  return variable;
}

void PairwiseCostSolver::addPairwiseCost(
    size_t first, size_t second,
    const std::function<double(size_t, size_t)> &getCost) {
  CostTable &table = tables.emplace_back(CostTable{{first, second}});
  for (size_t i = 0; i < domainSizes[first]; ++i)
    for (size_t j = 0; j < domainSizes[second]; ++j)
      table.costs.push_back(getCost(i, j));
}

double PairwiseCostSolver::lookUpCost(const CostTable &table,
                                      const Assignment &assignment) const {
  size_t index = 0;
  for (size_t variable : table.variables)
    index = index * domainSizes[variable] + assignment[variable];
  return table.costs[index];
}

double PairwiseCostSolver::computeCost(const Assignment &assignment) const {
  double cost = 0;
  for (const CostTable &table : tables)
    cost += lookUpCost(table, assignment);
  return cost;
}

/// The mutable state of one call to `findMinimum`.
class PairwiseCostSolver::Eliminator {
public:
  explicit Eliminator(const PairwiseCostSolver &solver)
      : solver(solver), assignment(solver.domainSizes.size()),
        tablesByVariable(assignment.size()), isFixed(assignment.size()) {
    for (const CostTable &table : solver.tables)
      registerTable(table);
  }

  /// Greedily eliminates the variable that yields the smallest table, then
  /// assigns the variables in the reverse order.
  Assignment findMinimum(size_t maxTableSize) {
    std::set<std::pair<double, size_t>> queue;
    std::vector<double> tableSizes(assignment.size());
    auto updatePriority = [&](size_t variable) {
      queue.erase({tableSizes[variable], variable});
      tableSizes[variable] = getMergedTableSize(variable);
      queue.emplace(tableSizes[variable], variable);
    };
    for (size_t variable = 0; variable < assignment.size(); ++variable)
      updatePriority(variable);
    std::vector<size_t> eliminationOrder;
    while (!queue.empty()) {
      auto [tableSize, variable] = queue.extract(queue.begin()).value();
      std::vector<size_t> neighbors = getNeighbors(variable);
      if (tableSize > static_cast<double>(maxTableSize)) {
        fixByUnaryCost(variable);
      } else {
        eliminateVariable(variable, neighbors);
        eliminationOrder.push_back(variable);
      }
      std::ranges::for_each(neighbors, updatePriority);
    }
    for (size_t variable : std::views::reverse(eliminationOrder))
      assignBestValue(variable);
    return assignment;
  }

private:
  void registerTable(const CostTable &table) {
    for (size_t variable : table.variables)
      tablesByVariable[variable].push_back(&table);
  }

  std::vector<size_t> getNeighbors(size_t variable) const {
    std::set<size_t> neighbors;
    for (const CostTable *table : tablesByVariable[variable])
      for (size_t neighbor : table->variables)
        if (neighbor != variable && !isFixed[neighbor])
          neighbors.insert(neighbor);
    return {neighbors.begin(), neighbors.end()};
  }

  double getMergedTableSize(size_t variable) const {
    double entryCount = 1;
    for (size_t neighbor : getNeighbors(variable))
      entryCount *= static_cast<double>(solver.domainSizes[neighbor]);
    return entryCount;
  }

  /// Assigns `variable` its cheapest value given the current values of its
  /// neighbors, and returns the cost of that value.
  double assignBestValue(size_t variable) {
    std::pair best(std::numeric_limits<double>::infinity(), size_t{0});
    for (size_t value = 0; value < solver.domainSizes[variable]; ++value) {
      assignment[variable] = value;
      double cost = 0;
      for (const CostTable *table : tablesByVariable[variable])
        cost += solver.lookUpCost(*table, assignment);
      best = std::min(best, {cost, value});
    }
    assignment[variable] = best.second;
    return best.first;
  }

  /// Advances `variables` to their next combination of values in row-major
  /// order. Returns false after the last combination.
  bool incrementAssignment(const std::vector<size_t> &variables) {
    for (size_t variable : std::views::reverse(variables)) {
      assignment[variable] =
          (assignment[variable] + 1) % solver.domainSizes[variable];
      if (assignment[variable] != 0)
        return true;
    }
    return false;
  }

  /// Replaces the tables that contain `variable` with one table over
  /// `neighbors`, whose entries are the minimum over the values of `variable`.
  void eliminateVariable(size_t variable,
                         const std::vector<size_t> &neighbors) {
    CostTable &merged = mergedTables.emplace_back(CostTable{neighbors});
    for (size_t neighbor : neighbors) {
      assignment[neighbor] = 0;
      std::erase_if(tablesByVariable[neighbor], [&](const CostTable *table) {
        return std::ranges::contains(table->variables, variable);
      });
    }
    do
      merged.costs.push_back(assignBestValue(variable));
    while (incrementAssignment(neighbors));
    registerTable(merged);
  }

  void fixByUnaryCost(size_t variable) {
    const std::vector<double> &unaryCosts =
        tablesByVariable[variable].front()->costs;
    assignment[variable] =
        std::ranges::min_element(unaryCosts) - unaryCosts.begin();
    isFixed[variable] = true;
  }

  const PairwiseCostSolver &solver;
  Assignment assignment;
  /// The first table of each variable holds its unary costs.
  std::vector<std::vector<const CostTable *>> tablesByVariable;
  std::vector<bool> isFixed;
  std::deque<CostTable> mergedTables;
};

PairwiseCostSolver::Assignment
PairwiseCostSolver::findMinimum(size_t maxTableSize) const {
  return Eliminator(*this).findMinimum(maxTableSize);
}

} // namespace meshwright::planner
