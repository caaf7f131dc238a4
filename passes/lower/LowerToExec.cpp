// Lowers each rank class's function to exec primitives, fragment by fragment.

#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/import/Metadata.h"
#include "passes/import/StepResults.h"
#include "passes/import/UpdateFunctions.h"
#include "passes/lower/Assignments.h"
#include "passes/lower/OpLowering.h"
#include "passes/lower/ProcessGroup.h"
#include "passes/optimizer/ShareWeights.h"
#include "passes/partition/MicroBatchGroups.h"
#include "passes/schedule/FragmentId.h"

#include <deque>
#include <set>

using namespace mlir;

namespace meshwright {
#define GEN_PASS_DEF_LOWERTOEXECPASS
#include "passes/Passes.h.inc"

namespace {

/// The state that the functions of all rank classes share.
struct LoweringContext {
  Settings settings;
  const dist::Mesh &world;
  int32_t stageCount;
  std::vector<TimedPipelineTask> taskOrder;
  bool checksIndices, sharesWeights;
  /// The shape of each output of a training step.
  std::map<StringRef, Shape> outputShapes;
  ArrayRef<int64_t> fp8SlotCounts;
  UpdateRuleTable updateRules;
  SendRecvPlanCache sendRecvPlans;
};

class StepLowering {
public:
  StepLowering(func::FuncOp source, exec::Builder &builder,
               LoweringContext &context)
      : source(source), builder(builder), context(context),
        settings(context.settings),
        ranks(builder, source->getAttrOfType<DenseI64ArrayAttr>(kRanksAttrName),
              settings.microBatches),
        statistics(ranks, settings, context.world, context.checksIndices,
                   context.outputShapes),
        fp8Scales(ranks, settings, context.world, context.fp8SlotCounts),
        assignments(source, builder, settings.microBatches),
        ops(ranks, settings, statistics, fp8Scales, bucketByParameter,
            context.sendRecvPlans) {}

  void run() {
    for (Operation &op : source.front())
      opsByFragment[FragmentId::getFromOp(&op)].push_back(&op);
    createBuckets();
    addSingleRunFragment(
        "initialize", [&] { ops.runInScope([&] { lowerInitialization(); }); });
    ArrayAttr initializeTasks = takeTasks();
    if (fp8Scales)
      addSingleRunFragment("refresh scales",
                           [&] { fp8Scales.refreshScales(); });
    addSingleRunFragment("refresh weights", [&] {
      if (!context.sharesWeights)
        for (BucketLowering &bucket : buckets)
          exec::RefreshWeightsOp::create(builder, bucket.getOp());
    });
    ArrayAttr refreshWeightsTasks = takeTasks();
    addSingleRunFragment("prologue", [&] { lowerPrologue(); });
    lowerMicroBatches();
    addSingleRunFragment("epilogue", [&] { lowerEpilogue(); });
    ArrayAttr gradientTasks = takeTasks();
    lowerUpdate();
    exec::ScheduleOp::create(builder, initializeTasks, refreshWeightsTasks,
                             gradientTasks, takeTasks(),
                             /*deviceArenaBytes=*/nullptr,
                             /*hostArenaBytes=*/nullptr,
                             /*deviceStateBytes=*/nullptr);
    func::ReturnOp::create(builder);
  }

private:
  void createBuckets() {
    std::map<int64_t, SmallVector<nn::ParameterOp>> members;
    for (auto parameter : source.getOps<nn::ParameterOp>())
      members[parameter->getAttrOfType<IntegerAttr>(kBucketAttrName).getInt()]
          .push_back(parameter);
    for (auto &[index, parameters] : members) {
      // Members are ordered as the backward pass produces their gradients.
      std::ranges::reverse(parameters);
      // Biases go last, so that the weights of fusible layers stay adjacent.
      std::ranges::stable_partition(parameters, [](nn::ParameterOp parameter) {
        return parameter.getType().getRank() > 1;
      });
      BucketLowering &bucket = buckets.emplace_back(
          builder, parameters, index, settings, fp8Scales, context.updateRules);
      for (nn::ParameterOp parameter : parameters)
        bucketByParameter[parameter] = &bucket;
      if (bucket.getOp().isUpdated())
        trainedBuckets.push_back(bucket.getOp());
    }
  }

  int32_t beginFragment(const std::string &name) {
    builder.setLoc(NameLoc::get(builder.getStringAttr(name)));
    exec::BeginFragmentOp::create(builder, name);
    return fragmentCount++;
  }

