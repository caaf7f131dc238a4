#include "tools/meshwright/Command.h"

#include "runtime/io/CheckpointDirectory.h"
#include "support/Files.h"

#include <cstdlib>
#include <format>

namespace meshwright::tool {

Command::Command(CLI::App &app, const std::string &name,
                 const std::string &summary, const std::string &examples)
    : parser(*app.add_subcommand(name, summary)) {
  parser.footer("Examples:\n" + examples);
}

void Command::checkOutputPaths() const {
  std::vector<Path> inputs;
  for (const Path *input : inputPaths)
    inputs.push_back(*input);
  for (const Path *output : outputPaths) {
    rejectOverwritingInput(*output, inputs);
    runtime::rejectOverwritingCheckpoint(*output);
  }
}

CLI::Option *Command::addPath(const std::string &name,
                              const std::string &valueName, Path &path,
                              const std::string &help) {
  return parser
      .add_option_function<std::string>(
          name, [&path](const std::string &text) { path = text; }, help)
      ->type_name(valueName);
}

CLI::Option *Command::addInputPath(const std::string &name,
                                   const std::string &valueName, Path &path,
                                   const std::string &help) {
  inputPaths.push_back(&path);
  return addPath(name, valueName, path, help);
}

CLI::Option *Command::addOutputPath(const std::string &name,
                                    const std::string &valueName, Path &path,
                                    const std::string &help) {
  outputPaths.push_back(&path);
  return addPath(name, valueName, path, help);
}

void Command::addNumber(const std::string &name, const std::string &valueName,
                        std::optional<int64_t> &value,
                        const std::string &help) {
  parser
      .add_option_function<int64_t>(
          name, [&value](int64_t number) { value = number; }, help)
      ->type_name(valueName)
      ->check(checkRange);
}

std::string Command::checkRange(const std::string &text) {
  double number = std::strtod(text.c_str(), nullptr);
  return number >= 0 && number <= 1e15
             ? ""
             : std::format("{} is not between 0 and 1e15", text);
}

} // namespace meshwright::tool
