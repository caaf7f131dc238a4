// The named scalar results of a training step.

#ifndef MESHWRIGHT_RUNTIME_SCALAROUTPUTS_H
#define MESHWRIGHT_RUNTIME_SCALAROUTPUTS_H

#include <string>
#include <utility>
#include <vector>

namespace meshwright::runtime {

/// Sorted by name.
using ScalarOutputs = std::vector<std::pair<std::string, float>>;

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_SCALAROUTPUTS_H
