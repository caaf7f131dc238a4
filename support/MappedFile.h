// Maps a file for reading, and detects changes to it while it is mapped.

#ifndef MESHWRIGHT_SUPPORT_MAPPEDFILE_H
#define MESHWRIGHT_SUPPORT_MAPPEDFILE_H

#include "support/Clock.h"
#include "support/Posix.h"

#include <atomic>
#include <filesystem>
#include <sys/stat.h>

namespace meshwright {

using Path = std::filesystem::path;

class MappedFile {
public:
  /// Throws an `InputError` unless `path` is a readable regular file.
  explicit MappedFile(Path path);

  const Path &getPath() const { return path; }
  Bytes getBytes() const { return {mapping.data(), mapping.size()}; }
  std::string_view getCharacters() const {
    return {reinterpret_cast<const char *>(mapping.data()), mapping.size()};
  }

  /// Calls `read`, which may access `getBytes()` on this thread. Throws an
  /// `InputError` if the file was rewritten or truncated since it was mapped,
  /// where an unguarded access would raise SIGBUS.
  ///
  /// A failed access always throws. Other changes are detected with `stat`,
  /// which is skipped if the previous one passed less than `checkInterval` ago.
  void guardRead(auto &&read, Seconds checkInterval = {}) const {
    {
      BusErrorGuard guard(*this);
      read();
    }
    checkUnchanged(checkInterval);
  }

private:
  /// Registers `file` with the SIGBUS handler as the file that this thread
  /// reads.
  struct BusErrorGuard {
    explicit BusErrorGuard(const MappedFile &file);
    ~BusErrorGuard();
  };
  friend struct BusErrorHandler;

  void checkUnchanged(Seconds checkInterval) const;

  Path path;
  struct stat status{};
  MemoryMapping mapping;
  mutable std::atomic<bool> hasFaulted = false;
  /// The start time of the latest `stat` that found the file unchanged.
  mutable std::atomic<Clock::time_point> lastCheckTime{};
};

} // namespace meshwright

#endif // MESHWRIGHT_SUPPORT_MAPPEDFILE_H
