// Gives each bucket its buffers and collectives, for the strategy's ZeRO stage.

#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/optimizer/BucketStorage.h"
#include "passes/optimizer/StepRewriter.h"
#include "llvm/ADT/TypeSwitch.h"

#include <deque>

using namespace mlir;

namespace meshwright {
#define GEN_PASS_DEF_ZEROPASS
#include "passes/Passes.h.inc"

namespace {

/// Returns a bound on the number of blocks of `BucketOp::kAlignment` in all
/// gradients, which is the same for every bucket size and ZeRO stage.
int64_t getMaxGradientBlockCount(ModuleOp module) {
  int64_t rankCount = countRanks(module), blockCount = 0;
  llvm::DenseSet<Attribute> seenLabels;
  for (auto function : module.getOps<func::FuncOp>())
    for (auto bucket : function.getOps<exec::BucketOp>())
      for (auto member :
           bucket.getMembers().getAsRange<exec::BucketMemberAttr>())
        if (seenLabels.insert(member.getLabel()).second)
          blockCount +=
              llvm::product_of(member.getLayout().getValue().getGlobalShape()) /
                  exec::BucketOp::kAlignment +
              rankCount;
  return blockCount;
}

/// Sums `terms` over `group` with a result that does not depend on their order
/// or distribution. Each term becomes a fixed-point fraction of the largest,
/// with as many bits as a sum of `maxTermCount` terms allows.
Array sumReproducibly(const Array &terms, int64_t maxTermCount,
                      const ProcessGroup &group) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  exec::Builder &builder = *terms.builder;
  double unit = std::ldexp(
      1, 62 - static_cast<int>(llvm::Log2_64_Ceil(maxTermCount + 1)));
  Array withoutNan = select(terms <= kMaxFloat, terms, kInfinity);
  Array maxTerm =
      group.allReduce(maximum(reduce(withoutNan, 0, ReductionKind::Max), 1e-30),
                      ReductionKind::Max);
  Array fractions = convert(terms / maxTerm * unit, builder.getI64Type());
  Array total =
      convert(group.allReduce(sum(fractions, 0)), builder.getF32Type());
  return select(maxTerm <= kMaxFloat, total * (1 / unit) * maxTerm, kInfinity);
}

/// Returns the elements that `indexMap` accesses, extended to the boundaries of
/// the members of `bucket` that it starts and ends in.
dist::Interval getEnclosingMemberRange(exec::BucketOp bucket,
                                       const exec::StridedIndexMap &indexMap) {
  dist::Interval range{indexMap.offset, indexMap.offset + indexMap.getSpan()};
  for (auto member : bucket.getMembers().getAsRange<exec::BucketMemberAttr>())
    if (int64_t end = member.getOffset() + member.getSize();
        member.getOffset() < range.end && range.begin < end)
      range = {std::min(range.begin, member.getOffset()),
               std::max(range.end, end)};
  return range;
}

class ZeroRewriter {
public:
  ZeroRewriter(StepRewriter &rewriter, SymbolTable &symbols,
               int64_t maxBlockCount)
      : rewriter(rewriter), builder(rewriter.builder), symbols(symbols),
        maxBlockCount(maxBlockCount) {}

  LogicalResult run() {
    for (Operation &op :
         llvm::make_early_inc_range(rewriter.function.front())) {
      builder.setInsertionPoint(&op);
      builder.setLoc(op.getLoc());
      if (!rewriteWeightUses(&op) && failed(rewriteOp(&op)))
        return failure();
    }
    for (Operation *op : llvm::reverse(replacedOps))
      op->erase();
    return success();
  }

private:
  /// The replacement of a result of `exec.read_weights`.
  struct GatheredWeights {
    exec::BucketOp bucket;
    /// May be longer than the result, and of the other result's type.
    Array weights;
  };

  LogicalResult rewriteOp(Operation *op) {
    auto replace = [&] {
      replacedOps.push_back(op);
      return success();
    };
    return llvm::TypeSwitch<Operation *, LogicalResult>(op)
        .Case([&](exec::BeginFragmentOp) {
          // A fragment may run without those before it in the block.
          builder.clearCache();
          return success();
        })
        .Case([&](exec::BucketOp bucket) {
          return failed(createStorage(bucket)) ? failure() : replace();
        })
        .Case([&](exec::InitializeWeightsOp initialize) {
          storages.at(initialize.getBucket())
              ->initializeWeights(initialize.getValues());
          return replace();
        })
        .Case([&](exec::RefreshWeightsOp refresh) {
          storages.at(refresh.getBucket())->refreshComputeWeights();
          return replace();
        })
        .Case([&](exec::ReadWeightsOp read) {
          Array weights = storages.at(read.getBucket())->allGatherWeights();
          for (Value result : read.getResults())
            gatheredWeights[result] = {
                read.getBucket().getDefiningOp<exec::BucketOp>(), weights};
          return replace();
        })
        .Case([&](exec::AssignWeightOp assign) {
          storages.at(assign.getBucket())
              ->assignWeight(assign.getMember(),
                             builder.wrapTensor(assign.getValue()),
                             rewriter.wrapScalar(assign.getCondition()));
          return replace();
        })
        .Case([&](exec::ZeroGradientsOp zero) {
          storages.at(zero.getBucket())->zeroGradients();
          return replace();
        })
        .Case([&](exec::AddGradientOp add) -> LogicalResult {
          BucketStorage *storage = storages.at(add.getBucket());
          if (storage->hasPendingGradient(add.getMember()))
            return add.emitOpError()
                   << "adds a second gradient to member " << add.getMember()
                   << " before the other members have one";
          storage->addGradient(add.getMember(),
                               builder.wrapTensor(add.getGradient()));
          return replace();
        })
        .Case([&](exec::ReduceTotalsOp reduce) {
          return failed(lowerTotals(reduce)) ? failure() : replace();
        })
        .Case([&](exec::OptimizerStepOp step) {
          builder.setInsertionPointToEnd(step.getBody());
          for (Value bucket : step.getBuckets()) {
            if (failed(verifyHasGradient(step, bucket)))
              return failure();
            storages.at(bucket)->emitUpdate();
          }
          step.getBucketsMutable().clear();
          return success();
        })
        .Default([](Operation *) { return success(); });
  }