  void addTask(int32_t fragment, int32_t microBatch) {
    tasks.push_back(builder.getAttr<exec::TaskAttr>(fragment, microBatch,
                                                    /*frames=*/nullptr));
  }

  void addSingleRunFragment(const std::string &name,
                            llvm::function_ref<void()> body) {
    addTask(beginFragment(name), 0);
    body();
  }

  /// Returns the tasks added since the last call.
  ArrayAttr takeTasks() {
    return builder.getArrayAttr(std::exchange(tasks, {}));
  }

  void lowerInitialization() {
    statistics.emitInitialization();
    if (fp8Scales)
      fp8Scales.emitInitialization();
    if (context.sharesWeights)
      return;
    for (BucketLowering &bucket : buckets) {
      auto values = llvm::map_to_vector(
          bucket.getParameters(), [&](nn::ParameterOp parameter) {
            return ops.emitInitialValue(parameter).value;
          });
      exec::InitializeWeightsOp::create(builder, bucket.getOp(), values);
    }
  }

  void lowerPrologue() {
    statistics.beginStep();
    assignments.beginStep();
    if (fp8Scales)
      fp8Scales.beginStep();
    if (!settings.accumulate)
      for (Value bucket : trainedBuckets)
        exec::ZeroGradientsOp::create(builder, bucket);
    // Below stage 3, weights are gathered once for all micro-batches.
    if (settings.microBatches > 1 && settings.zero.stage < 3)
      llvm::for_each(llvm::reverse(buckets),
                     std::mem_fn(&BucketLowering::acquireWeights));
    lowerFragmentOps({Phase::Prologue, 0});
  }

  void lowerEpilogue() {
    if (fp8Scales)
      fp8Status = fp8Scales.reduceMaxima(/*bindsTensor=*/true);
    if (!settings.accumulate)
      return statistics.reduceTotals(trainedBuckets);
    statistics.reduceTotals({});
    commitAssignments(statistics.accumulateTotals());
  }

  void commitAssignments(const Array &succeeded) {
    assignments.commit(
        bucketByParameter,
        fp8Status ? succeeded & reshape(equal(fp8Status,
                                              std::to_underlying(
                                                  program::Fp8Status::InRange)),
                                        {})
                  : succeeded);
  }

  /// A fragment that writes the FP8 scales must not quantize, so those writes
  /// surround the update.
  void lowerUpdate() {
    // The update may follow the gradients of another program.
    if (settings.accumulate)
      builder.clearCache();
    if (fp8Scales)
      addSingleRunFragment("update weight scales", [&] {
        if (settings.accumulate)
          fp8Status = fp8Scales.reduceMaxima(/*bindsTensor=*/false);
        fp8Scales.updateWeightScales(fp8Status);
      });
    Value succeededFlag;
    addSingleRunFragment("update", [&] {
      if (settings.accumulate)
        statistics.reduceAccumulatedTotals(trainedBuckets);
      Array succeeded = statistics.emitOptimizerStep(trainedBuckets, fp8Status);
      if (!settings.accumulate)
        commitAssignments(succeeded);
      if (!fp8Scales)
        return;
      succeededFlag = builder.createLocalBuffer(1, builder.getI1Type());
      builder.writeBuffer(succeeded, succeededFlag);
    });
    if (fp8Scales)
      addSingleRunFragment("update activation scales", [&] {
        fp8Scales.updateActivationScales(builder.readScalar(succeededFlag));
      });
  }

  void lowerMicroBatches() {
    std::map<FragmentId, std::vector<int32_t>> fragmentIndices;
    auto lowerFragment = [&](FragmentId fragmentId) {
      if (!opsByFragment.contains(fragmentId))
        return;
      // With one stage, the forward and backward passes share a fragment, so
      // that their kernels can fuse.
      if (context.stageCount > 1 || fragmentId.phase == Phase::Forward)
        fragmentIndices[fragmentId].resize(ranks.microBatches.end,
                                           beginFragment(fragmentId.getName()));
      lowerFragmentOps(fragmentId);
    };
    auto lowerStages = [&] {
      for (int32_t stage : llvm::seq(context.stageCount)) {
        lowerFragment({Phase::Forward, stage});
        lowerFragment({Phase::SendForward, stage});
      }
      for (int32_t stage : llvm::reverse(llvm::seq(context.stageCount))) {
        lowerFragment({Phase::Backward, stage});
        lowerFragment({Phase::SendBackward, stage});
        // The weight gradients may run after fragments that follow them in the
        // block.
        ops.runInScope([&] { lowerFragment({Phase::BackwardWeight, stage}); });
      }
    };
    for (dist::Interval microBatchRange :
         groupMicroBatchesByShape(source.front(), settings.microBatches)) {
      ranks.microBatches = microBatchRange;
      ops.runInScope(lowerStages);
    }
    ranks.microBatches = {0, 1};
    for (PipelineTask task : context.taskOrder)
      if (auto found = fragmentIndices.find({task.phase, task.stage});
          found != fragmentIndices.end())
        addTask(found->second[task.microBatch], task.microBatch);
  }

