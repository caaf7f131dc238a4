// `meshwright evaluate`: runs the forward pass over a dataset, prints the mean
// loss, and optionally writes the model's named outputs.

#include "support/Format.h"
#include "tools/meshwright/ModelArguments.h"
#include "tools/meshwright/RunArguments.h"
#include "tools/meshwright/StepPrinter.h"

#include <cmath>
#include <iostream>

namespace meshwright::tool {
namespace {

class EvaluateCommand final : public Command {
public:
  explicit EvaluateCommand(CLI::App &app)
      : Command(app, "evaluate",
                "Run a model's forward pass, and write its named outputs",
                "  meshwright evaluate model.mlir --load ckpt --data "
                "test.safetensors\n"
                "  meshwright evaluate model.mlir --load weights.safetensors "
                "--data image=x.npy -o out.safetensors") {
    addNumber("--steps", "N", stepCount,
              "The number of batches to evaluate (default: one epoch)");
    addOutputPath("-o,--output", "FILE.safetensors", options.output,
                  "The file for the outputs of all steps, concatenated along "
                  "dimension 0");
    parser.add_flag("--json", printsJson,
                    "Print one JSON line per step, and a JSON summary");
  }

  int run() override {
    if (stepCount == 0)
      throwInputError(kNoLocation, "--steps is 0; expected at least 1");
    program::Program program =
        modelArguments.loadProgram(/*forEvaluation=*/true);
    runArguments.applyTo(options);
    options.fullEpoch = !stepCount;
    options.steps = stepCount.value_or(1);
    options.onStep = StepPrinter(program, printsJson);
    auto meanLoss = static_cast<float>(runtime::evaluate(program, options));
    if (runtime::isLeadProcess())
      std::cout << (printsJson ? std::format("{{\"mean_loss\": {}}}\n",
                                             formatJsonNumber(meanLoss))
                               : std::format("mean loss {:g}\n", meanLoss));
    if (!std::isfinite(meanLoss))
      throw NonFiniteError(
          std::format("the mean loss is not finite ({}); check --data and "
                      "--load for NaN or infinite values",
                      meanLoss));
    return 0;
  }

private:
  ModelArguments modelArguments{
      *this, "The model, in MLIR, or a program from 'compile --evaluate'"};
  RunArguments runArguments{*this};
  runtime::EvaluateOptions options;
  std::optional<int64_t> stepCount;
  bool printsJson = false;
};

} // namespace

std::unique_ptr<Command> createEvaluateCommand(CLI::App &app) {
  return std::make_unique<EvaluateCommand>(app);
}

} // namespace meshwright::tool
