// Formats byte counts and durations with three significant digits and a unit.

#ifndef MESHWRIGHT_PLANNER_UNITS_H
#define MESHWRIGHT_PLANNER_UNITS_H

#include <string>

namespace meshwright::planner {

/// Returns, for example, "1.50 GiB".
std::string formatBytes(double bytes);
/// Returns, for example, "31.7 ms".
std::string formatSeconds(double seconds);

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_UNITS_H
