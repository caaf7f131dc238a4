// The frozen weights of a pretrained model, which a checkpoint refers to
// instead of storing them.

#ifndef MESHWRIGHT_RUNTIME_IO_BASEMODEL_H
#define MESHWRIGHT_RUNTIME_IO_BASEMODEL_H

#include "runtime/io/SavedTensors.h"

namespace meshwright::runtime {

class BaseModel {
public:
  BaseModel() = default;
  /// Selects the frozen matrices of `program` that `source` reads from a
  /// Hugging Face directory. Selects none unless they are most of the weights.
  BaseModel(const program::Program &program, const SavedTensors &source);

  bool contains(const std::string &name) const {
    return weights.contains(name);
  }
  /// Call this when a weight gets another value.
  void removeWeight(const std::string &name) { weights.erase(name); }

  /// Returns whether the files are as they were at the load. If so, computes
  /// the checksums that `addToIndex` needs.
  bool verifyFiles();
  /// Replaces the entries of the base's weights in `index`.
  void addToIndex(CheckpointIndex &index) const;

private:
  Path directory;
  std::map<std::string, IndexedTensor> weights;
  std::map<Path, std::filesystem::file_time_type> modificationTimes;
  bool hasChecksums = false;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_IO_BASEMODEL_H
