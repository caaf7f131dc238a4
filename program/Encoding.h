// Serializes and deserializes compiled programs. docs/reference/formats.md
// specifies the binary format.

#ifndef MESHWRIGHT_PROGRAM_ENCODING_H
#define MESHWRIGHT_PROGRAM_ENCODING_H

#include "program/Program.h"

#include <cstdint>
#include <string>
#include <string_view>

namespace meshwright::program {

/// Increment whenever a field of `Program`, or its meaning, changes.
constexpr uint32_t kFormatVersion = 8;
/// The size of the file's header, which includes a checksum of the body.
constexpr size_t kHeaderBytes = 24;

/// Serializes `program`. Equal programs produce identical bytes.
std::string encodeProgram(const Program &program);

/// Returns whether `bytes` starts with the magic number of a compiled program,
/// which is the same in every format version.
bool isEncodedProgram(std::string_view bytes);

/// Deserializes and validates a program. Throws an `InputError` at `location`
/// if `bytes` is not a valid program of version `kFormatVersion`.
Program decodeProgram(std::string_view bytes, std::string_view location);

/// Like the functions for a program, for the output of `describeTokenPacking`.
std::string encodeTokenPacking(TokenPacking packing);
TokenPacking decodeTokenPacking(std::string_view bytes,
                                std::string_view location);

} // namespace meshwright::program

#endif // MESHWRIGHT_PROGRAM_ENCODING_H
