#include "planner/Units.h"

#include <format>
#include <vector>

namespace meshwright::planner {

/// `value` is in `units[0]`; each unit is `unitRatio` times the previous one.
static std::string formatWithUnit(double value, double unitRatio,
                                  const std::vector<const char *> &units) {
  size_t unitIndex = 0;
  for (; value >= 1000 && unitIndex + 1 < units.size(); ++unitIndex)
    value /= unitRatio;
  int precision = unitIndex == 0 || value >= 100 ? 0 : value >= 10 ? 1 : 2;
  return std::format("{:.{}f} {}", value, precision, units[unitIndex]);
}

std::string formatBytes(double bytes) {
  return formatWithUnit(bytes, 1024, {"B", "KiB", "MiB", "GiB", "TiB"});
}

std::string formatSeconds(double seconds) {
  return formatWithUnit(seconds * 1e9, 1000, {"ns", "us", "ms", "s"});
}

} // namespace meshwright::planner
