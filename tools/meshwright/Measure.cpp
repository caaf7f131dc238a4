// `meshwright measure`: benchmarks this machine and writes a cluster file.

#include "support/Files.h"
#include "tools/meshwright/ModelArguments.h"
#include "tools/meshwright/measure/Calibration.h"

#include <iostream>

namespace meshwright::tool {
namespace {

class MeasureCommand final : public Command {
public:
  explicit MeasureCommand(CLI::App &app)
      : Command(app, "measure",
                "Benchmark this machine, and write a cluster file for 'plan' "
                "and 'explain'",
                "  meshwright measure -o cluster.json") {
    parser
        .add_option("--device", deviceName,
                    "The device to benchmark (default: cuda)")
        ->type_name("cpu|cuda");
    addOutputPath("-o,--output", "C.json", outputPath,
                  "The output cluster file")
        ->required();
  }

  int run() override {
    // Open the file first, so that an invalid path fails before the benchmarks.
    OutputFile file(outputPath);
    planner::Cluster cluster =
        calibrateCluster(parseDevice(deviceName), [](const std::string &line) {
          std::cout << line << '\n' << std::flush;
        });
    file.write(0, cluster.toJson());
    file.commit();
    return 0;
  }

private:
  std::string deviceName = "cuda";
  Path outputPath;
};

} // namespace

std::unique_ptr<Command> createMeasureCommand(CLI::App &app) {
  return std::make_unique<MeasureCommand>(app);
}

} // namespace meshwright::tool
