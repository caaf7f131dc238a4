// Replaces files atomically.

#ifndef MESHWRIGHT_SUPPORT_FILES_H
#define MESHWRIGHT_SUPPORT_FILES_H

#include "support/MappedFile.h"

#include <cstdint>
#include <optional>
#include <vector>

namespace meshwright {

/// A file that is written under a temporary name. Until `commit`, the existing
/// file at `path` stays intact, even if the process is killed. `write` and
/// `commit` throw `SaveError`.
class OutputFile {
public:
  /// The temporary name is `path`, this infix, and the process ID.
  static constexpr std::string_view kTemporaryInfix = ".partial-";

  /// The new file inherits the mode and group of the file that it replaces, or
  /// else those of `modeSource`, if that file exists. Throws `InputError`.
  explicit OutputFile(Path path, const Path &modeSource = {});
  OutputFile(const OutputFile &) = delete;
  OutputFile &operator=(const OutputFile &) = delete;
  ~OutputFile();

  void write(int64_t offset, Bytes bytes);
  void write(int64_t offset, std::string_view characters) {
    write(offset, std::as_bytes(std::span(characters)));
  }
  /// Syncs the content, renames the file to `path`, and syncs its directory.
  void commit();

private:
  Path path;
  /// Empty after `commit`, and if `path` is a device such as /dev/null.
  Path temporaryPath;
  FileDescriptor file;
};

/// Atomically replaces the file at `path` with `content`.
void replaceFile(const Path &path, std::string_view content);

/// Throws an `InputError` if `output` is the same file as one of `inputs`, by
/// any name or link.
void rejectOverwritingInput(const Path &output,
                            const std::vector<Path> &inputs);

/// Returns the extension of `path` in lower case: ".npy" for "TRAIN.NPY".
std::string getLowerCaseExtension(const Path &path);

} // namespace meshwright

#endif // MESHWRIGHT_SUPPORT_FILES_H
