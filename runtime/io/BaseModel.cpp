#include "runtime/io/BaseModel.h"

#include "support/Checksum.h"

#include <algorithm>
#include <ranges>

using namespace meshwright::program;

namespace meshwright::runtime {

/// Returns the minimum time if `path` is missing.
static std::filesystem::file_time_type getModificationTime(const Path &path) {
  std::error_code error;
  return std::filesystem::last_write_time(path, error);
}

BaseModel::BaseModel(const Program &program, const SavedTensors &source)
    : hasChecksums(source.isCheckpoint()) {
  std::error_code error;
  if (!source.isCheckpoint() &&
      !std::filesystem::exists(source.getPath() / "config.json", error))
    return;
  std::set<std::string_view> trainedNames;
  for (const Tensor &tensor : program.tensors)
    if (tensor.role == Role::Gradient)
      trainedNames.insert(tensor.name);
  int64_t baseElementCount = 0, otherElementCount = 0;
  for (const Tensor &tensor : program.tensors) {
    if (tensor.role != Role::Weight)
      continue;
    const IndexedTensor *saved = source.findTensor(Role::Weight, tensor.name);
    bool isInBase = saved && (saved->isInBase || !source.isCheckpoint()) &&
                    tensor.shape.size() >= 2 && !tensor.isConstant &&
                    !tensor.isAssigned && !trainedNames.contains(tensor.name);
    (isInBase ? baseElementCount : otherElementCount) +=
        getElementCount(tensor.shape);
    if (!isInBase)
      continue;
    for (const IndexedShard &shard : saved->shards) {
      Path file = source.getShardPath(*saved, shard);
      directory = std::filesystem::canonical(file.parent_path());
      file = directory / file.filename();
      if (!modificationTimes.contains(file))
        modificationTimes[file] = getModificationTime(file);
    }
    weights[tensor.name] = *saved;
  }
  if (baseElementCount <= otherElementCount)
    *this = {};
}

bool BaseModel::verifyFiles() {
  if (std::ranges::any_of(modificationTimes, [](const auto &entry) {
        return getModificationTime(entry.first) != entry.second;
      }))
    return false;
  if (hasChecksums)
    return true;
  for (const Path &file : modificationTimes | std::views::keys) {
    ArrayMap arrays = readSafetensors(file);
    for (IndexedTensor &weight : weights | std::views::values)
      for (IndexedShard &shard : weight.shards) {
        if (shard.file != file.filename())
          continue;
        auto array = arrays.find(shard.key);
        if (array == arrays.end())
          return false;
        array->second.file->guardRead(
            [&] { shard.checksum = computeChecksum(array->second.bytes); });
      }
  }
  hasChecksums = true;
  return true;
}

void BaseModel::addToIndex(CheckpointIndex &index) const {
  for (IndexedTensor &tensor : index.tensors)
    if (auto found = weights.find(tensor.name);
        tensor.role == Role::Weight && found != weights.end()) {
      tensor.type = found->second.type;
      tensor.shards = found->second.shards;
      tensor.isInBase = true;
      index.metadata.baseDirectory = directory;
    }
}

} // namespace meshwright::runtime
