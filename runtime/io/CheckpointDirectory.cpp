#include "runtime/io/CheckpointDirectory.h"

#include "support/Clock.h"
#include "support/Format.h"

#include <charconv>
#include <fcntl.h>
#include <random>
#include <sys/file.h>
#include <thread>
#include <unistd.h>

namespace fs = std::filesystem;

namespace meshwright::runtime {
namespace {

constexpr std::string_view kLockName = "lock.meshwright";
constexpr std::string_view kUnfinishedSaveName = "unfinished.meshwright";
constexpr std::string_view kShardPrefix = "shard-";

struct FileName {
  enum class Kind : uint8_t { Unrelated, Index, Shard, Lock, UnfinishedSave };

  Kind kind = Kind::Unrelated;
  bool isTemporary = false;
  int32_t generation = 0, rank = 0;
};

FileName parseFileName(const Path &file) {
  using enum FileName::Kind;
  std::string name = file.filename();
  size_t suffix = name.find(OutputFile::kTemporaryInfix);
  FileName parsed{.isTemporary = suffix != std::string::npos};
  name = name.substr(0, suffix);
  if (name.starts_with(kShardPrefix)) {
    const char *end = name.data() + name.size();
    const char *dash = std::from_chars(name.data() + kShardPrefix.size(), end,
                                       parsed.generation)
                           .ptr;
    std::from_chars(dash + std::min<size_t>(std::strlen("-rank-"), end - dash),
                    end, parsed.rank);
  }
  parsed.kind = name == kIndexName            ? Index
                : name == kLockName           ? Lock
                : name == kUnfinishedSaveName ? UnfinishedSave
                : name == getShardFileName(parsed.generation, parsed.rank)
                    ? Shard
                    : Unrelated;
  return parsed;
}

/// Removes the files whose parsed names satisfy `predicate`. Errors are
/// ignored: a stale file is harmless, and the next save retries.
void removeFilesIf(const Path &directory, auto &&predicate) {
  std::error_code ignored;
  for (const Path &file : fs::directory_iterator(directory, ignored))
    if (predicate(parseFileName(file)))
      fs::remove(file, ignored);
}

/// Polls `condition` for up to `timeout`.
bool waitUntil(Seconds timeout, auto &&condition) {
  for (Clock::time_point deadline = computeDeadline(timeout); !condition();) {
    if (Clock::now() >= deadline)
      return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return true;
}

} // namespace

CheckpointLock::CheckpointLock(const Path &directory)
    : path(directory / kLockName) {
  std::error_code error;
  fs::create_directories(directory, error);
  if (error)
    throwInputError(directory.native(), "cannot create the directory: {}",
                    error.message());
  auto tryLock = [&] {
    file =
        FileDescriptor(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
    if (!file)
      throwInputError(directory.native(), "cannot save a checkpoint here: {}",
                      getErrnoMessage());
    // A file system without locks fails with another errno. Each save still
    // checks that the checkpoint has not changed since this run loaded or saved
    // it.
    if (flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
      return false;
    // The previous holder may have removed the file that was opened.
    struct stat locked{}, current{};
    return fstat(file.get(), &locked) == 0 &&
           stat(path.c_str(), &current) == 0 && locked.st_ino == current.st_ino;
  };
  // The ranks of a run that was just killed may still be exiting.
  if (!waitUntil(Seconds(1), tryLock))
    throwInputError(directory.native(),
                    "another run is saving to this directory; stop it, or save "
                    "to another directory");
  std::random_device random;
  token = uint64_t{random()} << 32 | random();
  if (pwrite(file.get(), &token, sizeof token, 0) != sizeof token ||
      fdatasync(file.get()) != 0) {
    std::string cause = getErrnoMessage();
    unlink(path.c_str());
    throw SaveError(
        std::format("cannot write \"{}\": {}", path.native(), cause));
  }
}

CheckpointLock::~CheckpointLock() { unlink(path.c_str()); }

bool CheckpointLock::isVisible(const Path &directory, uint64_t token) {
  return waitUntil(Seconds(3), [&] {
    // An NFS client caches negative lookups. Creating and opening the directory
    // forces it to query the server again.
    std::error_code ignored;
    fs::create_directories(directory, ignored);
    fs::directory_iterator listing(directory, ignored);
    FileDescriptor file(
        open((directory / kLockName).c_str(), O_RDONLY | O_CLOEXEC));
    uint64_t stored = 0;
    return file && read(file.get(), &stored, sizeof stored) > 0 &&
           stored == token;
  });
}

CheckpointFiles::CheckpointFiles(const Path &directory) {
  using enum FileName::Kind;
  std::error_code error;
  for (const Path &file : fs::directory_iterator(directory, error)) {
    FileName name = parseFileName(file);
    hasIndex |= name.kind == Index && !name.isTemporary;
    hasUnfinishedSave |= name.kind == UnfinishedSave;
    if (name.kind == Shard)
      lastGeneration = std::max<int64_t>(lastGeneration, name.generation);
    if (name.kind == Shard && !name.isTemporary) {
      shardGeneration = name.generation;
      shardRank = name.rank;
    }
    // NFS renames files that are unlinked while open to .nfsXXXX.
    if (name.kind == Unrelated && !file.filename().native().starts_with(".nfs"))
      unrelatedFile = file.filename();
  }
  if (error)
    throwInputError(directory.native(), "cannot save a checkpoint here: {}",
                    error.message());
}

std::string getShardFileName(int64_t generation, int rank) {
  return std::format("{}{}-rank-{}.safetensors", kShardPrefix, generation,
                     rank);
}

void markUnfinishedSave(const Path &directory) {
  replaceFile(directory / kUnfinishedSaveName, "");
}

void removeStaleFiles(const Path &directory, int64_t generation) {
  using enum FileName::Kind;
  removeFilesIf(directory, [&](FileName name) {
    return name.kind == UnfinishedSave ||
           (name.kind == Index && name.isTemporary) ||
           (name.kind == Shard && name.generation != generation);
  });
}

void removeGeneration(const Path &directory, int64_t generation) {
  removeFilesIf(directory, [&](FileName name) {
    return name.kind == FileName::Kind::Shard && name.generation == generation;
  });
}

void rejectOverwritingCheckpoint(const Path &output) {
  using enum FileName::Kind;
  std::error_code error;
  Path file = fs::canonical(output, error);
  if (error)
    return;
  if (FileName::Kind kind = parseFileName(file).kind;
      (kind == Index || kind == Shard) &&
      CheckpointFiles(file.parent_path()).shardGeneration > 0)
    throwInputError(
        output.native(),
        "the output would replace a file of a checkpoint; choose another path");
}

} // namespace meshwright::runtime
