#include "support/Files.h"

#include "support/Format.h"

#include <algorithm>
#include <fcntl.h>
#include <unistd.h>

namespace meshwright {

[[noreturn]] static void throwWriteError(const Path &path) {
  throw SaveError(
      std::format("cannot write \"{}\": {}", path.native(), getErrnoMessage()));
}

OutputFile::OutputFile(Path target, const Path &modeSource)
    : path(std::move(target)) {
  struct stat status{};
  bool exists = stat(path.c_str(), &status) == 0;
  bool isDevice = exists && !S_ISREG(status.st_mode);
  // Replace the target of a symbolic link, not the link.
  if (exists && !isDevice && std::filesystem::is_symlink(path))
    path = std::filesystem::canonical(path);
  bool inheritsMode =
      exists ? !isDevice : stat(modeSource.c_str(), &status) == 0;
  Path openedPath = isDevice ? path.native()
                             : std::format("{}{}{}", path.native(),
                                           kTemporaryInfix, getpid());
  // A rename would replace even a file that is write-protected.
  if (!exists || access(path.c_str(), W_OK) == 0)
    file = FileDescriptor(open(openedPath.c_str(),
                               O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC,
                               inheritsMode ? 0600 : 0666));
  if (!file)
    throwInputError(path.native(), "cannot write the file: {}",
                    getErrnoMessage());
  if (!isDevice)
    temporaryPath = openedPath;
  if (inheritsMode) {
    bool keepsGroup = fchown(file.get(), -1, status.st_gid) == 0;
    fchmod(file.get(), status.st_mode & (keepsGroup ? 0777 : 0707));
  }
}

OutputFile::~OutputFile() {
  // Close the file first: NFS renames a file that is unlinked while open to
  // .nfsXXXX.
  file = FileDescriptor();
  if (!temporaryPath.empty())
    unlink(temporaryPath.c_str());
}

void OutputFile::write(int64_t offset, Bytes bytes) {
  while (!bytes.empty()) {
    ssize_t written = pwrite(file.get(), bytes.data(), bytes.size(), offset);
    if (written < 0)
      throwWriteError(path);
    bytes = bytes.subspan(written);
    offset += written;
  }
}

void OutputFile::commit() {
  if (temporaryPath.empty())
    return;
  if (fsync(file.get()) != 0 ||
      rename(temporaryPath.c_str(), path.c_str()) != 0)
    throwWriteError(path);
  temporaryPath.clear();
  Path parent = std::filesystem::absolute(path).parent_path();
  FileDescriptor directory(
      open(parent.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // File systems that cannot sync a directory fail with EINVAL or EBADF.
  if (!directory ||
      (fsync(directory.get()) != 0 && errno != EINVAL && errno != EBADF))
    throwWriteError(parent);
}

void replaceFile(const Path &path, std::string_view content) {
  OutputFile file(path);
  file.write(0, content);
  file.commit();
}

void rejectOverwritingInput(const Path &output,
                            const std::vector<Path> &inputs) {
  std::error_code ignored;
  for (const Path &input : inputs)
    if (std::filesystem::equivalent(output, input, ignored))
      throwInputError(
          output.native(),
          "the output would replace the input \"{}\"; choose another path",
          input.native());
}

std::string getLowerCaseExtension(const Path &path) {
  std::string extension = path.extension();
  std::ranges::transform(extension, extension.begin(),
                         [](unsigned char c) { return std::tolower(c); });
  return extension;
}

} // namespace meshwright
