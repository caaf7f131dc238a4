// Parses the command line, runs the selected subcommand, and converts
// exceptions to exit statuses.

#include "runtime/Train.h"
#include "support/Format.h"
#include "tools/meshwright/Command.h"
#include "tools/meshwright/StepPrinter.h"

#include <array>
#include <csignal>
#include <iostream>
#include <thread>

namespace meshwright::tool {
namespace {

constexpr int kInputErrorStatus = 2;

int runSelectedCommand(int argc, char **argv) {
  CLI::App app("Compiles a model and a strategy into one training program per "
               "rank, and runs it.",
               "meshwright");
  app.set_version_flag("--version", "meshwright " MESHWRIGHT_VERSION);
  app.require_subcommand(0, 1);
  app.footer("Examples:\n"
             "  meshwright verify model.mlir --strategy dp.json\n"
             "  meshwright run model.mlir --strategy dp.json --device cuda\n\n"
             "Exit status: 0 success, 1 the run or the check failed, 2 invalid "
             "input or usage.");
  std::array commands{createCompileCommand(app), createRunCommand(app),
                      createVerifyCommand(app),  createEvaluateCommand(app),
                      createMergeCommand(app),   createExplainCommand(app),
                      createPlanCommand(app),    createMeasureCommand(app)};

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success &helpOrVersion) {
    return app.exit(helpOrVersion);
  } catch (const CLI::ParseError &error) {
    throwInputError(kNoLocation, "{}; see --help", error.what());
  }
  for (const auto &command : commands)
    if (command->parser.parsed()) {
      command->checkOutputPaths();
      return command->run();
    }
  std::cerr << app.help();
  return kInputErrorStatus;
}

/// Under a launcher, all ranks usually hit the same input error. Delaying the
/// other ranks lets rank 0 report it once; the launcher then terminates them.
void delayNonLeadProcess() {
  try {
    if (!runtime::isLeadProcess())
      std::this_thread::sleep_for(std::chrono::seconds(2));
  } catch (const InputError &) {
    // The launcher's environment variables are invalid, so the rank is unknown.
    return;
  }
}

} // namespace

} // namespace meshwright::tool

int main(int argc, char **argv) {
  using namespace meshwright;
  // With these signals ignored, a write beyond the file size limit or to a
  // closed pipe returns an error, so that a run can still save its checkpoint.
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGPIPE, SIG_IGN);
  try {
    int status = tool::runSelectedCommand(argc, argv);
    tool::flushStandardOutput();
    return status;
  } catch (const InputError &error) {
    tool::delayNonLeadProcess();
    std::cout << std::flush;
    std::cerr << error.what() + std::string("\n");
    // Skip the exit handlers of CUDA and NCCL, which may block on a peer.
    std::_Exit(tool::kInputErrorStatus);
  } catch (const std::bad_alloc &) {
    runtime::exitImmediately("out of memory");
  } catch (const std::exception &error) {
    runtime::exitImmediately(error.what());
  }
}
