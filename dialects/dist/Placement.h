// Placements, the user-facing form of a layout: for each mesh axis,
// `replicate`, `shard(d)` or `partial(kind)`.

#ifndef MESHWRIGHT_DIALECTS_DIST_PLACEMENT_H
#define MESHWRIGHT_DIALECTS_DIST_PLACEMENT_H

#include "dialects/dist/Layout.h"

#include <expected>
#include <string>

namespace meshwright::dist {

struct Placement {
  enum class Kind : uint8_t { Replicate, Shard, Partial };

  Kind kind = Kind::Replicate;
  ReductionKind reduction = ReductionKind::Sum;
  int64_t dim = 0;
  /// If not empty, the size of `dim` is the product of `factors`, and the axis
  /// shards `factors[factor]`. If empty, completion chooses the factor.
  Shape factors;
  int64_t factor = 0;
  /// When several axes shard one factor, a lower `order` is more major. The
  /// mesh's axis order breaks ties.
  int64_t order = 0;

  bool operator==(const Placement &) const = default;
  friend llvm::hash_code hash_value(const Placement &placement) {
    return llvm::hash_combine(placement.kind, placement.dim);
  }
};

/// Checks `placements` against `mesh` and the tensor's `shape`. An error
/// continues a sentence whose subject is the annotation.
std::expected<void, std::string>
verifyPlacements(ArrayRef<Placement> placements, const Mesh &mesh,
                 ArrayRef<int64_t> shape);

Layout toLayout(ArrayRef<Placement> placements, const Mesh &mesh,
                ArrayRef<int64_t> shape);

/// The inverse of `toLayout`. Ignores the micro-batch axis.
SmallVector<Placement> toPlacements(const Layout &layout);

llvm::StringRef getDisplayName(ReductionKind reduction);

/// Returns the assembly form, as in `shard(0, factor 1 of [3, 12, 64], order
/// 1)`.
std::string toString(const Placement &placement);

} // namespace meshwright::dist

#endif // MESHWRIGHT_DIALECTS_DIST_PLACEMENT_H
