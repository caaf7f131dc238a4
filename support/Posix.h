// RAII wrappers for file descriptors, memory mappings and shared libraries.

#ifndef MESHWRIGHT_SUPPORT_POSIX_H
#define MESHWRIGHT_SUPPORT_POSIX_H

#include <cstddef>
#include <new>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

namespace meshwright {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

/// Throws the `RunError` "`context`: description of errno".
[[noreturn]] void throwErrnoError(std::string_view context);
std::string getErrnoMessage();

/// Owns a file descriptor; -1 means none.
class FileDescriptor {
public:
  explicit FileDescriptor(int descriptor = -1) : descriptor(descriptor) {}
  FileDescriptor(FileDescriptor &&other) noexcept
      : descriptor(std::exchange(other.descriptor, -1)) {}
  FileDescriptor &operator=(FileDescriptor other) noexcept {
    std::swap(descriptor, other.descriptor);
    return *this;
  }
  ~FileDescriptor();

  int get() const { return descriptor; }
  explicit operator bool() const { return descriptor >= 0; }

private:
  int descriptor;
};

/// Owns a page-aligned `mmap` region, which may be empty.
class MemoryMapping {
public:
  MemoryMapping() = default;
  MemoryMapping(MemoryMapping &&other) noexcept
      : bytes(std::exchange(other.bytes, {})) {}
  MemoryMapping &operator=(MemoryMapping other) noexcept {
    std::swap(bytes, other.bytes);
    return *this;
  }
  ~MemoryMapping();

  /// Returns `size` zero-filled bytes that are private to this process.
  static MemoryMapping allocate(size_t size);
  /// Returns `size` zero-filled bytes that are shared with child processes.
  static MemoryMapping allocateShared(size_t size);
  static MemoryMapping mapReadOnly(const FileDescriptor &file, size_t size);

  std::byte *data() const { return bytes.data(); }
  size_t size() const { return bytes.size(); }

private:
  MemoryMapping(size_t size, int protection, int flags, int file);

  MutableBytes bytes;
};

/// A `T` in shared memory, through which forked ranks return results to their
/// parent process.
template <typename T>
class ProcessShared {
  static_assert(std::is_trivially_destructible_v<T>);

public:
  T &operator*() const { return *value; }
  T *operator->() const { return value; }

private:
  MemoryMapping mapping = MemoryMapping::allocateShared(sizeof(T));
  T *value = new (mapping.data()) T();
};

/// A trivially copyable string for use in shared memory and in messages between
/// ranks. Longer input is truncated.
struct FixedString {
  FixedString(std::string_view text = {})
      : size(text.copy(characters, sizeof characters)) {}
  std::string str() const { return {characters, size}; }

  char characters[2040] = {};
  size_t size;
};

/// A shared library that stays loaded until the process ends.
class SharedLibrary {
public:
  /// Loads `file`, or throws an `InputError` that begins with `errorPrefix`.
  SharedLibrary(const std::string &file, std::string_view errorPrefix);

  /// Loads libmeshwright-`name`.so from ../lib, relative to the calling binary,
  /// or else from the run path.
  static SharedLibrary loadModule(std::string_view name,
                                  std::string_view errorPrefix);

  template <typename Function>
  Function *findSymbol(const char *symbol) const {
    return reinterpret_cast<Function *>(getSymbolAddress(symbol));
  }

private:
  void *getSymbolAddress(const char *symbol) const;

  void *handle;
};

} // namespace meshwright

#endif // MESHWRIGHT_SUPPORT_POSIX_H
