// Finds the cheapest sequence of local ops and collectives that converts a
// tensor from one layout to another.

#ifndef MESHWRIGHT_PASSES_RESHARD_RESHARDPLAN_H
#define MESHWRIGHT_PASSES_RESHARD_RESHARDPLAN_H

#include "dialects/dist/Layout.h"

namespace meshwright {

/// One op of a `ReshardPlan`.
struct ReshardStep {
  /// Named after the `dist` and `comm` ops. Only `Slice` and `MakePartial` are
  /// free of communication.
  enum class Kind : uint8_t {
    Slice,
    MakePartial,
    AllReduce,
    ReduceScatter,
    AllGather,
    AllToAll,
    Permute,
    Transfer
  };

  Kind kind = Kind::Slice;
  dist::Layout resultLayout;
  /// The mesh axes that the process groups of a collective span.
  dist::Axes axes;
};

/// The launch latency of a collective, expressed as the number of bytes that a
/// rank receives in the same time.
constexpr double kLatencyBytes = 16384;

struct ReshardPlan {
  SmallVector<ReshardStep, 2> steps;
  /// The sum, over the steps that communicate, of `kLatencyBytes` and the
  /// maximum number of bytes that a rank receives.
  double cost = 0;
};

/// Returns the cheapest plan from `source` to `target`. If `source` is sharded
/// or partial along the micro-batch axis, `target` must also use that axis.
ReshardPlan planReshard(const dist::Layout &source, const dist::Layout &target,
                        int64_t elementBytes);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_RESHARD_RESHARDPLAN_H
