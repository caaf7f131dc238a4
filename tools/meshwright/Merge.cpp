// `meshwright merge`: converts a sharded checkpoint to one safetensors file.

#include "runtime/Checkpoint.h"
#include "tools/meshwright/Command.h"

namespace meshwright::tool {
namespace {

class MergeCommand final : public Command {
public:
  explicit MergeCommand(CLI::App &app)
      : Command(
            app, "merge",
            "Write a checkpoint's unsharded weights to one safetensors file",
            "  meshwright merge checkpoint -o weights.safetensors") {
    addInputPath("CHECKPOINT", "DIR", checkpointPath,
                 "A checkpoint directory from 'run --save'")
        ->required();
    addOutputPath("-o,--output", "FILE.safetensors", outputPath,
                  "The output weights file")
        ->required();
  }

  int run() override {
    runtime::mergeCheckpoint(checkpointPath, outputPath);
    return 0;
  }

private:
  Path checkpointPath, outputPath;
};

} // namespace

std::unique_ptr<Command> createMergeCommand(CLI::App &app) {
  return std::make_unique<MergeCommand>(app);
}

} // namespace meshwright::tool