  /// Returns the buckets that `op` reads, directly or through its forward op.
  SmallVector<BucketLowering *, 2> getBucketsReadBy(Operation *op) {
    SmallVector<Value> operands(op->getOperands());
    if (auto gradient = nn::GradientOp::dynCast(op))
      llvm::append_range(operands, gradient.getForward()->getOperands());
    SmallVector<BucketLowering *, 2> readBuckets;
    for (Value operand : ArrayRef(operands).drop_front(isa<nn::UpdateOp>(op)))
      if (nn::ParameterOp parameter = getSourceParameter(operand))
        readBuckets.push_back(bucketByParameter.at(parameter));
    return readBuckets;
  }

  static bool isLoweredOnUse(Operation *op) {
    return op->getNumResults() > 0 &&
           isRematerializableSource(op->getResult(0));
  }

  /// Lowers the ops of one fragment. The weights of each bucket are prefetched
  /// when the previous bucket is first read.
  void lowerFragmentOps(FragmentId fragmentId) {
    if (settings.zero.stage == 3) {
      llvm::for_each(buckets, std::mem_fn(&BucketLowering::releaseWeights));
      ops.invalidateWeights();
    }
    // Horizontal fusion depends on the bucket size and changes the order of
    // sums, so deterministic mode disables it.
    const BucketMap noBuckets{};
    std::vector<HorizontalFusionGroup> groups = groupForHorizontalFusion(
        opsByFragment[fragmentId],
        settings.deterministic ? noBuckets : bucketByParameter);
    llvm::MapVector<BucketLowering *, const HorizontalFusionGroup *>
        firstReaders;
    for (const HorizontalFusionGroup &group : groups)
      if (!isLoweredOnUse(group.front()))
        for (BucketLowering *bucket : getBucketsReadBy(group.front()))
          firstReaders.try_emplace(bucket, &group);
    auto *next = firstReaders.begin();
    for (const HorizontalFusionGroup &group : groups) {
      for (; next != firstReaders.end() && next->second == &group; ++next) {
        next->first->acquireWeights();
        // The prologue covers several meshes, whose ranks would disagree on the
        // next bucket.
        if (std::next(next) != firstReaders.end() &&
            fragmentId.phase != Phase::Prologue)
          std::next(next)->first->acquireWeights();
      }
      lowerGroup(group);
    }
  }

  void lowerGroup(const HorizontalFusionGroup &group) {
    Operation *op = group.front();
    if (auto update = dyn_cast<nn::UpdateOp>(op)) {
      auto parameter = update.getWeight().getDefiningOp<nn::ParameterOp>();
      BucketLowering *bucket = bucketByParameter.at(parameter);
      exec::AddGradientOp::create(
          builder, ops.getLocalArray(update.getGradient()).value,
          bucket->getOp(),
          static_cast<int64_t>(bucket->getMemberIndex(parameter)));
    } else if (isa<func::ReturnOp>(op)) {
      lowerResults(op);
    } else if (isa<nn::InputOp>(op)) {
      ops.getLocalArray(op->getResult(0));
    } else if (!isLoweredOnUse(op)) {
      ops.lower(group);
    }
  }

  void lowerResults(Operation *terminator) {
    for (auto [index, value] : llvm::enumerate(terminator->getOperands())) {
      const dist::Layout &layout = dist::getLayout(value);
      Array local = ops.getLocalArray(value);
      auto getSummand = [&] {
        return ranks.keepOnFirstRank(local, *layout.mesh,
                                     layout.getReplicatedAxes());
      };
      StringAttr name = getOutputName(source, index);
      if (StringAttr parameter = getAssignedName(source, index))
        assignments.addValue(parameter, local);
      else if (!name)
        statistics.addLoss(getSummand());
      else if (settings.evaluate)
        ranks.bindTensor(local.value,
                         ranks.getTensorAttr(name.getValue(),
                                             exec::Role::Output,
                                             layout.getGlobalShape()),
                         layout);
      else
        statistics.addOutput(name.getValue(), getSummand());
    }
  }

