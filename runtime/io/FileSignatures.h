// Detects file formats that users commonly pass by mistake, so that the error
// names the cause.

#ifndef MESHWRIGHT_RUNTIME_IO_FILESIGNATURES_H
#define MESHWRIGHT_RUNTIME_IO_FILESIGNATURES_H

#include "support/MappedFile.h"

namespace meshwright::runtime {

/// Throws an `InputError` for a Git LFS pointer or the output of `torch.save`.
void rejectUnsupportedFormat(const MappedFile &file);

/// Returns the content of a text file. Throws an `InputError` as
/// `rejectUnsupportedFormat` does, and for UTF-16.
std::string_view getTextContent(const MappedFile &file);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_IO_FILESIGNATURES_H
