#include "support/Posix.h"

#include "support/Format.h"

#include <cerrno>
#include <dlfcn.h>
#include <filesystem>
#include <link.h>
#include <sys/mman.h>
#include <system_error>
#include <unistd.h>

namespace meshwright {

std::string getErrnoMessage() { return std::generic_category().message(errno); }

void throwErrnoError(std::string_view context) {
  throw RunError(std::format("{}: {}", context, getErrnoMessage()));
}

FileDescriptor::~FileDescriptor() {
  if (descriptor >= 0)
    close(descriptor);
}

MemoryMapping::MemoryMapping(size_t size, int protection, int flags, int file) {
  if (size == 0)
    return;
  void *start = mmap(nullptr, size, protection, flags, file, 0);
  if (start == MAP_FAILED)
    throwErrnoError(std::format("cannot map {} bytes of memory", size));
  bytes = {static_cast<std::byte *>(start), size};
}

MemoryMapping::~MemoryMapping() {
  if (!bytes.empty())
    munmap(bytes.data(), bytes.size());
}

MemoryMapping MemoryMapping::allocate(size_t size) {
  constexpr size_t kHugePageBytes = 2 << 20;
  MemoryMapping mapping(size, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1);
  if (size >= kHugePageBytes)
    madvise(mapping.data(), size, MADV_HUGEPAGE);
  return mapping;
}

MemoryMapping MemoryMapping::allocateShared(size_t size) {
  return {size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1};
}

MemoryMapping MemoryMapping::mapReadOnly(const FileDescriptor &file,
                                         size_t size) {
  return {size, PROT_READ, MAP_PRIVATE, file.get()};
}

// RTLD_GLOBAL is required: Open MPI's plug-ins and the CUDA module use symbols
// of libraries that they do not link.
SharedLibrary::SharedLibrary(const std::string &file,
                             std::string_view errorPrefix)
    : handle(dlopen(file.c_str(), RTLD_NOW | RTLD_GLOBAL)) {
  if (!handle)
    throwInputError(kNoLocation, "{} ({})", errorPrefix, dlerror());
}

/// Returns the directory of the executable or library that contains this code.
/// `$ORIGIN` is unreliable: under a profiler that wraps `dlopen`, it expands to
/// the profiler's directory.
static std::filesystem::path getBinaryDirectory() {
  Dl_info symbol;
  link_map *object = nullptr;
  dladdr1(reinterpret_cast<void *>(getBinaryDirectory), &symbol,
          reinterpret_cast<void **>(&object), RTLD_DL_LINKMAP);
  return std::filesystem::weakly_canonical(*object->l_name ? object->l_name
                                                           : "/proc/self/exe")
      .parent_path();
}

SharedLibrary SharedLibrary::loadModule(std::string_view name,
                                        std::string_view errorPrefix) {
  std::string file = std::format("libmeshwright-{}.so", name);
  std::string siblingPath = getBinaryDirectory().parent_path() / "lib" / file;
  // An application that links the installed runtime finds the module on its run
  // path.
  bool useRunPath = !dlopen(siblingPath.c_str(), RTLD_LAZY) &&
                    dlopen(file.c_str(), RTLD_LAZY) != nullptr;
  return {useRunPath ? file : siblingPath, errorPrefix};
}

void *SharedLibrary::getSymbolAddress(const char *symbol) const {
  void *address = dlsym(handle, symbol);
  if (!address)
    throw RunError(
        std::format("cannot find the symbol {}: {}", symbol, dlerror()));
  return address;
}

} // namespace meshwright
