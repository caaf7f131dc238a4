#include "runtime/io/SavedTensors.h"

#include "runtime/io/FileSignatures.h"
#include "runtime/io/WeightNames.h"
#include "support/Checksum.h"
#include "support/Format.h"

#include <ranges>

using namespace meshwright::program;

namespace meshwright::runtime {

static Path findIndexPath(const Path &path) {
  // Like transformers, prefer model.safetensors to a shard index in the same
  // directory.
  constexpr std::array<std::string_view, 4> kNames{
      kIndexName, "model.safetensors", "model.safetensors.index.json",
      "weights.safetensors"};
  std::error_code error;
  if (!std::filesystem::is_directory(path, error))
    return path;
  for (std::string_view name : kNames) {
    if (std::filesystem::exists(path / name, error))
      return path / name;
    if (error)
      throwInputError((path / name).native(), "cannot read the file: {}",
                      error.message());
  }
  if (Path pickle = path / "pytorch_model.bin";
      std::filesystem::exists(pickle, error))
    rejectUnsupportedFormat(MappedFile(pickle));
  throwInputError(
      path.native(),
      "the directory has no checkpoint or weights; expected one of {::}",
      kNames);
}

SavedTensors::SavedTensors(const Path &path,
                           const std::set<std::string> &modelNames,
                           const AliasMap &savedNames)
    : path(path), indexPath(findIndexPath(path)) {
  contents = std::make_shared<const Contents>(
      isCheckpoint() ? readCheckpoint()
                     : readPlainWeights(modelNames, savedNames));
  files.clear();
}

SavedTensors::Contents SavedTensors::readCheckpoint() const {
  CheckpointIndex index = readIndex(indexPath.parent_path());
  Contents result{{}, std::move(index.metadata), index.checksum};
  if (!result.metadata.baseDirectory.empty()) {
    Path link = indexPath.parent_path() / kBaseLinkName;
    std::error_code error;
    result.baseDirectory = std::filesystem::exists(link, error)
                               ? link
                               : Path(result.metadata.baseDirectory);
    if (!std::filesystem::is_directory(result.baseDirectory, error))
      throwInputError(path.native(),
                      "the checkpoint needs the frozen weights of the model in "
                      "\"{}\", which is missing; restore it, or make \"{}\" a "
                      "symbolic link to a copy",
                      result.metadata.baseDirectory, link.native());
  }
  for (IndexedTensor &tensor : index.tensors) {
    Key key{tensor.role, tensor.name};
    result.tensors[key] = std::move(tensor);
  }
  return result;
}

SavedTensors::Contents
SavedTensors::readPlainWeights(const std::set<std::string> &modelNames,
                               const AliasMap &savedNames) {
  constexpr size_t kFingerprintBytesPerTensor = 4096;
  std::map<std::string, std::string> filesByName;
  if (getLowerCaseExtension(indexPath) == ".json")
    filesByName = readWeightMap(indexPath);
  else
    for (const auto &[name, array] : getArrays(indexPath))
      filesByName[name] = indexPath.filename();

  auto keysByName = groupExpertWeights(
      {std::from_range, filesByName | std::views::keys}, modelNames);
  std::set<std::string> otherNames(std::from_range,
                                   keysByName | std::views::keys);
  for (const std::string &name : savedNames | std::views::values) {
    if (!keysByName.contains(name))
      throwInputError(path.native(), "there is no weight \"{}\"", name);
    otherNames.erase(name);
  }
  AliasMap namesInFile = savedNames;
  for (const auto &[name, newName] : matchWeightNames(otherNames, modelNames))
    namesInFile.try_emplace(newName, name);

  Contents result;
  for (const auto &[newName, name] : namesInFile) {
    IndexedTensor &tensor = result.tensors[{Role::Weight, newName}];
    const std::vector<std::string> &keys = keysByName.at(name);
    for (const auto &[index, key] : std::views::enumerate(keys)) {
      const std::string &file = filesByName.at(key);
      const Array &array = getArray(getFilePath(file), key);
      if (!array.type)
        throwInputError(array.getLocation(),
                        "\"{}\" has type {}; save it as F32, BF16 or F16", key,
                        array.dtypeName);
      if (index == 0)
        tensor = {newName, Role::Weight, *array.type, array.shape, {}};
      if (tensor.type != *array.type || tensor.shape != array.shape)
        throwInputError(array.getLocation(),
                        "\"{}\" differs from \"{}\" in its type or shape; "
                        "expected equal experts",
                        key, keys.front());
      int64_t count = getElementCount(array.shape);
      tensor.shards.push_back(
          {file, key,
           ShardRegion::createFlat(count * std::ssize(keys), index * count,
                                   (index + 1) * count)});
      result.fingerprint =
          splitMix64(result.fingerprint ^ computeChecksum(key)) ^
          array.computeFingerprint(kFingerprintBytesPerTensor);
    }
    if (tensor.shape.size() == 2 && keys.front().ends_with(".weight") &&
        !name.ends_with(".weight")) {
      int64_t partCount = name.ends_with(".gate_up_proj") ? 2 : 1;
      if (std::ssize(keys) % partCount != 0)
        throwInputError(path.native(), "there is no up projection for \"{}\"",
                        keys.back());
      tensor.shape = {std::ssize(keys) / partCount, partCount * tensor.shape[0],
                      tensor.shape[1]};
    }
  }
  return result;
}

std::vector<Path> SavedTensors::listFiles() const {
  std::set<Path> paths{indexPath};
  for (const auto &[key, tensor] : getTensors())
    for (const IndexedShard &shard : tensor.shards)
      paths.insert(getShardPath(tensor, shard));
  return {std::from_range, paths};
}

Path SavedTensors::getShardPath(const IndexedTensor &tensor,
                                const IndexedShard &shard) const {
  return tensor.isInBase ? contents->baseDirectory /
                               getAdjacentPath(indexPath, shard.file).filename()
                         : getFilePath(shard.file);
}

const IndexedTensor *SavedTensors::findTensor(Role role,
                                              const std::string &name) const {
  const AliasMap &aliases = getMetadata().aliases;
  bool isAlias = role == Role::Weight && aliases.contains(name);
  auto found = getTensors().find({role, isAlias ? aliases.at(name) : name});
  return found == getTensors().end() ? nullptr : &found->second;
}

Path SavedTensors::getFilePath(const std::string &file) const {
  return file == indexPath.filename() ? indexPath
                                      : getAdjacentPath(indexPath, file);
}

const ArrayMap &SavedTensors::getArrays(const Path &file) {
  auto found = files.find(file);
  if (found == files.end())
    found = files.emplace(file, readSafetensors(file)).first;
  return found->second;
}

const Array &SavedTensors::getArray(const Path &file, const std::string &key) {
  const ArrayMap &arrays = getArrays(file);
  auto found = arrays.find(key);
  if (found == arrays.end())
    throwInputError(file.native(),
                    "the file lacks \"{}\", which its index lists", key);
  return found->second;
}

const Array &SavedTensors::getCheckedArray(const IndexedTensor &tensor,
                                           const IndexedShard &shard) {
  const Array &array = getArray(getShardPath(tensor, shard), shard.key);
  int64_t expectedBytes =
      shard.region.getElementCount() * tensor.type.getByteWidth();
  if (std::ssize(array.bytes) != expectedBytes)
    throwInputError(array.getLocation(),
                    "the file is corrupt: \"{}\" has {} bytes, expected {}",
                    tensor.name, array.bytes.size(), expectedBytes);
  if (isCheckpoint() && !checkedShards.contains(&shard)) {
    uint64_t actual = 0;
    array.file->guardRead([&] { actual = computeChecksum(array.bytes); });
    if (actual != shard.checksum && tensor.isInBase)
      throwInputError(
          array.getLocation(),
          "\"{}\" differs from the frozen weight that the checkpoint "
          "\"{}\" was trained with; restore that model",
          shard.key, path.native());
    if (actual != shard.checksum)
      throwInputError(
          array.getLocation(),
          "the checkpoint is corrupt: the checksum of \"{}\" does not match",
          tensor.name);
    checkedShards.insert(&shard);
  }
  return array;
}

void SavedTensors::readRegion(const IndexedTensor &tensor,
                              const ShardRegion &region,
                              std::optional<ElementType> type,
                              std::byte *destination) {
  int64_t elementBytes = tensor.type.getByteWidth(), coveredCount = 0;
  for (const IndexedShard &shard : tensor.shards) {
    bool overlaps = false;
    forEachOverlap(region, shard.region, [&](auto...) { overlaps = true; });
    if (!overlaps)
      continue;
    const Array &array = getCheckedArray(tensor, shard);
    auto copyRun = [&](int64_t destinationIndex, int64_t sourceIndex,
                       int64_t count) {
      const std::byte *stored = array.bytes.data() + sourceIndex * elementBytes;
      if (!type)
        std::copy_n(stored, count * elementBytes,
                    destination + destinationIndex * elementBytes);
      else if (!tensor.type.convertTo(
                   stored, *type,
                   destination + destinationIndex * getElementByteWidth(*type),
                   count))
        throwInputError(array.getLocation(),
                        "\"{}\" has a value that does not fit in {}",
                        tensor.name, getTypeName(*type));
      coveredCount += count;
    };
    array.file->guardRead(
        [&] { forEachOverlap(region, shard.region, copyRun); });
  }
  if (coveredCount != region.getElementCount())
    throwInputError(indexPath.native(),
                    "the shards of \"{}\" do not cover it exactly once",
                    tensor.name);
}

bool SavedTensors::areEqual(const IndexedTensor &first,
                            const IndexedTensor &second) {
  if (&first == &second)
    return true;
  std::optional<ElementType> commonType;
  if (first.type != second.type)
    commonType = ElementType::F32;
  bool isEqual = first.shape == second.shape &&
                 (!commonType || (first.type.isConvertibleTo(*commonType) &&
                                  second.type.isConvertibleTo(*commonType)));
  std::vector<std::byte> firstBytes, secondBytes;
  forEachChunk(first, [&](const ShardRegion &chunk) {
    if (!isEqual)
      return;
    firstBytes.resize(chunk.getElementCount() *
                      (commonType ? getElementByteWidth(*commonType)
                                  : first.type.getByteWidth()));
    secondBytes.resize(firstBytes.size());
    readRegion(first, chunk, commonType, firstBytes.data());
    readRegion(second, chunk, commonType, secondBytes.data());
    isEqual = firstBytes == secondBytes;
  });
  return isEqual;
}

} // namespace meshwright::runtime
