// Reads arrays from safetensors, .npy and .npz files, and writes safetensors.

#ifndef MESHWRIGHT_RUNTIME_IO_ARRAYS_H
#define MESHWRIGHT_RUNTIME_IO_ARRAYS_H

#include "runtime/io/StoredType.h"
#include "support/Files.h"

#include <map>
#include <memory>

namespace meshwright::runtime {

/// An array in a memory-mapped file.
struct Array {
  /// `bytes` points into `file`, or into `buffer` if the data had to be
  /// decompressed or reordered. Access it only within `file->guardRead`.
  std::shared_ptr<const MappedFile> file;
  std::shared_ptr<const MemoryMapping> buffer;
  /// Nullopt if the type is unsupported; `dtypeName` is always set.
  std::optional<StoredType> type;
  std::string dtypeName;
  std::vector<int64_t> shape;
  /// Row-major and little-endian; may be unaligned.
  Bytes bytes;

  const std::string &getLocation() const { return file->getPath().native(); }
  /// Returns a checksum of the size and of up to `maxBytes` bytes, sampled at
  /// regular intervals.
  uint64_t computeFingerprint(size_t maxBytes) const;
};

using ArrayMap = std::map<std::string, Array>;

// The readers throw `InputError`.
ArrayMap readSafetensors(const Path &path);
Array readNpy(const Path &path);
/// Reads only the arrays in `names`.
ArrayMap readNpz(const Path &path, std::span<const std::string> names);

/// Interprets `array.bytes` as a .npy file, and returns the array in it.
Array parseNpy(Array array);

/// Reads a Hugging Face shard index. Returns the file name for each tensor
/// name.
std::map<std::string, std::string> readWeightMap(const Path &path);

/// Writes a safetensors file incrementally, in any order.
class SafetensorsWriter {
public:
  struct Entry {
    std::string name;
    StoredType type;
    std::vector<int64_t> shape;
  };

  /// Writes the header. See `OutputFile` for `modeSource`.
  SafetensorsWriter(const Path &path, std::span<const Entry> entries,
                    const Path &modeSource = {});

  void write(size_t entry, int64_t byteOffset, Bytes bytes) {
    file.write(entryOffsets[entry] + byteOffset, bytes);
  }
  void commit() { file.commit(); }

private:
  OutputFile file;
  std::vector<int64_t> entryOffsets;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_IO_ARRAYS_H
