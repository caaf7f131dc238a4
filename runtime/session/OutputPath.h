// Validates the path of an output file before a run starts.

#ifndef MESHWRIGHT_RUNTIME_SESSION_OUTPUTPATH_H
#define MESHWRIGHT_RUNTIME_SESSION_OUTPUTPATH_H

#include "runtime/io/Dataset.h"
#include "runtime/session/InitialState.h"

namespace meshwright::runtime {

/// Throws an `InputError` if `output` is not writable, or is an input file of
/// `dataset` or `loader`. Does nothing if `output` is empty.
inline void checkOutputPath(const Path &output, const Dataset &dataset,
                            const InitialStateLoader &loader) {
  if (output.empty() || !isLeadProcess())
    return;
  rejectOverwritingInput(output, dataset.listFiles());
  if (const SavedTensors *saved = loader.openSavedTensors())
    rejectOverwritingInput(output, saved->listFiles());
  OutputFile probe(output);
}

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_SESSION_OUTPUTPATH_H
