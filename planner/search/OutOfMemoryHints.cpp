// Finds changes to the cluster or the strategy under which a plan would fit in
// device memory, for the error message of `meshwright plan`.

#include "dialects/dist/Mesh.h"
#include "planner/Json.h"
#include "planner/Units.h"
#include "planner/search/Search.h"

#include <format>

namespace meshwright::planner {

/// A hint needs any plan that fits, not the fastest, so a short search
/// suffices.
static constexpr double kHintSearchEffort = 0.3;

/// Doubles the host count until a plan fits, and returns that plan's rank
/// count. Gives up once a doubling reduces the memory per GPU by less than 10%.
static std::optional<int64_t>
findSufficientGpuCount(const CompileRequest &request, Cluster cluster,
                       int64_t minTotalBytes) {
  while (2 * cluster.getGpuCount() <= dist::kMaxRanks) {
    cluster.hostCount *= 2;
    Plan plan = searchPlans(request, cluster, kHintSearchEffort).bestPlan;
    if (plan.fitsInMemory(cluster))
      return plan.rankCount;
    if (10 * plan.totalBytes > 9 * minTotalBytes)
      break;
    minTotalBytes = plan.totalBytes;
  }
  return std::nullopt;
}

std::vector<std::string> suggestMemoryFixes(const CompileRequest &request,
                                            const Cluster &cluster,
                                            const Plan &smallestPlan) {
  std::vector<std::string> hints{
      std::format("GPUs with {} each",
                  formatBytes(static_cast<double>(smallestPlan.totalBytes)))};
  if (std::optional<int64_t> gpuCount =
          findSufficientGpuCount(request, cluster, smallestPlan.totalBytes))
    hints.push_back(std::format("{} of these GPUs", *gpuCount));

  auto addHintIfPlanFits = [&](const Json &strategy,
                               const std::string &description) {
    CompileRequest modifiedRequest = request;
    modifiedRequest.strategy.text = formatJson(strategy);
    Plan plan =
        searchPlans(modifiedRequest, cluster, kHintSearchEffort).bestPlan;
    if (plan.fitsInMemory(cluster))
      hints.push_back(std::format("{}, at a simulated {} per step", description,
                                  formatSeconds(plan.stepSeconds)));
  };
  const Json userStrategy = Json::parse(request.strategy.text);
  if (!userStrategy.contains("/zero/offload"_json_pointer)) {
    Json strategy = userStrategy;
    strategy["zero"]["offload"] = true;
    addHintIfPlanFits(strategy, R"("zero": {"offload": true})");
  }
  for (const char *key : {"zero", "micro_batches", "recompute"})
    if (userStrategy.contains(key)) {
      Json strategy = userStrategy;
      strategy.erase(key);
      addHintIfPlanFits(strategy,
                        std::format("\"{}\" removed from the strategy", key));
    }
  return hints;
}

} // namespace meshwright::planner