  LogicalResult createStorage(exec::BucketOp bucket) {
    SmallVector<FlatSymbolRefAttr> names;
    if (ArrayAttr memberRules = bucket.getMemberRulesAttr())
      llvm::append_range(names, memberRules.getAsRange<FlatSymbolRefAttr>());
    else if (bucket.getRule())
      names.push_back(bucket.getRuleAttr());
    SmallVector<exec::UpdateRuleOp> rules;
    for (FlatSymbolRefAttr name : names) {
      auto rule = symbols.lookup<exec::UpdateRuleOp>(name.getAttr());
      if (!rule)
        return bucket.emitOpError() << "refers to " << name
                                    << ", which is not an 'exec.update_rule'";
      if (rule.getStateShapes().has_value() !=
          bucket.getMemberRules().has_value())
        return bucket.emitOpError()
               << "refers to " << name
               << "; expected per-tensor rules in memberRules, and only there";
      rules.push_back(rule);
    }
    storages[bucket] = &ownedStorages.emplace_back(
        bucket, rules, rewriter.ranks, rewriter.settings);
    return success();
  }

  /// Replaces the operands of `op` that are results of `exec.read_weights`.
  /// Returns whether `op` is a view, which is then replaced as a whole.
  bool rewriteWeightUses(Operation *op) {
    for (OpOperand &operand : op->getOpOperands()) {
      auto found = gatheredWeights.find(operand.get());
      if (found == gatheredWeights.end())
        continue;
      Type type = exec::getScalarType(operand.get());
      Array weights = found->second.weights;
      if (weights.getElementType() != type)
        if (Array master =
                storages.at(found->second.bucket)->readUnshardedMasterWeights())
          weights = master;
      auto convertRange = [&](dist::Interval range) {
        return convert(
            view(weights,
                 exec::StridedIndexMap::getDense(range.size(), range.begin),
                 range.size()),
            type);
      };
      auto oldView = dyn_cast<exec::ViewOp>(op);
      if (!oldView) {
        operand.set(
            convertRange({0, exec::getElementCount(operand.get())}).value);
        continue;
      }
      exec::StridedIndexMap indexMap = getIndexMap(oldView.getBufferAccess());
      exec::RankDependentIntAttr shift = oldView.getBufferAccess().getShift();
      // Whole members are converted, so that all views of one share the result.
      if (weights.getElementType() != type) {
        dist::Interval range =
            shift ? dist::Interval{0, exec::getElementCount(operand.get())}
                  : getEnclosingMemberRange(found->second.bucket, indexMap);
        weights = convertRange(range);
        indexMap.offset -= range.begin;
      }
      oldView.getResult().replaceAllUsesWith(
          view(weights, indexMap, exec::getElementCount(oldView),
               shift ? shift.getValue() : exec::RankDependentInt{})
              .value);
      replacedOps.push_back(op);
      return true;
    }
    return false;
  }

  LogicalResult verifyHasGradient(Operation *user, Value bucket) {
    if (storages.at(bucket)->getBlockSquares())
      return success();
    return user->emitOpError()
           << "uses bucket "
           << bucket.getDefiningOp<exec::BucketOp>().getIndex()
           << " before all its members have gradients";
  }

  LogicalResult lowerTotals(exec::ReduceTotalsOp op) {
    SmallVector<Array> parts{
        builder.createConstant(0, builder.getF32Type(), 0)};
    for (Value bucket : op.getBuckets()) {
      storages.at(bucket)->finishGradients();
      if (failed(verifyHasGradient(op, bucket)))
        return failure();
      parts.push_back(storages.at(bucket)->getBlockSquares());
    }
    Array squares = exec::concat(parts, 0),
          loss = builder.wrapTensor(op.getLocalLoss());
    ProcessGroup world = getWorldGroup(rewriter.ranks, rewriter.world);
    Array totals =
        rewriter.settings.deterministic
            ? exec::concat({world.allReduce(loss),
                            sumReproducibly(squares, maxBlockCount, world)},
                           0)
            : world.allReduce(exec::concat({loss, sum(squares, 0)}, 0));
    op.getResult().replaceAllUsesWith(totals.value);
    return success();
  }

  StepRewriter &rewriter;
  exec::Builder &builder;
  SymbolTable &symbols;
  int64_t maxBlockCount;
  std::deque<BucketStorage> ownedStorages;
  llvm::DenseMap<Value, BucketStorage *> storages;
  llvm::DenseMap<Value, GatheredWeights> gatheredWeights;
  /// In block order, to be erased at the end.
  SmallVector<Operation *> replacedOps;
};

struct ZeroPass : impl::ZeroPassBase<ZeroPass> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    int64_t maxBlockCount = getMaxGradientBlockCount(getOperation());
    if (failed(rewriteSteps(getOperation(), [&](StepRewriter &rewriter) {
          return ZeroRewriter(rewriter, symbols, maxBlockCount).run();
        })))
      signalPassFailure();
  }
};

} // namespace
} // namespace meshwright
