// A device mesh: an N-dimensional grid of ranks with named axes.

#ifndef MESHWRIGHT_DIALECTS_DIST_MESH_H
#define MESHWRIGHT_DIALECTS_DIST_MESH_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/Hashing.h"
#include "llvm/ADT/SmallVector.h"

#include <expected>
#include <optional>
#include <string>
#include <vector>

namespace meshwright {
using llvm::ArrayRef;
using llvm::SmallVector;
using Shape = SmallVector<int64_t, 4>;
} // namespace meshwright

namespace meshwright::dist {

/// An index into a mesh's axes, or `kMicroBatchAxis`.
using Axis = int;
using Axes = SmallVector<Axis, 2>;

/// An implicit extra axis of every mesh, whose coordinate is the micro-batch
/// index. A tensor that is sharded along it is computed one micro-batch at a
/// time.
constexpr Axis kMicroBatchAxis = -1;
constexpr const char *kMicroBatchAxisName = "micro_batch";

constexpr int64_t kMaxRanks = 1 << 16;
constexpr size_t kMaxAxes = 8;

/// A position in a mesh: an index along each mesh axis, and a micro-batch.
struct Coordinate {
  Shape axisIndices;
  int64_t microBatch = 0;

  int64_t operator[](Axis axis) const {
    return axis == kMicroBatchAxis ? microBatch : axisIndices[axis];
  }
};

class Mesh {
public:
  /// `ranks` lists the grid in row-major order.
  Mesh(std::string name, std::vector<std::string> axisNames, Shape shape,
       std::vector<int64_t> ranks, int64_t microBatchCount = 1);

  /// Checks the arguments of the constructor; `ranks` may be empty. An error
  /// continues a sentence whose subject is the mesh.
  static std::expected<void, std::string>
  verify(ArrayRef<std::string> axisNames, ArrayRef<int64_t> shape,
         ArrayRef<int64_t> ranks);

  const std::string &getName() const { return name; }
  ArrayRef<std::string> getAxisNames() const { return axisNames; }
  ArrayRef<int64_t> getShape() const { return shape; }
  ArrayRef<int64_t> getRanks() const { return ranks; }
  int getNumAxes() const { return static_cast<int>(shape.size()); }

  llvm::StringRef getDisplayName(Axis axis) const;
  std::optional<Axis> findAxis(llvm::StringRef axisName) const;
  int64_t getAxisSize(Axis axis) const {
    return axis == kMicroBatchAxis ? microBatchCount : shape[axis];
  }
  int64_t getAxisSize(ArrayRef<Axis> axes) const;

  bool contains(int64_t rank) const { return rankIndices.contains(rank); }
  Coordinate getCoordinate(int64_t rank, int64_t microBatch = 0) const;
  int64_t getRank(const Coordinate &coordinate) const;

  /// Returns the ranks that differ from `rank` only along `axes`, in row-major
  /// order.
  std::vector<int64_t> getGroup(int64_t rank, ArrayRef<Axis> axes) const;
  /// Returns the index of `coordinate` within its group along `axes`.
  int64_t getIndexInGroup(const Coordinate &coordinate,
                          ArrayRef<Axis> axes) const;

  /// Updates `coordinate` to be member `index` of its group along `axes`.
  void setIndexInGroup(Coordinate &coordinate, ArrayRef<Axis> axes,
                       int64_t index) const;

  bool operator==(const Mesh &other) const;
  friend llvm::hash_code hash_value(const Mesh &mesh) {
    return llvm::hash_value(mesh.name);
  }

private:
  std::string name;
  std::vector<std::string> axisNames;
  Shape shape;
  std::vector<int64_t> ranks;
  int64_t microBatchCount;
  /// Maps each rank to its index in `ranks`.
  llvm::DenseMap<int64_t, int64_t> rankIndices;
};

} // namespace meshwright::dist

#endif // MESHWRIGHT_DIALECTS_DIST_MESH_H
