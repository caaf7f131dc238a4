// `meshwright run`: trains a model, and prints its progress and a summary.

#include "support/Format.h"
#include "support/Posix.h"
#include "tools/meshwright/ModelArguments.h"
#include "tools/meshwright/RunArguments.h"
#include "tools/meshwright/StepPrinter.h"

#include <csignal>
#include <iostream>

namespace meshwright::tool {
namespace {

/// Returns a flag that a termination signal sets. The flag is in shared memory,
/// so any forked rank may receive the signal.
const std::atomic<bool> *installStopSignalHandlers() {
  static ProcessShared<std::atomic<bool>> isStopRequested;
  for (int signal : {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU}) {
    auto previousHandler =
        std::signal(signal, [](int) { *isStopRequested = true; });
    // Under nohup, SIGHUP must stay ignored.
    if (signal == SIGHUP && previousHandler == SIG_IGN)
      std::signal(signal, SIG_IGN);
  }
  return &*isStopRequested;
}

std::string formatJsonSummary(const runtime::TrainSummary &summary) {
  return std::format(
      "{{\"step_ms\": {}, \"peak_bytes\": {}, \"arena_bytes\": {}, "
      "\"host_bytes\": {}, \"first_step_s\": {}}}\n",
      formatJsonNumber(static_cast<float>(summary.medianStepSeconds * 1000)),
      summary.peakBytes, summary.arenaBytes, summary.hostBytes,
      formatJsonNumber(static_cast<float>(summary.firstStepSeconds)));
}

class RunCommand final : public Command {
public:
  explicit RunCommand(CLI::App &app)
      : Command(app, "run",
                "Train a model on all of its ranks, or run one rank under a "
                "launcher",
                "  meshwright run model.mlir --strategy dp.json --data "
                "train.safetensors\n"
                "  meshwright run model.mw --steps 5000 --load ckpt --save "
                "ckpt --save-every 500\n"
                "  mpirun -n 4 meshwright run model.mw --data tokens.bin "
                "--shuffle --json") {
    options.steps = 10;
    addNumber("--steps", "N", options.steps,
              "The number of steps; includes the checkpoint's steps if --load "
              "equals --save");
    // Registered as an input, because no output file may overwrite it.
    addInputPath("--save", "CHECKPOINT", options.save,
                 "The checkpoint directory, written at the end and when the "
                 "run is interrupted");
    parser.add_flag(
        "--overwrite", options.overwrite,
        "Allow --save to replace a checkpoint that this run did not load");
    addNumber("--save-every", "N", options.saveEvery,
              "Also save after every N steps");
    addOutputPath("--trace", "FILE", options.trace,
                  "Write a Perfetto trace of the last steps");
    parser.add_flag("--json", printsJson,
                    "Print one JSON line per step, and a JSON summary");
  }

  int run() override {
    if (options.saveEvery > 0 && options.save.empty())
      throwInputError(kNoLocation, "--save-every requires --save");
    if (options.overwrite && options.save.empty())
      throwInputError(kNoLocation, "--overwrite requires --save");
    program::Program program = modelArguments.loadProgram(
        /*forEvaluation=*/false, runArguments.getLoadPath());
    runArguments.applyTo(options);
    if (!options.data.sources.empty())
      options.packedCompiler =
          modelArguments.createPackedCompiler(options.load);
    StepPrinter printer(program, printsJson);
    options.onStep = std::ref(printer);
    if (!options.save.empty())
      options.stop = installStopSignalHandlers();

    runtime::TrainSummary summary = runtime::train(program, options);
    if (runtime::isLeadProcess()) {
      std::cout << (printsJson ? formatJsonSummary(summary)
                               : formatTextSummary(summary, program, printer))
                << std::flush;
      if (summary.stopped && !options.save.empty())
        std::cerr << "meshwright: interrupted; saved step "
                  << summary.totalSteps << " to " << options.save << "\n";
    }
    return summary.stopped ? 1 : 0;
  }

private:
  std::string formatTextSummary(const runtime::TrainSummary &summary,
                                const program::Program &program,
                                const StepPrinter &printer) const {
    std::string lines;
    if (summary.stepsRun > 0)
      lines = std::format(
          "{} {} on {}: {}, at most {:.1f} MiB per rank\n", summary.stepsRun,
          summary.stepsRun == 1 ? "step" : "steps", formatRankCount(program),
          printer.formatThroughput(summary.medianStepSeconds),
          static_cast<double>(summary.peakBytes) / (1 << 20));
    if (!options.save.empty() && !summary.stopped)
      lines += std::format("\"{}\" holds step {}\n", options.save.native(),
                           summary.totalSteps);
    return lines;
  }

  ModelArguments modelArguments{*this,
                                "The model, in MLIR, or a compiled program"};
  RunArguments runArguments{*this};
  runtime::TrainOptions options;
  bool printsJson = false;
};

} // namespace

std::unique_ptr<Command> createRunCommand(CLI::App &app) {
  return std::make_unique<RunCommand>(app);
}

} // namespace meshwright::tool
