// Glob patterns over the names in a model, and spelling suggestions for errors.

#ifndef MESHWRIGHT_PASSES_STRATEGY_GLOB_H
#define MESHWRIGHT_PASSES_STRATEGY_GLOB_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/GlobPattern.h"

#include <memory>
#include <string>

namespace meshwright {

/// A glob pattern, with the strategy key and file that errors about it name.
class Glob {
public:
  /// Throws `SourceError` if `text` is not a valid pattern.
  explicit Glob(const std::string &text, std::string key = "",
                std::string file = "");

  const std::string &getText() const { return *text; }
  bool matches(llvm::StringRef name) const { return pattern.match(name); }
  /// Throws `SourceError` unless the pattern matches one of `names`. `kind`
  /// describes the names in the message, as in "parameter".
  void requireMatch(llvm::ArrayRef<std::string> names,
                    llvm::StringRef kind) const;

private:
  /// Shared between copies, because `pattern` points into it.
  std::shared_ptr<std::string> text;
  std::string key, file;
  llvm::GlobPattern pattern;
};

/// Returns an error suffix with the element of `names` that is closest to
/// `misspelled`, as in `; did you mean "dp"?`, or "" if `names` is empty.
std::string formatSuggestion(llvm::StringRef misspelled,
                             llvm::ArrayRef<std::string> names);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_STRATEGY_GLOB_H
