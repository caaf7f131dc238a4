// The arguments that select a model, a strategy and a device, and the loading
// of the files that they name.

#ifndef MESHWRIGHT_TOOLS_MESHWRIGHT_MODELARGUMENTS_H
#define MESHWRIGHT_TOOLS_MESHWRIGHT_MODELARGUMENTS_H

#include "passes/Compiler.h"
#include "runtime/Train.h"
#include "tools/meshwright/Command.h"

namespace meshwright::tool {

/// Reads a model, strategy or cluster file. Throws `InputError`.
Source readSource(const Path &path);
/// Parses the value of --device. Throws `InputError`.
program::Device parseDevice(const std::string &name);
/// Compiles `request`, and applies the validation that a program file must pass
/// when it is loaded.
program::Program compileAndValidate(const CompileRequest &request);

/// MODEL, --strategy and --device.
class ModelArguments {
public:
  /// `defaultDevice` describes, in --help, the device when --device is absent.
  ModelArguments(Command &command,
                 const std::string &modelHelp = "The model, in MLIR",
                 const std::string &defaultDevice = "cpu");

  /// Returns the value of --device, if it is present.
  std::optional<program::Device> getDevice() const;
  /// Reads the model and strategy files.
  CompileRequest readRequest() const;
  /// Decodes MODEL if it is a compiled program, and otherwise compiles it.
  /// `checkpoint` is the checkpoint that a training program will load, if any.
  program::Program loadProgram(bool forEvaluation,
                               const Path &checkpoint = {}) const;
  /// Returns nullopt if MODEL is a compiled program, or cannot be packed.
  std::optional<runtime::PackedCompiler>
  createPackedCompiler(const Path &checkpoint) const;

private:
  Path modelPath, strategyPath;
  std::string deviceName;
};

} // namespace meshwright::tool

#endif // MESHWRIGHT_TOOLS_MESHWRIGHT_MODELARGUMENTS_H
