// `meshwright plan`: searches for a strategy and writes it, or reports why no
// strategy fits in memory.

#include "planner/Units.h"
#include "planner/search/Search.h"
#include "support/Files.h"
#include "tools/meshwright/PlanArguments.h"

#include <format>
#include <iostream>

using namespace meshwright::planner;

namespace meshwright::tool {
namespace {

std::string formatSearchSummary(const SearchResult &result,
                                const Cluster &cluster) {
  const Plan &plan = result.bestPlan;
  return std::format(
      "Simulated {} per step on {} of {} {}, using {} of {} each.\n"
      "The search evaluated {} candidates, with {} profiles and {} "
      "compilations.\n",
      formatSeconds(plan.stepSeconds), plan.rankCount, cluster.getGpuCount(),
      cluster.device == program::Device::Cpu ? "CPU ranks" : "GPUs",
      formatBytes(static_cast<double>(plan.totalBytes)),
      formatBytes(cluster.memoryBytes), result.candidateCount,
      result.profileCount, result.compilationCount);
}

std::string formatOutOfMemoryError(const Plan &smallestPlan,
                                   const CompileRequest &request,
                                   const Cluster &cluster) {
  auto totalBytes = static_cast<double>(smallestPlan.totalBytes);
  std::string message =
      std::format("{}: error: no plan fits in memory; the smallest needs {} "
                  "per GPU, {} more than the {} available.\n"
                  "Its arena is {}. A plan would fit with:\n",
                  request.model.name, formatBytes(totalBytes),
                  formatBytes(totalBytes - cluster.memoryBytes),
                  formatBytes(cluster.memoryBytes),
                  formatBytes(static_cast<double>(smallestPlan.arenaBytes)));
  for (const std::string &hint :
       suggestMemoryFixes(request, cluster, smallestPlan))
    message += "  " + hint + "\n";
  return message;
}

class PlanCommand final : public Command {
public:
  explicit PlanCommand(CLI::App &app)
      : Command(
            app, "plan",
            "Search for the fastest strategy that fits in a cluster's memory",
            "  meshwright plan model.mlir --cluster h100x64.json --strategy "
            "adamw.json -o plan.json\n"
            "  meshwright plan model.mlir --gpus 1 --memory 24") {
    addNumber(
        "--effort", "FACTOR", effort,
        "Multiply the number of plans that the search compiles by FACTOR");
    addOutputPath("-o,--output", "S.json", outputPath,
                  "The output strategy file (default: standard output)");
  }

  int run() override {
    Cluster cluster = planArguments.readCluster();
    CompileRequest request = planArguments.readRequest(cluster);
    SearchResult result = searchPlans(request, cluster, effort);
    if (!result.bestPlan.fitsInMemory(cluster)) {
      std::cerr << formatOutOfMemoryError(result.bestPlan, request, cluster);
      return 1;
    }
    if (outputPath.empty())
      std::cout << result.bestPlan.strategy << std::flush;
    else
      replaceFile(outputPath, result.bestPlan.strategy);
    (outputPath.empty() ? std::cerr : std::cout)
        << formatSearchSummary(result, cluster);
    return 0;
  }

private:
  PlanArguments planArguments{*this};
  double effort = 1;
  Path outputPath;
};

} // namespace

std::unique_ptr<Command> createPlanCommand(CLI::App &app) {
  return std::make_unique<PlanCommand>(app);
}

} // namespace meshwright::tool
