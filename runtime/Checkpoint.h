// Saves a run's state to a checkpoint, and loads it under any parallelization
// plan.

#ifndef MESHWRIGHT_RUNTIME_CHECKPOINT_H
#define MESHWRIGHT_RUNTIME_CHECKPOINT_H

#include "runtime/Executor.h"

namespace meshwright::runtime {

/// Collective. Saves the state of `executor` to `directory`, atomically. Unless
/// `overwrite`, replaces only a checkpoint that the run has fully loaded or has
/// saved.
void saveCheckpoint(Executor &executor, const Path &directory,
                    bool overwrite = false);

/// Collective. Runs the initializers, and then loads the checkpoint or weights
/// at `load`, unless it is empty.
void initializeState(Executor &executor, const Path &load = {});

/// Streams the weights of `checkpoint`, including aliases, to the safetensors
/// file `output`, sorted by name.
void mergeCheckpoint(const Path &checkpoint, const Path &output);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_CHECKPOINT_H
