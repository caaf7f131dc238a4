#include "runtime/ranks/TuningAgreement.h"

#include <algorithm>
#include <ranges>

namespace meshwright::runtime {

void agreeOnTuningResults(std::span<TuningResult> results,
                          Transport &transport) {
  constexpr std::string_view kOperation = "choosing algorithms";
  auto getProblem = [](const TuningResult &result) {
    return std::pair(result.keyChecksum, result.candidateCount);
  };
  auto selectedResults =
      transport.gatherLists(std::ranges::to<std::vector>(results), kOperation) |
      std::views::join | std::ranges::to<std::vector>();
  // The sort is stable, so the lowest rank's result is the one that remains.
  std::ranges::stable_sort(selectedResults, {}, getProblem);
  selectedResults.erase(
      std::ranges::unique(selectedResults, {}, getProblem).begin(),
      selectedResults.end());

  size_t count = selectedResults.size();
  transport.broadcast(asMutableBytes(count), kOperation);
  selectedResults.resize(count);
  transport.broadcast(std::as_writable_bytes(std::span(selectedResults)),
                      kOperation);
  for (TuningResult &result : results)
    result = *std::ranges::lower_bound(selectedResults, getProblem(result), {},
                                       getProblem);
}

} // namespace meshwright::runtime
