// Serializes the JSON that the planner writes: strategies, clusters and
// reports.

#ifndef MESHWRIGHT_PLANNER_JSON_H
#define MESHWRIGHT_PLANNER_JSON_H

#include <nlohmann/json.hpp>
#include <string>

namespace meshwright::planner {

using Json = nlohmann::ordered_json;

/// Pretty-prints `json`, keeping each nested value on one line if it fits.
/// Replaces invalid UTF-8 with U+FFFD.
std::string formatJson(const Json &json);

/// Serializes `json` without white space. Replaces invalid UTF-8 with U+FFFD.
std::string formatCompactJson(const Json &json);

double roundToSignificantDigits(double value, int digitCount);

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_JSON_H
