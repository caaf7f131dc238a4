// The --gradient-sync pass: reduces the gradient of each parameter along the
// mesh axes where it is partial, so that the update reads it in the layout of
// the parameter. A gradient remains partial along the micro-batch axis.
//
//   %g = nn.linear_grad ...                   // sum "dp"
//   %r = comm.all_reduce %g over ["dp"]       // inserted
//   nn.sgd %w, %r

#include "dialects/comm/Comm.h"
#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/strategy/Settings.h"

#include "llvm/ADT/MapVector.h"

#include <algorithm>

using namespace mlir;
using namespace meshwright::dist;

namespace meshwright {
#define GEN_PASS_DEF_GRADIENTSYNCPASS
#include "passes/Passes.h.inc"

namespace {

OpOperand &getGradientOperand(nn::UpdateOp update) {
  return update->getOpOperand(1);
}

/// Implements `zero.dim`: stores the parameter of `update` sharded along
/// `zero.axis` on the largest factor of that dimension, and converts it back to
/// its original layout for its other users. Skips scalars, and parameters that
/// are not replicated along `zero.axis`.
void shardParameterStorage(nn::UpdateOp update, const Strategy::Zero &zero) {
  Value weight = update.getWeight();
  Layout computeLayout = getLayout(weight);
  std::optional<Axis> axis = computeLayout.mesh->findAxis(zero.axis);
  if (!axis || computeLayout.dims.empty() ||
      !llvm::is_contained(computeLayout.getReplicatedAxes(), *axis))
    return;
  size_t dim = std::min<size_t>(*zero.dim, computeLayout.dims.size() - 1);
  const Dimension &dimension = computeLayout.dims[dim];
  const Factor *largestFactor =
      std::ranges::max_element(dimension, {}, &Factor::size);
  Layout storageLayout =
      computeLayout.withSharding(dim, largestFactor - dimension.begin(), *axis);
  weight.setType(getTensorType(storageLayout, getScalarType(weight)));
  OpBuilder builder(weight.getContext());
  builder.setInsertionPointAfterValue(weight);
  Value gathered =
      convertLayout(builder, weight.getLoc(), weight, computeLayout);
  weight.replaceUsesWithIf(gathered, [&](OpOperand &use) {
    return use.getOwner() != gathered.getDefiningOp() &&
           use.getOwner() != update;
  });
}

/// Converts the gradient of `update` to its parameter's layout along `axis`. If
/// `shouldAverage`, also divides a reduced gradient by the size of `axis`.
void synchronizeGradient(OpBuilder &builder, nn::UpdateOp update, Axis axis,
                         bool shouldAverage) {
  Value gradient = update.getGradient();
  const Layout &weightLayout = getLayout(update.getWeight());
  Layout reducedLayout = getLayout(gradient).withoutPartial(axis);
  bool isPartial = getLayout(gradient).getPartialKind(axis).has_value();
  if (weightLayout.isShardedAlong(axis) &&
      !reducedLayout.isShardedAlong(axis)) {
    reducedLayout.dims = weightLayout.dims;
    gradient = convertLayout(builder, update.getLoc(), gradient, reducedLayout);
  } else if (isPartial) {
    gradient = comm::createCollective<comm::AllReduceOp>(
        builder, update.getLoc(), gradient, reducedLayout, axis);
  }
  if (isPartial && shouldAverage) {
    double scale =
        1 / static_cast<double>(reducedLayout.mesh->getAxisSize(axis));
    gradient = nn::ScaleOp::create(
        builder, update.getLoc(), gradient.getType(), gradient,
        builder.getNamedAttr("by", builder.getF64FloatAttr(scale)));
    // --bucket replaces the `nn.scale` ops, so the update records their
    // product.
    if (auto previousScale =
            update->getAttrOfType<FloatAttr>(kGradientScaleAttrName))
      scale *= previousScale.getValueAsDouble();
    update->setAttr(kGradientScaleAttrName, builder.getF64FloatAttr(scale));
  }
  getGradientOperand(update).set(gradient);
}

struct GradientSyncPass : impl::GradientSyncPassBase<GradientSyncPass> {
  void runOnOperation() override {
    Block *step = getStepBody(getOperation());
    if (!step)
      return signalPassFailure();
    Settings settings = Settings::fromModule(getOperation());
    llvm::MapVector<Operation *, SmallVector<nn::UpdateOp, 2>>
        updatesByGradientOp;
    for (auto update : llvm::to_vector(step->getOps<nn::UpdateOp>())) {
      if (settings.zero.dim)
        shardParameterStorage(update, settings.zero);
      updatesByGradientOp[update.getGradient().getDefiningOp()].push_back(
          update);
    }
    for (auto &[gradientOp, updates] : updatesByGradientOp) {
      OpBuilder builder(gradientOp->getNextNode());
      const Mesh &mesh = getDeviceMesh(gradientOp->getResult(0));
      for (Axis axis : llvm::seq(mesh.getNumAxes()))
        for (nn::UpdateOp update : updates)
          synchronizeGradient(builder, update, axis, settings.averageGradients);
    }
  }
};

} // namespace
} // namespace meshwright
