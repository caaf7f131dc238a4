// Reads JSON Lines files, in which each sample has its own length.

#ifndef MESHWRIGHT_RUNTIME_IO_SAMPLEFILE_H
#define MESHWRIGHT_RUNTIME_IO_SAMPLEFILE_H

#include "runtime/io/Arrays.h"

namespace meshwright::runtime {

/// The unpadded rows of one input, concatenated.
struct RaggedArray {
  Array elements;
  /// Row i is the elements from `rowOffsets[i]` to `rowOffsets[i + 1]`.
  std::shared_ptr<const std::vector<int64_t>> rowOffsets;
};

/// Returns the arrays of the inputs that `path` has or implies, by their index
/// in `program.tensors`. Throws an `InputError` if a row does not fit its
/// input, or if a sample has one of `rejectedKeys`.
std::map<int32_t, RaggedArray>
readSampleFile(const Path &path, const program::Program &program,
               std::span<const std::string> rejectedKeys);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_IO_SAMPLEFILE_H
