// The base class of the subcommands. To add a subcommand, implement it in its
// own file, declare its factory function here, and call that from Main.cpp.

#ifndef MESHWRIGHT_TOOLS_MESHWRIGHT_COMMAND_H
#define MESHWRIGHT_TOOLS_MESHWRIGHT_COMMAND_H

#include "support/MappedFile.h"

#include <CLI/CLI.hpp>
#include <memory>
#include <optional>
#include <vector>

namespace meshwright::tool {

/// A subclass registers its options in its constructor. The options point to
/// its members, so it cannot be copied.
class Command {
public:
  /// Adds the subcommand `name` to `app`.
  Command(CLI::App &app, const std::string &name, const std::string &summary,
          const std::string &examples);
  Command(const Command &) = delete;
  Command &operator=(const Command &) = delete;
  virtual ~Command() = default;

  /// Returns the exit status, or throws `InputError` or `RunError`.
  virtual int run() = 0;

  /// Throws an `InputError` if an output path is also an input path, or is part
  /// of a checkpoint.
  void checkOutputPaths() const;

  /// In these functions, `name` is in CLI11's syntax ("MODEL", "-o,--output"),
  /// and `valueName` is the placeholder that --help shows for the value.
  CLI::Option *addInputPath(const std::string &name,
                            const std::string &valueName, Path &path,
                            const std::string &help);
  CLI::Option *addOutputPath(const std::string &name,
                             const std::string &valueName, Path &path,
                             const std::string &help);
  /// Accepts values from 0 to 1e15. `Number` is `int64_t` or `double`.
  template <typename Number>
  void addNumber(const std::string &name, const std::string &valueName,
                 Number &value, const std::string &help) {
    parser.add_option(name, value, help)
        ->type_name(valueName)
        ->check(checkRange)
        ->capture_default_str();
  }
  void addNumber(const std::string &name, const std::string &valueName,
                 std::optional<int64_t> &value, const std::string &help);

  CLI::App &parser;

private:
  /// A CLI11 validator: returns an error message, or an empty string.
  static std::string checkRange(const std::string &text);
  CLI::Option *addPath(const std::string &name, const std::string &valueName,
                       Path &path, const std::string &help);

  std::vector<const Path *> inputPaths, outputPaths;
};

std::unique_ptr<Command> createCompileCommand(CLI::App &app);
std::unique_ptr<Command> createRunCommand(CLI::App &app);
std::unique_ptr<Command> createVerifyCommand(CLI::App &app);
std::unique_ptr<Command> createEvaluateCommand(CLI::App &app);
std::unique_ptr<Command> createMergeCommand(CLI::App &app);
std::unique_ptr<Command> createExplainCommand(CLI::App &app);
std::unique_ptr<Command> createPlanCommand(CLI::App &app);
std::unique_ptr<Command> createMeasureCommand(CLI::App &app);

} // namespace meshwright::tool

#endif // MESHWRIGHT_TOOLS_MESHWRIGHT_COMMAND_H
