// Input errors that keep their location apart from their message, so that a
// pass can report them as MLIR diagnostics.

#ifndef MESHWRIGHT_PASSES_STRATEGY_SOURCEERROR_H
#define MESHWRIGHT_PASSES_STRATEGY_SOURCEERROR_H

#include "support/Error.h"

#include <string>

namespace meshwright {

/// The `InputError` "location: error: message".
struct SourceError : InputError {
  SourceError(std::string location, std::string message)
      : InputError(location + ": error: " + message),
        location(std::move(location)), message(std::move(message)) {}

  /// A file name, optionally followed by ":line:column".
  std::string location;
  std::string message;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_STRATEGY_SOURCEERROR_H
