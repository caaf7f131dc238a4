#include "planner/search/Patterns.h"

#include "passes/strategy/Strategy.h"
#include "planner/search/Layers.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringExtras.h"

#include <format>

using llvm::StringRef;

namespace meshwright::planner {

using StringList = std::vector<std::string>;

/// Stays below `Glob`'s limit of 1024 alternatives in a pattern.
static constexpr size_t kMaxAlternativeCount = 512;

static std::string escapeGlob(StringRef name) {
  std::string escaped;
  for (char character : name) {
    if (StringRef("*?[]{},\\").contains(character))
      escaped += '\\';
    escaped += character;
  }
  return escaped;
}

/// Appends "prefix{a,b,...}suffix" to `patterns`, as several patterns if there
/// are more than `kMaxAlternativeCount` `alternatives`.
static void appendBracePatterns(StringList &patterns, StringRef prefix,
                                ArrayRef<std::string> alternatives,
                                StringRef suffix) {
  while (!alternatives.empty()) {
    ArrayRef<std::string> chunk = alternatives.take_front(kMaxAlternativeCount);
    std::string infix =
        chunk.size() == 1 ? chunk[0] : "{" + llvm::join(chunk, ",") + "}";
    patterns.push_back((prefix + infix + suffix).str());
    alternatives = alternatives.drop_front(chunk.size());
  }
}

/// Merges consecutive `numbers` that differ only in their last digit: 8, 9, 10,
/// 11, 12 become "[8-9]" and "1[0-2]".
static StringList mergeDigitRanges(ArrayRef<std::string> numbers) {
  StringList ranges;
  while (!numbers.empty()) {
    std::string expected = numbers.front();
    size_t runLength = 0;
    for (; runLength < numbers.size() && numbers[runLength] == expected;
         ++runLength)
      ++expected.back();
    const std::string &first = numbers.front(), &last = numbers[runLength - 1];
    ranges.push_back(runLength == 1
                         ? first
                         : std::format("{}[{}-{}]",
                                       first.substr(0, first.size() - 1),
                                       first.back(), last.back()));
    numbers = numbers.drop_front(runLength);
  }
  return ranges;
}

/// Appends the union of `globs` to `patterns`, with their common leading and
/// trailing components outside the braces.
static void appendFactoredPatterns(StringList &patterns,
                                   const StringList &globs) {
  SmallVector<StringRef> infixes(globs.begin(), globs.end());
  std::string prefix, suffix;
  while (infixes.front().contains('.')) {
    StringRef component =
        infixes.front().take_front(infixes.front().find('.') + 1);
    if (!llvm::all_of(infixes, [&](StringRef infix) {
          return infix.starts_with(component);
        }))
      break;
    prefix += component;
    for (StringRef &infix : infixes)
      infix = infix.drop_front(component.size());
  }
  while (infixes.front().contains('.')) {
    StringRef component = infixes.front().substr(infixes.front().rfind('.'));
    if (!llvm::all_of(infixes, [&](StringRef infix) {
          return infix.ends_with(component);
        }))
      break;
    suffix.insert(0, component);
    for (StringRef &infix : infixes)
      infix = infix.drop_back(component.size());
  }
  appendBracePatterns(patterns, prefix,
                      StringList(infixes.begin(), infixes.end()), suffix);
}

StringList createGlobPatterns(const StringList &names,
                              const StringList &excludedNames) {
  StringList patterns, unindexedNames;
  // Keyed by the text before and after the layer index.
  llvm::MapVector<std::pair<StringRef, StringRef>, StringList> layerIndices;
  for (StringRef name : names) {
    StringRef layer = getLayerPrefix(name);
    size_t indexOffset = layer.rfind('.') + 1;
    if (layer.empty())
      unindexedNames.push_back(escapeGlob(name));
    else
      layerIndices[{name.take_front(indexOffset), name.substr(layer.size())}]
          .push_back(layer.substr(indexOffset).str());
  }
  if (!unindexedNames.empty())
    appendFactoredPatterns(patterns, unindexedNames);

  llvm::MapVector<StringRef, StringList> wildcardsByPrefix;
  for (const auto &[affixes, indices] : layerIndices) {
    std::string prefix = escapeGlob(affixes.first),
                suffix = escapeGlob(affixes.second);
    std::string wildcard = std::format("{}*{}", prefix, suffix);
    Glob glob(wildcard, "");
    if (indices.size() > 1 && llvm::none_of(excludedNames, [&](StringRef name) {
          return glob.matches(name);
        }))
      wildcardsByPrefix[affixes.first].push_back(wildcard);
    else
      appendBracePatterns(patterns, prefix, mergeDigitRanges(indices), suffix);
  }
  for (const auto &[prefix, wildcards] : wildcardsByPrefix)
    appendFactoredPatterns(patterns, wildcards);
  return patterns;
}

} // namespace meshwright::planner
