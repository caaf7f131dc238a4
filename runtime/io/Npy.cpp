// Reads .npy files: a magic string, a version, a header length, a header such
// as {'descr': '<f4', 'fortran_order': False, 'shape': (8, 3), }, and then the
// data.

#include "program/Validate.h"
#include "runtime/io/Arrays.h"
#include "runtime/io/FileSignatures.h"
#include "support/Format.h"

#include <algorithm>
#include <charconv>
#include <ranges>

namespace meshwright::runtime {
namespace {

/// Returns the text between the first `open` after `key` and the next `close`.
std::optional<std::string_view> findValue(std::string_view header,
                                          std::string_view key, char open,
                                          char close) {
  size_t position = header.find(key);
  if (position == std::string_view::npos)
    return std::nullopt;
  size_t first = header.find(open, position + key.size());
  size_t last = header.find(close, first + 1);
  if (first == std::string_view::npos || last == std::string_view::npos)
    return std::nullopt;
  return header.substr(first + 1, last - first - 1);
}

std::optional<std::vector<int64_t>> parseShape(std::string_view list) {
  std::vector<int64_t> shape;
  for (size_t position;
       (position = list.find_first_not_of(", ")) != std::string_view::npos;) {
    auto [parsedEnd, error] =
        std::from_chars(list.data() + position, list.data() + list.size(),
                        shape.emplace_back());
    if (error != std::errc())
      return std::nullopt;
    list.remove_prefix(parsedEnd - list.data());
  }
  return shape;
}

/// Copies `array` into a buffer in row-major order and little-endian.
void normalizeLayout(Array &array, bool isColumnMajor, bool isBigEndian) {
  int64_t elementBytes = array.type->getByteWidth();
  auto buffer = std::make_shared<MemoryMapping>(
      MemoryMapping::allocate(array.bytes.size()));
  // The dimensions in file order, fastest varying first.
  struct Dimension {
    int64_t size, destinationStride, index = 0;
  };
  std::vector<Dimension> dimensions;
  int64_t stride = elementBytes;
  for (int64_t size : array.shape | std::views::reverse)
    dimensions.push_back({size, std::exchange(stride, stride * size)});
  if (isColumnMajor)
    std::ranges::reverse(dimensions);

  array.file->guardRead([&] {
    int64_t offset = 0;
    for (size_t source = 0; source < array.bytes.size();
         source += elementBytes) {
      Bytes element = array.bytes.subspan(source, elementBytes);
      if (isBigEndian)
        std::ranges::reverse_copy(element, buffer->data() + offset);
      else
        std::ranges::copy(element, buffer->data() + offset);
      for (auto &[size, destinationStride, index] : dimensions) {
        offset += destinationStride;
        if (++index < size)
          break;
        offset -= std::exchange(index, 0) * destinationStride;
      }
    }
  });
  array.bytes = {buffer->data(), buffer->size()};
  array.buffer = std::move(buffer);
}

} // namespace

Array parseNpy(Array array) {
  Bytes bytes = array.bytes;
  std::string_view content(reinterpret_cast<const char *>(bytes.data()),
                           bytes.size());
  if (content.size() < 12 || !content.starts_with("\x93NUMPY") ||
      content[6] < 1 || content[6] > 3)
    throwInputError(array.getLocation(),
                    "this is not a .npy file; expected the NUMPY magic string "
                    "and version 1 to 3");
  bool isFirstVersion = content[6] == 1;
  size_t headerOffset = isFirstVersion ? 10 : 12;
  size_t headerBytes = isFirstVersion ? loadElement<uint16_t>(&bytes[8])
                                      : loadElement<uint32_t>(&bytes[8]);
  std::string_view header = content.substr(headerOffset, headerBytes);

  auto description = findValue(header, "'descr'", '\'', '\'');
  auto order = findValue(header, "'fortran_order'", ':', ',');
  auto shape = parseShape(findValue(header, "'shape'", '(', ')').value_or("?"));
  auto count = shape ? program::computeCheckedProduct(*shape) : std::nullopt;
  if (header.size() != headerBytes || !description || description->empty() ||
      !order || !shape || !count)
    throwInputError(array.getLocation(),
                    "the .npy header is malformed; expected valid 'descr', "
                    "'fortran_order' and 'shape' entries");
  array.type = StoredType::findByNumpyCode(description->substr(1));
  array.dtypeName =
      array.type ? array.type->getName() : description->substr(0, 16);
  array.shape = *shape;
  array.bytes = bytes.subspan(headerOffset + headerBytes);
  if (!array.type)
    return array;
  if (*count * array.type->getByteWidth() != std::ssize(array.bytes))
    throwInputError(
        array.getLocation(),
        "the file is truncated or corrupt: it has {} bytes for {}{}",
        array.bytes.size(), array.dtypeName, array.shape);
  bool isColumnMajor = !order->ends_with("False");
  bool isBigEndian = description->starts_with('>');
  if (*count > 0 && (isColumnMajor || isBigEndian))
    normalizeLayout(array, isColumnMajor, isBigEndian);
  return array;
}

Array readNpy(const Path &path) {
  auto file = std::make_shared<const MappedFile>(path);
  rejectUnsupportedFormat(*file);
  return parseNpy({.file = file, .bytes = file->getBytes()});
}

} // namespace meshwright::runtime
