#include "planner/Json.h"

#include <cstdlib>
#include <format>

namespace meshwright::planner {

static constexpr size_t kLineWidth = 100;

std::string formatCompactJson(const Json &json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

static std::string formatKey(const Json &parent, const std::string &key) {
  return parent.is_array() ? "" : formatCompactJson(key) + ": ";
}

static std::string formatSingleLine(const Json &json) {
  if (json.is_primitive())
    return formatCompactJson(json);
  std::string items;
  for (const auto &[key, item] : json.items())
    items += (items.empty() ? "" : ", ") + formatKey(json, key) +
             formatSingleLine(item);
  return json.is_array() ? "[" + items + "]" : "{" + items + "}";
}

static std::string formatValue(const Json &json, const std::string &indent) {
  std::string line = formatSingleLine(json);
  if (json.is_primitive() || json.empty() ||
      (json.is_array() && json.front().is_number()) ||
      (!indent.empty() && indent.size() + line.size() <= kLineWidth))
    return line;
  std::string items;
  for (const auto &[key, item] : json.items())
    items += (items.empty() ? "\n  " : ",\n  ") + indent +
             formatKey(json, key) + formatValue(item, indent + "  ");
  items += "\n" + indent;
  return json.is_array() ? "[" + items + "]" : "{" + items + "}";
}

std::string formatJson(const Json &json) {
  return formatValue(json, "") + "\n";
}

double roundToSignificantDigits(double value, int digitCount) {
  return std::strtod(std::format("{:.{}g}", value, digitCount).c_str(),
                     nullptr);
}

} // namespace meshwright::planner
