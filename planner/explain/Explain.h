// Implements `meshwright explain`: reports the placements, communication,
// memory and simulated step time of a model under a strategy.

#ifndef MESHWRIGHT_PLANNER_EXPLAIN_EXPLAIN_H
#define MESHWRIGHT_PLANNER_EXPLAIN_EXPLAIN_H

#include "planner/cost/Cluster.h"

namespace meshwright::planner {

enum class ReportFormat : uint8_t { Text, Json, Html };

/// Compiles `request`, simulates it on `cluster`, and returns the report.
/// Throws `InputError`.
std::string explainStrategy(const CompileRequest &request,
                            const Cluster &cluster, ReportFormat format);

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_EXPLAIN_EXPLAIN_H
