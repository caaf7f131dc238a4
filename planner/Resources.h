// Text files that are embedded in the binary, as null-terminated strings.

#ifndef MESHWRIGHT_PLANNER_RESOURCES_H
#define MESHWRIGHT_PLANNER_RESOURCES_H

namespace meshwright::planner {

/// The contents of examples/clusters/h100x8.json.
extern const char kDefaultClusterJson[];
/// The contents of planner/explain/Page.html.
extern const char kPageTemplate[];

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_RESOURCES_H
