// Profiles one micro-batch statically: compiles the model with deduplicated
// layers, and attributes the estimated time of each launch and the size of each
// buffer to a `LayerStructure::Section`.

#ifndef MESHWRIGHT_PLANNER_SEARCH_PROFILE_H
#define MESHWRIGHT_PLANNER_SEARCH_PROFILE_H

#include "planner/cost/Cluster.h"
#include "planner/search/Layers.h"

namespace meshwright::planner {

/// The costs of one section of one layer, for one micro-batch on one rank.
struct SectionCosts {
  /// The forward pass, including its communication.
  double forwardSeconds = 0;
  /// The kernels of the backward pass.
  double backwardSeconds = 0;
  /// The communication of the backward pass, excluding buckets.
  double communicationSeconds = 0;
  /// The part of `getTotalSeconds` that is independent of the micro-batch size.
  double fixedSeconds = 0;
  /// The activations that are saved for the backward pass.
  double savedBytes = 0;
  /// The peak size of all other temporary buffers.
  double scratchBytes = 0;
  /// Elements in the rank's shards of the trainable parameters, of the frozen
  /// parameters, and of the largest parameter.
  double trainableElementCount = 0, frozenElementCount = 0,
         maxParameterElementCount = 0;

  double getTotalSeconds() const {
    return forwardSeconds + backwardSeconds + communicationSeconds;
  }
};

struct Profile {
  LayerStructure structure;
  /// Indexed like `structure.sections`. Each cost is the maximum over ranks.
  std::vector<SectionCosts> sectionCosts;
  /// The maximum of `estimateOverheadBytes` over ranks.
  double overheadBytes = 0;

  /// Returns the times of the full model. The other members are 0.
  SectionCosts sumTimesOverLayers() const;
};

/// Throws `InputError` if `request` does not compile.
Profile profileModel(mlir::MLIRContext &context, const CompileRequest &request,
                     const Cluster &cluster);

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_SEARCH_PROFILE_H
