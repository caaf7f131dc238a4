// Compresses a set of names into glob patterns, to keep strategy files short.

#ifndef MESHWRIGHT_PLANNER_SEARCH_PATTERNS_H
#define MESHWRIGHT_PLANNER_SEARCH_PATTERNS_H

#include <string>
#include <vector>

namespace meshwright::planner {

/// Returns globs that together match all of `names` and none of
/// `excludedNames`, such as "h.*.{qkv,up}.weight" or "h.[0-5].mlp".
std::vector<std::string>
createGlobPatterns(const std::vector<std::string> &names,
                   const std::vector<std::string> &excludedNames);

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_SEARCH_PATTERNS_H