  func::FuncOp source;
  exec::Builder &builder;
  LoweringContext &context;
  const Settings &settings;
  RankClass ranks;
  StepStatistics statistics;
  Fp8Scales fp8Scales;
  /// Null without FP8.
  Array fp8Status;
  Assignments assignments;
  std::deque<BucketLowering> buckets;
  SmallVector<Value> trainedBuckets;
  BucketMap bucketByParameter;

  OpLowering ops;
  std::map<FragmentId, std::vector<Operation *>> opsByFragment;
  int32_t fragmentCount = 0;
  SmallVector<Attribute> tasks;
};

std::map<StringRef, Shape>
collectOutputShapes(ArrayRef<func::FuncOp> functions) {
  std::map<StringRef, Shape> shapes;
  for (func::FuncOp function : functions)
    for (auto [index, type] : llvm::enumerate(function.getResultTypes()))
      if (StringAttr name = getOutputName(function, index))
        shapes[name] = Shape(cast<ShapedType>(type).getShape());
  return shapes;
}

/// Element i of a vector is the scalar output "name.i".
ArrayAttr getScalarOutputNames(Builder builder,
                               const std::map<StringRef, Shape> &shapes) {
  SmallVector<Attribute> names;
  for (const auto &[name, shape] : shapes)
    for (int64_t index : llvm::seq(llvm::product_of(shape)))
      names.push_back(shape.empty()
                          ? builder.getStringAttr(name)
                          : builder.getStringAttr(name + "." + Twine(index)));
  return builder.getArrayAttr(names);
}

struct LowerToExecPass : impl::LowerToExecPassBase<LowerToExecPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto functions = llvm::to_vector(module.getOps<func::FuncOp>());
    ArrayRef<int32_t> devices = getStageDevices(module);
    auto isPartitioned = [](func::FuncOp function) {
      auto ranks = function->getAttrOfType<DenseI64ArrayAttr>(kRanksAttrName);
      return ranks && !ranks.empty() &&
             llvm::all_of(
                 function.getOps<nn::ParameterOp>(), [](Operation *op) {
                   return op->hasAttrOfType<IntegerAttr>(kBucketAttrName);
                 });
    };
    if (devices.empty() || !llvm::all_of(functions, isPartitioned)) {
      emitError(module.getLoc(), "this pass needs the output of --schedule, "
                                 "--bucket and --partition");
      return signalPassFailure();
    }
    Settings settings = Settings::fromModule(module);
    auto fp8SlotCounts =
        module->getAttrOfType<DenseI64ArrayAttr>(kFp8SlotCountsAttrName);
    LoweringContext context{
        settings,
        getWorldMesh(module),
        static_cast<int32_t>(devices.size()),
        buildPipelineSchedule(settings.pipeline.schedule, devices,
                              static_cast<int32_t>(settings.microBatches)),
        module->hasAttr(kIndexChecksAttrName),
        sharesWeights(module),
        settings.evaluate ? std::map<StringRef, Shape>()
                          : collectOutputShapes(functions),
        fp8SlotCounts ? fp8SlotCounts.asArrayRef() : ArrayRef<int64_t>(),
        {module, settings.getTarget()}};
    if (!context.outputShapes.empty())
      module->setAttr(
          kScalarOutputsAttrName,
          getScalarOutputNames(Builder(module), context.outputShapes));
    for (func::FuncOp function : functions) {
      exec::Builder builder(UnknownLoc::get(&getContext()),
                            settings.getTarget());
      builder.setInsertionPoint(function);
      auto lowered = func::FuncOp::create(builder, function.getName(),
                                          builder.getFunctionType({}, {}));
      lowered->setAttr(kRanksAttrName, function->getAttr(kRanksAttrName));
      builder.setInsertionPointToStart(lowered.addEntryBlock());
      if (failed(runWithDiagnostics(&getContext(), [&] {
            StepLowering(function, builder, context).run();
            return success();
          })))
        return signalPassFailure();
      function.erase();
      eraseDeadOps(lowered.front());
    }
    if (Operation *updateFunctions = module.lookupSymbol(kUpdateFunctionsName))
      updateFunctions->erase();
  }
};

} // namespace
} // namespace meshwright
