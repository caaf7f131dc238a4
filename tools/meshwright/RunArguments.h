// The arguments that `run`, `verify` and `evaluate` share.

#ifndef MESHWRIGHT_TOOLS_MESHWRIGHT_RUNARGUMENTS_H
#define MESHWRIGHT_TOOLS_MESHWRIGHT_RUNARGUMENTS_H

#include "runtime/Train.h"
#include "tools/meshwright/Command.h"

namespace meshwright::tool {

/// --data, --shuffle, --load and --timeout.
class RunArguments {
public:
  explicit RunArguments(Command &command);

  /// Validates the arguments and copies them to `options`. Prints a note if the
  /// run will use synthetic data.
  void applyTo(runtime::RunOptions &options) const;
  const Path &getLoadPath() const { return loadPath; }

private:
  runtime::DataOptions dataOptions;
  Path loadPath;
  double timeoutSeconds = runtime::kDefaultTimeout.count();
};

} // namespace meshwright::tool

#endif // MESHWRIGHT_TOOLS_MESHWRIGHT_RUNARGUMENTS_H
