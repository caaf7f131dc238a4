// Writes the strategy file of a candidate, by merging the candidate's settings
// into the user's strategy.

#ifndef MESHWRIGHT_PLANNER_SEARCH_STRATEGYWRITER_H
#define MESHWRIGHT_PLANNER_SEARCH_STRATEGYWRITER_H

#include "planner/Json.h"
#include "planner/search/SearchSpace.h"

namespace meshwright::planner {

class StrategyWriter {
public:
  /// `model` must outlive this object.
  StrategyWriter(const Model &model, const Source &userStrategy,
                 FixedSettings fixed)
      : model(model), userJson(Json::parse(userStrategy.text)), fixed(fixed) {}

  std::string
  formatStrategy(const Candidate &candidate,
                 const std::vector<std::string> &recomputedScopes) const;
  /// Like `formatStrategy`, but without a pipeline or ZeRO, and with one bucket
  /// per parameter. `Estimator` adds the effects of those settings.
  std::string formatProfilingStrategy(
      const Candidate &candidate,
      const std::vector<std::string> &recomputedScopes) const;

private:
  Json createPlaceRules(const Candidate &candidate) const;
  /// Returns the user's strategy with the mesh, the "place" rules and the
  /// micro-batch count of `candidate`.
  Json createCommonSettings(const Candidate &candidate) const;
  void setRecompute(Json &strategy,
                    const std::vector<std::string> &scopes) const;

  const Model &model;
  Json userJson;
  FixedSettings fixed;
};

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_SEARCH_STRATEGYWRITER_H
