// Reads .npz files: zip archives of .npy files, stored or deflated.

#include "runtime/io/Arrays.h"
#include "runtime/io/FileSignatures.h"
#include "support/Format.h"

#include <algorithm>
#include <minizip/unzip.h>

namespace meshwright::runtime {

/// Returns the content of the current member of `archive`. An uncompressed
/// member is not copied.
static Array readMember(unzFile archive, Array member,
                        const std::string &name) {
  auto checkValid = [&](bool condition) {
    if (!condition)
      throwInputError(member.getLocation(),
                      "the array \"{}\" is corrupt: its zip entry is truncated "
                      "or fails the CRC check",
                      name);
  };
  unz_file_info64 info{};
  checkValid(unzGetCurrentFileInfo64(archive, &info, nullptr, 0, nullptr, 0,
                                     nullptr, 0) == UNZ_OK &&
             unzOpenCurrentFile(archive) == UNZ_OK);
  Bytes archiveBytes = member.file->getBytes();
  if (info.compression_method == 0) {
    size_t offset = unzGetCurrentFileZStreamPos64(archive);
    checkValid(offset <= archiveBytes.size() &&
               info.uncompressed_size <= archiveBytes.size() - offset);
    member.bytes = archiveBytes.subspan(offset, info.uncompressed_size);
    unzCloseCurrentFile(archive);
    return member;
  }
  constexpr size_t kMaxDeflateRatio = 1032, kChunkBytes = 1 << 30;
  checkValid(info.uncompressed_size / kMaxDeflateRatio <= archiveBytes.size());
  auto buffer = std::make_shared<MemoryMapping>(
      MemoryMapping::allocate(info.uncompressed_size));
  for (size_t offset = 0; offset < buffer->size();) {
    int count =
        unzReadCurrentFile(archive, buffer->data() + offset,
                           std::min(kChunkBytes, buffer->size() - offset));
    checkValid(count > 0);
    offset += count;
  }
  // Closing the member verifies its CRC.
  checkValid(unzCloseCurrentFile(archive) == UNZ_OK);
  member.bytes = {buffer->data(), buffer->size()};
  member.buffer = std::move(buffer);
  return member;
}

ArrayMap readNpz(const Path &path, std::span<const std::string> names) {
  auto file = std::make_shared<const MappedFile>(path);
  rejectUnsupportedFormat(*file);
  std::unique_ptr<void, decltype(&unzClose)> archive(unzOpen64(path.c_str()),
                                                     unzClose);
  if (!archive)
    throwInputError(path.native(),
                    "this is not a .npz file, or it is truncated");
  ArrayMap arrays;
  for (const std::string &name : names)
    if (unzLocateFile(archive.get(), (name + ".npy").c_str(),
                      /*iCaseSensitivity=*/1) == UNZ_OK)
      arrays[name] = parseNpy(readMember(archive.get(), {.file = file}, name));
  return arrays;
}

} // namespace meshwright::runtime
