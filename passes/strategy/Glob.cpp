#include "passes/strategy/Glob.h"

#include "dialects/dist/Dist.h"
#include "passes/strategy/SourceError.h"

#include <algorithm>
#include <format>

namespace meshwright {

Glob::Glob(const std::string &text, std::string key, std::string file)
    : text(std::make_shared<std::string>(text)), key(std::move(key)),
      file(std::move(file)) {
  llvm::Expected<llvm::GlobPattern> parsed =
      llvm::GlobPattern::create(*this->text, dist::kMaxGlobAlternatives);
  if (!parsed)
    throw SourceError(this->file,
                      std::format("{} \"{}\" is not a valid glob pattern: {}",
                                  this->key, text,
                                  llvm::toString(parsed.takeError())));
  pattern = std::move(*parsed);
}

void Glob::requireMatch(llvm::ArrayRef<std::string> names,
                        llvm::StringRef kind) const {
  if (llvm::none_of(names, [&](llvm::StringRef name) { return matches(name); }))
    throw SourceError(file,
                      std::format("{} \"{}\" matches no {}{}", key, *text,
                                  kind.str(), formatSuggestion(*text, names)));
}

std::string formatSuggestion(llvm::StringRef misspelled,
                             llvm::ArrayRef<std::string> names) {
  if (names.empty())
    return "";
  // Edit distance takes quadratic time, so only a prefix is compared.
  auto getDistance = [&](llvm::StringRef name) {
    return misspelled.take_front(256).edit_distance_insensitive(name);
  };
  return std::format("; did you mean \"{}\"?",
                     *std::ranges::min_element(names, {}, getDistance));
}

} // namespace meshwright
