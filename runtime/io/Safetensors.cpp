// Reads and writes safetensors files: a 64-bit header length, a JSON header of
// that length, and then the tensor data.

#include "program/Validate.h"
#include "runtime/io/Arrays.h"
#include "runtime/io/FileSignatures.h"
#include "runtime/io/Json.h"
#include "support/Format.h"

namespace meshwright::runtime {

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr std::string_view kMetadataKey = "__metadata__";

static void parseEntry(Array &array, const std::string &name, const Json &entry,
                       Bytes data) {
  array.dtypeName = entry.at("dtype").get<std::string>();
  array.type = StoredType::findByName(array.dtypeName);
  array.shape = readNonNegativeIntegers(entry.at("shape"));
  int64_t begin = readNonNegativeInteger(entry.at("data_offsets").at(0));
  int64_t end = readNonNegativeInteger(entry.at("data_offsets").at(1));
  if (begin > end || end > std::ssize(data))
    throwInputError(array.getLocation(),
                    "the file is truncated or corrupt: \"{}\" has offsets [{}, "
                    "{}) in {} bytes of data",
                    name, begin, end, data.size());
  std::optional<int64_t> count = program::computeCheckedProduct(array.shape);
  if (!count ||
      (array.type && *count * array.type->getByteWidth() != end - begin))
    throwInputError(
        array.getLocation(),
        "\"{}\" has {} bytes, which does not match its type and shape {}{}",
        name, end - begin, array.dtypeName, array.shape);
  array.bytes = data.subspan(begin, end - begin);
}

ArrayMap readSafetensors(const Path &path) {
  // The limit of the reference implementation.
  constexpr uint64_t kMaxHeaderBytes = 100'000'000;
  auto file = std::make_shared<const MappedFile>(path);
  rejectUnsupportedFormat(*file);
  Bytes bytes = file->getBytes();
  uint64_t headerBytes = bytes.size() < kLengthBytes
                             ? UINT64_MAX
                             : loadElement<uint64_t>(bytes.data());
  if (headerBytes > kMaxHeaderBytes ||
      kLengthBytes + headerBytes > bytes.size())
    throwInputError(path.native(),
                    "this is not a safetensors file, or it is truncated");

  auto parseHeader = [&](const Json &header) {
    ArrayMap arrays;
    for (const auto &[name, entry] : header.get_ref<const Json::object_t &>()) {
      if (name == kMetadataKey)
        continue;
      Array &array = arrays[name] = {.file = file};
      parseEntry(array, name, entry, bytes.subspan(kLengthBytes + headerBytes));
    }
    return arrays;
  };
  return parseJson(file->getCharacters().substr(kLengthBytes, headerBytes),
                   path.native(), "the safetensors header", parseHeader);
}

std::map<std::string, std::string> readWeightMap(const Path &path) {
  return parseJson(
      getTextContent(MappedFile(path)), path.native(), "the index",
      [](const Json &index) {
        return index.at("weight_map").get<std::map<std::string, std::string>>();
      });
}

SafetensorsWriter::SafetensorsWriter(const Path &path,
                                     std::span<const Entry> entries,
                                     const Path &modeSource)
    : file(path, modeSource) {
  // Hugging Face's transformers checks which framework wrote a file.
  Json header{{kMetadataKey, {{"format", "pt"}}}};
  int64_t end = 0;
  for (const Entry &entry : entries) {
    entryOffsets.push_back(end);
    end += getElementCount(entry.shape) * entry.type.getByteWidth();
    header[entry.name] = {{"dtype", entry.type.getName()},
                          {"shape", entry.shape},
                          {"data_offsets", {entryOffsets.back(), end}}};
  }
  std::string paddedHeader = serializeJson(header);
  paddedHeader.resize((paddedHeader.size() + 7) / 8 * 8, ' ');
  uint64_t headerBytes = paddedHeader.size();
  file.write(0, std::as_bytes(std::span(&headerBytes, 1)));
  file.write(kLengthBytes, paddedHeader);
  for (int64_t &offset : entryOffsets)
    offset += static_cast<int64_t>(kLengthBytes + headerBytes);
}

} // namespace meshwright::runtime
