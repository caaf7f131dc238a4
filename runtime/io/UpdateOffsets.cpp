#include "runtime/io/UpdateOffsets.h"

#include <ranges>

using namespace meshwright::program;

namespace meshwright::runtime {

std::string getWeightName(const std::string &stateName) {
  return stateName.substr(stateName.find('/') + 1);
}

std::set<std::string> findTrainedWeights(const SavedTensors &checkpoint) {
  std::set<std::string> names;
  for (const auto &[role, name] : checkpoint.getTensors() | std::views::keys)
    if (role == Role::OptimizerState)
      names.insert(getWeightName(name));
  return names;
}

UpdateOffsets findUpdateOffsets(SavedTensors checkpoint) {
  UpdateOffsets offsets = checkpoint.getMetadata().updateOffsets;
  std::set<std::string> trainedWeights = findTrainedWeights(checkpoint);
  const IndexedTensor *counter =
      checkpoint.findTensor(Role::Counter, kUpdateCounterName);
  if (trainedWeights.empty() || !counter || !counter->shape.empty() ||
      counter->type != ElementType::I64)
    return offsets;
  int64_t updateCount = 0;
  checkpoint.readRegion(*counter, ShardRegion::createFlat(1, 0, 1),
                        std::nullopt,
                        reinterpret_cast<std::byte *>(&updateCount));
  for (const auto &[role, name] : checkpoint.getTensors() | std::views::keys)
    if (role == Role::Weight && !trainedWeights.contains(name) &&
        updateCount > 0)
      offsets[name] = updateCount;
  return offsets;
}

UpdateOffsets readUpdateOffsets(const Path &path) {
  std::error_code error;
  bool isCheckpoint =
      !path.empty() &&
      std::filesystem::exists(
          path.filename() == kIndexName ? path : path / kIndexName, error);
  return isCheckpoint ? findUpdateOffsets(SavedTensors(path)) : UpdateOffsets();
}

} // namespace meshwright::runtime
