#include "runtime/io/CheckpointIndex.h"

#include "program/Validate.h"
#include "runtime/io/FileSignatures.h"
#include "runtime/io/Json.h"
#include "support/Checksum.h"
#include "support/Format.h"

using namespace meshwright::program;
namespace fs = std::filesystem;

namespace meshwright::runtime {
namespace {

constexpr std::string_view kFormat = "meshwright-checkpoint";
/// Only a checkpoint with a base needs the latest version.
constexpr int64_t kVersion = 3, kVersionWithoutBase = 2;

std::string formatHexadecimal(uint64_t value) {
  return std::format("{:x}", value);
}

uint64_t readHexadecimal(const Json &value) {
  return std::strtoull(value.get_ref<const std::string &>().c_str(), nullptr,
                       16);
}

/// Serializes `index.tensors` as JSON, one tensor per line.
std::string formatTensors(const CheckpointIndex &index) {
  std::string lines;
  for (const IndexedTensor &tensor : index.tensors) {
    Json shards = Json::array();
    for (const IndexedShard &shard : tensor.shards) {
      Json factors = Json::array();
      for (ShardRegion::Factor factor : shard.region.factors)
        factors.push_back({factor.size, factor.offset, factor.extent});
      shards.push_back({{"file", shard.file},
                        {"key", shard.key},
                        {"factors", factors},
                        {"begin", shard.region.begin},
                        {"end", shard.region.end},
                        {"checksum", formatHexadecimal(shard.checksum)}});
    }
    lines += lines.empty() ? "" : ",\n";
    Json entry{{"name", tensor.name},
               {"role", getRoleName(tensor.role)},
               {"type", tensor.type.getName()},
               {"shape", tensor.shape},
               {"pieces", shards}};
    if (tensor.isInBase)
      entry["in_base"] = true;
    lines += serializeJson(entry);
  }
  return lines;
}

bool isWithinTensor(const ShardRegion &region, int64_t elementCount) {
  std::vector<int64_t> sizes, extents;
  for (ShardRegion::Factor factor : region.factors) {
    if (factor.offset > factor.size - factor.extent)
      return false;
    sizes.push_back(factor.size);
    extents.push_back(factor.extent);
  }
  return computeCheckedProduct(sizes) == elementCount &&
         region.begin < region.end &&
         region.end <= computeCheckedProduct(extents);
}

IndexedShard readShard(const Json &entry) {
  IndexedShard shard{entry.at("file").get<std::string>(),
                     entry.at("key").get<std::string>(),
                     {{},
                      readNonNegativeInteger(entry.at("begin")),
                      readNonNegativeInteger(entry.at("end"))},
                     readHexadecimal(entry.at("checksum"))};
  for (const Json &factor : entry.at("factors"))
    shard.region.factors.push_back({readNonNegativeInteger(factor.at(0)),
                                    readNonNegativeInteger(factor.at(1)),
                                    readNonNegativeInteger(factor.at(2))});
  return shard;
}

IndexedTensor readIndexedTensor(const Json &entry, const Path &path) {
  IndexedTensor tensor{.name = entry.at("name").get<std::string>(),
                       .shape = readNonNegativeIntegers(entry.at("shape")),
                       .isInBase = entry.value("in_base", false)};
  auto checkValid = [&](bool condition) {
    if (!condition)
      throwInputError(path.native(),
                      "the index is corrupt: the entry of \"{}\" has an "
                      "invalid role, type, shape or shard region",
                      tensor.name);
  };
  auto role = entry.at("role").get<std::string>();
  for (Role candidate : {Role::OptimizerState, Role::Counter})
    if (role == getRoleName(candidate))
      tensor.role = candidate;
  std::optional<StoredType> type =
      StoredType::findByName(entry.at("type").get<std::string>());
  std::optional<int64_t> elementCount = computeCheckedProduct(tensor.shape);
  checkValid(role == getRoleName(tensor.role) && type && elementCount);
  tensor.type = type.value_or(tensor.type);
  for (const Json &shard : entry.at("pieces")) {
    tensor.shards.push_back(readShard(shard));
    checkValid(
        isWithinTensor(tensor.shards.back().region, elementCount.value_or(0)));
  }
  return tensor;
}

std::string formatMetadata(const CheckpointMetadata &metadata) {
  Json object{{"aliases", metadata.aliases},
              {"unused_weights", metadata.unusedWeights}};
  if (!metadata.constants.empty())
    object["constants"] = metadata.constants;
  if (!metadata.updateOffsets.empty())
    object["update_offsets"] = metadata.updateOffsets;
  if (metadata.dataPosition)
    object["data_position"] = *metadata.dataPosition;
  if (!metadata.baseDirectory.empty())
    object["base"] = metadata.baseDirectory;
  return serializeJson(object);
}

CheckpointMetadata readMetadata(const Json &object) {
  CheckpointMetadata metadata{
      object.at("aliases").get<AliasMap>(),
      object.at("unused_weights").get<std::set<std::string>>(),
      object.value("constants", std::set<std::string>())};
  metadata.baseDirectory = object.value("base", "");
  if (object.contains("data_position"))
    metadata.dataPosition = readNonNegativeInteger(object.at("data_position"));
  if (object.contains("update_offsets"))
    for (const auto &[name, offset] : object.at("update_offsets").items())
      metadata.updateOffsets[name] = readNonNegativeInteger(offset);
  return metadata;
}

CheckpointIndex parseIndex(const Json &document, const Path &path) {
  if (!document.contains("format") ||
      document.at("format").get<std::string>() != kFormat)
    throwInputError(path.native(),
                    "this is not the index of a Meshwright checkpoint; "
                    "expected \"format\": \"{}\"",
                    kFormat);
  int64_t version = readNonNegativeInteger(document.at("version"));
  if (version < 1 || version > kVersion)
    throwInputError(path.native(),
                    "the checkpoint has version {}; expected 1 to {}", version,
                    kVersion);
  CheckpointIndex index;
  for (const Json &entry : document.at("tensors"))
    index.tensors.push_back(readIndexedTensor(entry, path));
  std::string content = formatTensors(index);
  if (version >= 2) {
    index.metadata = readMetadata(document.at("metadata"));
    content += formatMetadata(index.metadata);
  }
  index.checksum = computeChecksum(content);
  if (index.checksum != readHexadecimal(document.at("checksum")))
    throwInputError(
        path.native(),
        "the index is corrupt: its checksum does not match its content");
  return index;
}

} // namespace

bool hasIndex(const Path &directory) {
  Path path = directory / kIndexName;
  std::error_code error;
  bool exists = fs::exists(path, error);
  if (error)
    throwInputError(path.native(), "cannot read the file: {}", error.message());
  return exists;
}

CheckpointIndex readIndex(const Path &directory) {
  Path path = directory / kIndexName;
  return parseJson(
      getTextContent(MappedFile(path)), path.native(), "the index",
      [&](const Json &document) { return parseIndex(document, path); });
}

uint64_t writeIndex(const Path &directory, const CheckpointIndex &index) {
  std::string tensors = formatTensors(index);
  std::string metadata = formatMetadata(index.metadata);
  uint64_t indexChecksum = computeChecksum(tensors + metadata);
  replaceFile(directory / kIndexName,
              std::format(R"({{"format":"{}","version":{},"checksum":"{:x}",)"
                          "\"metadata\":{},\"tensors\":[\n{}\n]}}\n",
                          kFormat,
                          index.metadata.baseDirectory.empty()
                              ? kVersionWithoutBase
                              : kVersion,
                          indexChecksum, metadata, tensors));
  return indexChecksum;
}

Path getAdjacentPath(const Path &index, const std::string &name) {
  if (name.empty() || name == ".." ||
      name.find_first_of(std::string_view("/\\\0", 3)) != std::string::npos)
    throwInputError(index.native(),
                    "\"{}\" is not a file in the same directory as the index",
                    name);
  return index.parent_path() / name;
}

} // namespace meshwright::runtime
