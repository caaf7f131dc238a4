// `meshwright compile`: writes a compiled program to a file.

#include "program/Encoding.h"
#include "runtime/io/UpdateOffsets.h"
#include "support/Files.h"
#include "tools/meshwright/ModelArguments.h"

namespace meshwright::tool {
namespace {

class CompileCommand final : public Command {
public:
  explicit CompileCommand(CLI::App &app)
      : Command(
            app, "compile",
            "Compile a model into a self-contained program file",
            "  meshwright compile model.mlir --strategy dp.json -o model.mw\n"
            "  meshwright compile model.mlir --device cuda --evaluate -o "
            "forward.mw") {
    CLI::Option *evaluate =
        parser.add_flag("--evaluate", forEvaluation,
                        "Compile for 'evaluate' rather than 'run'");
    parser
        .add_flag(
            "--accumulate", accumulates,
            "Compile for a session that accumulates gradients across batches")
        ->excludes(evaluate);
    addInputPath("--share-weights", "PROGRAM", trainingProgramPath,
                 "Compile for a session, to read the weights of this training "
                 "program in place")
        ->needs(evaluate);
    addInputPath("--load", "CHECKPOINT", checkpointPath,
                 "The checkpoint that the program will resume, if it had other "
                 "weights frozen")
        ->excludes(evaluate);
    CLI::Option *pack =
        parser
            .add_option("--pack", packingSize,
                        "Compile for a session, to compute only the live "
                        "tokens of padded batches")
            ->type_name("ROWS,SLOTS,LABELS")
            ->delimiter(',')
            ->expected(3);
    parser
        .add_flag("--dense", isDense,
                  "With --pack: each row is one whole sample without padding")
        ->needs(pack);
    parser
        .add_flag(
            "--describe-packing", describesPacking,
            "Write only how batches can be packed, or fail with the obstacle")
        ->excludes(pack);
    addOutputPath("-o,--output", "PROGRAM", outputPath,
                  "The output program file")
        ->required();
  }

  int run() override {
    CompileRequest request = modelArguments.readRequest();
    request.evaluate = forEvaluation;
    request.accumulate = accumulates;
    request.updateOffsets = runtime::readUpdateOffsets(checkpointPath);
    if (describesPacking) {
      replaceFile(outputPath,
                  program::encodeTokenPacking(describeTokenPacking(request)));
      return 0;
    }
    if (!packingSize.empty())
      request.packingSize = {packingSize[0], packingSize[1], packingSize[2],
                             isDense};
    std::optional<program::Program> trainingProgram;
    if (!trainingProgramPath.empty())
      request.trainingProgram = &trainingProgram.emplace(program::decodeProgram(
          MappedFile(trainingProgramPath).getCharacters(),
          trainingProgramPath.native()));
    replaceFile(outputPath,
                program::encodeProgram(compileAndValidate(request)));
    return 0;
  }

private:
  ModelArguments modelArguments{*this};
  bool forEvaluation = false, accumulates = false, isDense = false,
       describesPacking = false;
  std::vector<int64_t> packingSize;
  Path outputPath, trainingProgramPath, checkpointPath;
};

} // namespace

std::unique_ptr<Command> createCompileCommand(CLI::App &app) {
  return std::make_unique<CompileCommand>(app);
}

} // namespace meshwright::tool
