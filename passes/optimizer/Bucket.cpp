// Assigns parameters to buckets, which are reduced and updated as a unit.

#include "dialects/comm/Comm.h"
#include "passes/Passes.h"
#include "passes/analysis/ParameterUse.h"
#include "passes/analysis/StepFunction.h"
#include "passes/schedule/FragmentId.h"
#include "passes/strategy/Settings.h"

using namespace mlir;

namespace meshwright {
#define GEN_PASS_DEF_BUCKETPASS
#include "passes/Passes.h.inc"

namespace {

/// Removes the all-reduces and scales that `--gradient-sync` put on the
/// gradient of `update`. `--zero` emits them once for the whole bucket.
void removeGradientSync(nn::UpdateOp update) {
  Operation *op = update.getGradient().getDefiningOp();
  while (isa<comm::AllReduceOp, nn::ScaleOp>(op) && op->hasOneUse()) {
    update->setOperand(1, op->getOperand(0));
    op->erase();
    op = update.getGradient().getDefiningOp();
  }
  // With `zero.dim`, a scale may precede the reduce-scatter.
  while (isa<comm::AllReduceOp, comm::ReduceScatterOp, dist::SliceOp>(op)) {
    Operation *source = op->getOperand(0).getDefiningOp();
    if (!isa<nn::ScaleOp>(source)) {
      op = source;
      continue;
    }
    source->replaceAllUsesWith(source->getOperands());
    source->erase();
  }
}

/// Returns the input of a linear layer whose weight is `weight` or a cast of
/// it, or null.
Value getLayerInput(Value weight) {
  for (Operation *user : weight.getUsers()) {
    if (isa<nn::LinearOp, nn::AdaptedLinearOp>(user) &&
        user->getOperand(1) == weight)
      return user->getOperand(0);
    if (Value input =
            isa<nn::CastOp>(user) ? getLayerInput(user->getResult(0)) : nullptr)
      return input;
  }
  return nullptr;
}

/// Parameters share a bucket only if they agree in their mesh, replicated axes,
/// partial gradient axes, use, element type and update attributes, in being
/// constants, and in being frozen weights that ZeRO shards.
using BucketKey =
    std::tuple<const dist::Mesh *, dist::Axes, dist::Axes, ParameterUse,
               const void *, const void *, bool, bool>;

class BucketAssigner {
public:
  explicit BucketAssigner(const Settings &settings) : settings(settings) {}

  void assignBucket(nn::ParameterOp parameter) {
    const dist::Layout &layout = dist::getLayout(parameter);
    nn::UpdateOp update = findUpdate(parameter);
    dist::Axes partialAxes;
    if (update)
      partialAxes = dist::getLayout(update.getGradient()).getPartialAxes();
    ParameterUse use = getParameterUse(parameter, settings);
    // An update's attributes hold its settings, its scale and its fragment.
    Bucket &bucket = openBuckets[{
        layout.mesh, layout.getReplicatedAxes(), partialAxes, use,
        dist::getScalarType(parameter).getAsOpaquePointer(),
        update ? update->getAttrDictionary().getAsOpaquePointer() : nullptr,
        settings.isConstant(parameter.getLabel()),
        !update && settings.zero.stage == 3 &&
            settings.isStoredMatrix(parameter.getLabel(),
                                    parameter.getType().getRank())}];
    int64_t bytes = layout.getMaxShardElementCount() *
                    exec::getByteWidth(dist::getScalarType(parameter));
    bool needsCollective = !partialAxes.empty() || settings.zero.stage > 0;
    int64_t maxBytes =
        settings.bucketBytes * (needsCollective ? 1 : kLocalBucketSizeFactor);
    // A parameter below the limit joins the open bucket even if it overflows
    // it, so that biases do not get buckets of their own.
    // So does a layer that can fuse with the previous one.
    Value input = getLayerInput(parameter);
    bool isFusible = input && input == bucket.lastLayerInput &&
                     bucket.bytes < kMaxOverflowFactor * maxBytes;
    // The weights of an FP8 slot stay together, and form one GEMM.
    if (bucket.bytes == 0 ||
        (!use.fp8Slot &&
         ((bucket.bytes >= maxBytes && !isFusible) || bytes >= maxBytes)))
      bucket = {bucketCount++, 0};
    bucket.lastLayerInput = input ? input : bucket.lastLayerInput;
    bucket.bytes += bytes;
    parameter->setAttr(kBucketAttrName,
                       Builder(parameter).getI32IntegerAttr(bucket.index));
  }

private:
  /// A bucket without communication has nothing to overlap, and can be larger.
  static constexpr int64_t kLocalBucketSizeFactor = 4;
  static constexpr int64_t kMaxOverflowFactor = 2;

  struct Bucket {
    int32_t index = 0;
    int64_t bytes = 0;
    Value lastLayerInput;
  };

  const Settings &settings;
  std::map<BucketKey, Bucket> openBuckets;
  int32_t bucketCount = 0;
};

struct BucketPass : impl::BucketPassBase<BucketPass> {
  void runOnOperation() override {
    Block *step = getStepBody(getOperation());
    if (!step)
      return signalPassFailure();
    // `isBeforeInBlock` would renumber the block after each move.
    llvm::DenseMap<Operation *, size_t> opIndices;
    for (auto [index, op] : llvm::enumerate(*step))
      opIndices[&op] = index;
    for (auto update : llvm::to_vector(step->getOps<nn::UpdateOp>())) {
      auto parameter = update.getWeight().getDefiningOp<nn::ParameterOp>();
      if (!parameter) {
        update.emitOpError("updates a value that is not an 'nn.parameter'");
        return signalPassFailure();
      }
      removeGradientSync(update);
      Operation *gradient = update.getGradient().getDefiningOp();
      update->moveAfter(opIndices.lookup(gradient) < opIndices.lookup(parameter)
                            ? parameter
                            : gradient);
    }
    Settings settings = Settings::fromModule(getOperation());
    BucketAssigner assigner(settings);
    for (auto update : step->getOps<nn::UpdateOp>())
      assigner.assignBucket(
          update.getWeight().getDefiningOp<nn::ParameterOp>());
    for (auto parameter : step->getOps<nn::ParameterOp>())
      if (!findUpdate(parameter))
        assigner.assignBucket(parameter);
  }
};

} // namespace
} // namespace meshwright
