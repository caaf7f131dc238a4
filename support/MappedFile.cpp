#include "support/MappedFile.h"

#include "support/Format.h"

#include <csignal>
#include <fcntl.h>
#include <sys/mman.h>

namespace meshwright {

struct BusErrorHandler {
  static inline thread_local const MappedFile *guardedFile = nullptr;
  static inline struct sigaction previousAction{};

  BusErrorHandler() {
    struct sigaction action{};
    action.sa_sigaction = handleSignal;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &previousAction);
  }

  /// Replaces the guarded mapping with zero pages, so that the faulting access
  /// completes. Forwards any other SIGBUS to the previous handler.
  static void handleSignal(int signal, siginfo_t *info, void *) {
    const MappedFile *file = guardedFile;
    auto *address = static_cast<std::byte *>(info->si_addr);
    if (file && address >= file->mapping.data() &&
        address < file->mapping.data() + file->mapping.size()) {
      file->hasFaulted = true;
      if (mmap(file->mapping.data(), file->mapping.size(), PROT_READ,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED)
        return;
    }
    sigaction(SIGBUS, &previousAction, nullptr);
    raise(signal);
  }
};

MappedFile::MappedFile(Path source) : path(std::move(source)) {
  // O_NONBLOCK keeps `open` from blocking if `path` is a FIFO with no writer.
  FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file || fstat(file.get(), &status) != 0)
    throwInputError(path.native(), "cannot read the file: {}",
                    getErrnoMessage());
  if (!S_ISREG(status.st_mode))
    throwInputError(path.native(), "this is not a regular file; expected a "
                                   "file that can be memory-mapped");
  mapping = MemoryMapping::mapReadOnly(file, status.st_size);
}

MappedFile::BusErrorGuard::BusErrorGuard(const MappedFile &file) {
  static BusErrorHandler handler;
  BusErrorHandler::guardedFile = &file;
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

MappedFile::BusErrorGuard::~BusErrorGuard() {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  BusErrorHandler::guardedFile = nullptr;
}

void MappedFile::checkUnchanged(Seconds checkInterval) const {
  Clock::time_point now = Clock::now();
  if (checkInterval > Seconds::zero() && !hasFaulted &&
      now - lastCheckTime.load() < checkInterval)
    return;
  // A file that was unlinked or replaced by a rename keeps its mapped content,
  // so only a change to the same inode counts.
  struct stat current{};
  bool isModified = stat(path.c_str(), &current) == 0 &&
                    current.st_dev == status.st_dev &&
                    current.st_ino == status.st_ino &&
                    (current.st_size != status.st_size ||
                     current.st_mtim.tv_sec != status.st_mtim.tv_sec ||
                     current.st_mtim.tv_nsec != status.st_mtim.tv_nsec);
  if (isModified || hasFaulted)
    throwInputError(path.native(),
                    "the file {} while the run was reading it; do not change "
                    "input files during a run",
                    isModified ? "was modified" : "became unreadable");
  lastCheckTime = now;
}

} // namespace meshwright
