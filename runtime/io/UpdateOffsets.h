// Finds when each weight of a checkpoint began to train. A weight that was
// frozen starts its bias correction at the checkpoint's update count.

#ifndef MESHWRIGHT_RUNTIME_IO_UPDATEOFFSETS_H
#define MESHWRIGHT_RUNTIME_IO_UPDATEOFFSETS_H

#include "runtime/io/SavedTensors.h"

namespace meshwright::runtime {

using UpdateOffsets = std::map<std::string, int64_t>;

/// Returns the name of the weight that has the optimizer state `stateName`.
std::string getWeightName(const std::string &stateName);

/// Returns the nonzero `Tensor::updateOffset`s that a program needs to resume
/// `checkpoint`, by weight name.
UpdateOffsets findUpdateOffsets(SavedTensors checkpoint);
/// Likewise. Returns no offsets unless `path` is a checkpoint.
UpdateOffsets readUpdateOffsets(const Path &path);

/// Returns the weights that have optimizer state in `checkpoint`.
std::set<std::string> findTrainedWeights(const SavedTensors &checkpoint);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_IO_UPDATEOFFSETS_H
