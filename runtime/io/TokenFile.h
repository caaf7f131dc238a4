// Reads .bin files of tokens, and selects the inputs that receive them.

#ifndef MESHWRIGHT_RUNTIME_IO_TOKENFILE_H
#define MESHWRIGHT_RUNTIME_IO_TOKENFILE_H

#include "runtime/io/Arrays.h"

namespace meshwright::runtime {

struct TokenInput {
  /// An index into `Program::tensors`.
  int32_t tensor;
  /// The index in the file of the input's first token.
  int64_t offset;
};

/// Returns the token input, followed by the label input if there is one. The
/// labels start one token later, unless the model shifts them itself.
std::vector<TokenInput> selectTokenInputs(const program::Program &program);

/// Returns the tokens as a one-dimensional array. `vocabularySize` is used to
/// infer the token width of a file with no header. Throws `InputError`.
Array readTokenFile(const Path &path, int64_t vocabularySize);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_IO_TOKENFILE_H
