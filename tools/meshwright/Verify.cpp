// `meshwright verify`: trains a plan and a single-device reference on the same
// data, and compares their results.

#include "runtime/Verify.h"
#include "runtime/io/UpdateOffsets.h"

#include "tools/meshwright/ModelArguments.h"
#include "tools/meshwright/RunArguments.h"
#include "tools/meshwright/StepPrinter.h"

#include <format>
#include <iostream>

namespace meshwright::tool {
namespace {

class VerifyCommand final : public Command {
public:
  explicit VerifyCommand(CLI::App &app)
      : Command(app, "verify",
                "Check that a plan matches a single-device run numerically",
                "  meshwright verify model.mlir --strategy dp.json\n"
                "  meshwright verify model.mlir --strategy dp.json --device "
                "cuda --steps 10") {
    options.steps = 3;
    addNumber("--steps", "N", options.steps, "The number of steps to compare");
  }

  int run() override {
    CompileRequest request = modelArguments.readRequest();
    request.updateOffsets =
        runtime::readUpdateOffsets(runArguments.getLoadPath());
    program::Program plan = compileAndValidate(request);
    request.oneDevice = true;
    program::Program reference = compileAndValidate(request);
    runArguments.applyTo(options);

    runtime::VerifyResult result = runtime::verify(plan, reference, options);
    if (runtime::isLeadProcess())
      printResult(result, plan);
    return result.failure.empty() ? 0 : 1;
  }

private:
  void printResult(const runtime::VerifyResult &result,
                   const program::Program &plan) const {
    if (!result.failure.empty()) {
      std::cerr << result.failure << "\n";
      return;
    }
    std::cout << std::format(
        "verified: the plan on {} matches one device for {} {}\n",
        formatRankCount(plan), options.steps,
        options.steps == 1 ? "step" : "steps");
    std::cout << std::format(
        "largest relative error: {:.2g}{} ({:.2g} is allowed)\n",
        result.largestError,
        result.largestError > 0 ? ", in " + result.largestErrorLocation : "",
        result.tolerance);
  }

  ModelArguments modelArguments{*this};
  RunArguments runArguments{*this};
  runtime::VerifyOptions options;
};

} // namespace

std::unique_ptr<Command> createVerifyCommand(CLI::App &app) {
  return std::make_unique<VerifyCommand>(app);
}

} // namespace meshwright::tool
