// `meshwright explain`: prints or writes the planner's report on a strategy.

#include "planner/explain/Explain.h"

#include "support/Files.h"
#include "support/Format.h"
#include "tools/meshwright/PlanArguments.h"

#include <iostream>

using namespace meshwright::planner;

namespace meshwright::tool {
namespace {

class ExplainCommand final : public Command {
public:
  explicit ExplainCommand(CLI::App &app)
      : Command(app, "explain",
                "Report a strategy's placements, communication, memory and "
                "simulated time",
                "  meshwright explain model.mlir --strategy dp.json\n"
                "  meshwright explain model.mlir --strategy plan.json "
                "--cluster h100x64.json --html plan.html") {
    parser.add_flag("--json", printsJson, "Print the report as JSON");
    addOutputPath("--html", "FILE", htmlPath,
                  "Write the report as a self-contained HTML page");
  }

  int run() override {
    if (printsJson && !htmlPath.empty())
      throwInputError(kNoLocation, "--json and --html are mutually exclusive");
    ReportFormat format = printsJson         ? ReportFormat::Json
                          : htmlPath.empty() ? ReportFormat::Text
                                             : ReportFormat::Html;
    Cluster cluster = planArguments.readCluster();
    std::string report =
        explainStrategy(planArguments.readRequest(cluster), cluster, format);
    if (htmlPath.empty())
      std::cout << report << std::flush;
    else
      replaceFile(htmlPath, report);
    return 0;
  }

private:
  PlanArguments planArguments{*this};
  bool printsJson = false;
  Path htmlPath;
};

} // namespace

std::unique_ptr<Command> createExplainCommand(CLI::App &app) {
  return std::make_unique<ExplainCommand>(app);
}

} // namespace meshwright::tool
