#include "planner/search/TensorParallelPlan.h"

#include "dialects/exec/Exec.h"
#include "dialects/nn/ops/Matmul.h"
#include "planner/cost/Arithmetic.h"
#include "planner/search/PairwiseCostSolver.h"
#include "planner/search/Patterns.h"

using namespace mlir;

namespace meshwright::planner {
namespace {

/// The layout of a value on the tensor-parallel axis: the sharded dimension, or
/// one of the negative constants below.
using AxisLayout = int64_t;
constexpr AxisLayout kReplicated = -1, kPartial = -2;
/// Replicated, but used by a sharded op, so that its gradient is partial.
constexpr AxisLayout kReplicatedWithPartialGradient = -3;

/// The cost of an invalid choice, in seconds. It is finite, so that a minimum
/// exists even if the user's rules conflict.
constexpr double kInfeasibleCost = 1e6;

AxisLayout getGradientLayout(AxisLayout layout) {
  return layout == kReplicatedWithPartialGradient ? kPartial
         : layout == kPartial                     ? kReplicated
                                                  : layout;
}

/// The domain of a value's variable is these layouts, then each dimension.
constexpr std::array kUnshardedLayouts{
    kReplicated, kReplicatedWithPartialGradient, kPartial};

AxisLayout decodeLayout(size_t domainIndex) {
  return domainIndex < kUnshardedLayouts.size()
             ? kUnshardedLayouts[domainIndex]
             : static_cast<AxisLayout>(domainIndex - kUnshardedLayouts.size());
}

/// One way to run an op: the layouts that it requires and produces.
struct OpSharding {
  SmallVector<AxisLayout, 3> operandLayouts, resultLayouts;
  /// Whether the ranks divide the op's work, rather than repeat it.
  bool isSharded = false;
};

/// Returns whether `factor` is the outermost shardable factor of `dim`, which
/// is the factor that a plain `shard(d)` placement shards.
bool isLeadingFactor(const nn::ShardingRule &rule,
                     const nn::ShardingRule::Dim &dim, unsigned factor) {
  return *llvm::find_if(dim, [&](unsigned index) {
    return !rule.factors[index].requiresReplication &&
           rule.factors[index].size > 1;
  }) == factor;
}

class TensorParallelSolver {
public:
  TensorParallelSolver(const Model &model, GroupTopology topology,
                       double batchFraction, const Cluster &cluster)
      : model(model), dependencies(*model.step), topology(topology),
        batchFraction(batchFraction), cluster(cluster) {
    for (Operation &op : model.step->without_terminator())
      opShardings[&op] = enumerateShardings(&op);
  }

  /// Minimizes the time plus `secondsPerByte` times the memory per rank.
  void minimizeCost(double secondsPerByte) {
    PairwiseCostSolver solver;
    opVariables.clear();
    valueVariables.clear();
    for (Operation &op : model.step->without_terminator())
      addOpVariable(solver, &op, secondsPerByte);
    for (auto [output, input] : model.layers.loopCarriedValues)
      addResultReshardCost(solver, cast<OpResult>(output), input,
                           getLayerCount(output.getDefiningOp()) - 1);
    solution = solver.findMinimum();
  }

  /// Converts the last solution to rules, omitting those that completion
  /// infers.
  TensorParallelPlan extractPlan(bool includeActivations) const {
    std::map<TensorParallelPlan::ShardDims, std::vector<std::string>>
        namesByShardDims;
    // The sharded values whose layouts the rules so far determine.
    llvm::DenseSet<Value> determinedValues;
    for (Operation &op : model.step->without_terminator()) {
      const OpSharding &sharding = getSelectedSharding(&op);
      bool hasDeterminedOperand =
          llvm::any_of(op.getOpOperands(), [&](OpOperand &operand) {
            return determinedValues.contains(operand.get()) &&
                   sharding.operandLayouts[operand.getOperandNumber()] ==
                       getSelectedLayout(operand.get());
          });
      for (OpResult result : op.getResults()) {
        AxisLayout layout = getSelectedLayout(result);
        if (layout < 0)
          continue;
        if ((hasDeterminedOperand &&
             sharding.resultLayouts[result.getResultNumber()] == layout) ||
            model.getFixedShardDim(result)) {
          determinedValues.insert(result);
        } else if (needsPlaceRule(result, includeActivations)) {
          llvm::append_range(
              namesByShardDims[{model.getBatchDim(result), layout}],
              model.getValueNames(result));
          determinedValues.insert(result);
        }
      }
    }
    TensorParallelPlan plan{.lowerBoundSeconds = computeLowerBoundSeconds()};
    for (const auto &[dims, names] : namesByShardDims)
      plan.patternsByShardDims[dims] =
          createGlobPatterns(names, model.getNamesExcept(names));
    return plan;
  }

  bool areAllWeightMatricesSharded() const {
    return llvm::all_of(model.step->getOps<nn::ParameterOp>(),
                        [&](Value weight) {
                          return dist::getGlobalShape(weight).size() < 2 ||
                                 getSelectedLayout(weight) >= 0;
                        });
  }

private:
  //===--------------------------------------------------------------------===//
  // Shardings of an op
  //===--------------------------------------------------------------------===//

  SmallVector<OpSharding> enumerateShardings(Operation *op) const {
    nn::ShardingRule rule = getShardingRule(op);
    SmallVector<OpSharding> shardings{
        {SmallVector<AxisLayout, 3>(op->getNumOperands(), kReplicated),
         SmallVector<AxisLayout, 3>(op->getNumResults(), kReplicated)}};
    for (unsigned factor : llvm::seq(rule.factors.size()))
      if (std::optional<OpSharding> sharding = shardFactor(op, rule, factor))
        shardings.push_back(*sharding);
    // Completion defers the reduction of a partial sum past a linear op whose
    // result is smaller than its operand.
    if (op->getNumOperands() == 1 && op->getNumResults() == 1 &&
        getSizeInBytes(op->getResult(0)) < getSizeInBytes(op->getOperand(0)) &&
        llvm::any_of(rule.partialPropagationRules, [](const auto &propagation) {
          return propagation.kind == ReductionKind::Sum;
        }))
      shardings.push_back({{kPartial}, {kPartial}});
    return shardings;
  }

  /// Returns the sharding of `op` along `factor`, if the search allows it.
  std::optional<OpSharding> shardFactor(Operation *op,
                                        const nn::ShardingRule &rule,
                                        unsigned factor) const {
    // Uneven shards of a large factor, such as a vocabulary, are nearly
    // balanced.
    constexpr int64_t kMinUnevenShardSize = 64;
    int64_t size = rule.factors[factor].size;
    bool isValid = !rule.factors[factor].requiresReplication && size > 1 &&
                   (size % topology.rankCount == 0 ||
                    size / topology.rankCount >= kMinUnevenShardSize);
    if (!isValid)
      return std::nullopt;
    // Returns `fallback` if no dimension of `value` contains `factor`.
    auto inferLayout = [&](Value value, const nn::ShardingRule::Map &map,
                           AxisLayout fallback) {
      for (auto [dim, factors] : llvm::enumerate(map))
        if (llvm::is_contained(factors, factor)) {
          // The batch dimension is reserved for the data-parallel axis.
          isValid &= isLeadingFactor(rule, factors, factor) &&
                     model.getBatchDim(value) != static_cast<int64_t>(dim);
          return static_cast<AxisLayout>(dim);
        }
      return fallback;
    };
    bool isReduction = rule.factors[factor].reduction.has_value();
    OpSharding sharding{.isSharded = true};
    for (auto [index, operand] : llvm::enumerate(op->getOperands()))
      sharding.operandLayouts.push_back(inferLayout(
          operand, rule.operands[index],
          rule.addend == index ? kReplicated : kReplicatedWithPartialGradient));
    for (auto [result, map] : llvm::zip(op->getResults(), rule.results))
      sharding.resultLayouts.push_back(
          inferLayout(result, map, isReduction ? kPartial : kReplicated));
    return isValid ? std::optional(sharding) : std::nullopt;
  }

  //===--------------------------------------------------------------------===//
  // Costs
  //===--------------------------------------------------------------------===//

  /// Returns the number of layers that `op` represents.
  double getLayerCount(Operation *op) const {
    return static_cast<double>(model.layers.getGroup(op).layers.size());
  }

  /// Returns the size of `value` in one tensor-parallel group, before sharding.
  double getSizeInBytes(Value value) const {
    return toDouble(llvm::product_of(dist::getGlobalShape(value)) *
                    exec::getByteWidth(dist::getScalarType(value))) *
           (model.getBatchDim(value) < 0 ? 1 : batchFraction);
  }

  double getWorkFraction(const OpSharding &sharding) const {
    return sharding.isSharded ? 1 / toDouble(topology.rankCount) : 1;
  }

  /// Returns the time of the GEMMs of `op` in the forward and backward passes.
  double estimateMatmulSeconds(Operation *op) const {
    auto tensorOp = dyn_cast<nn::TensorOp>(op);
    double flopsPerSecond =
        op->hasAttr(nn::kFp8SlotsAttrName) ? cluster.getFp8FlopsPerSecond()
        : exec::isHalf(dist::getScalarType(op->getResult(0)))
            ? cluster.halfFlopsPerSecond
        : model.settings.precision == Strategy::Precision::TF32
            ? cluster.tf32FlopsPerSecond
            : cluster.f32FlopsPerSecond;
    auto floatOperands =
        llvm::filter_to_vector(op->getOperands(), [](Value operand) {
          return dist::getScalarType(operand).isFloat();
        });
    double gemmCount =
        1 + llvm::count_if(ArrayRef(floatOperands).take_front(2),
                           [&](Value operand) {
                             return dependencies.needsGradient(operand);
                           });
    return tensorOp ? gemmCount * tensorOp.getFlops() * batchFraction /
                          flopsPerSecond
                    : 0;
  }

  /// Returns the cost of `op` on one rank if it is not sharded. This is
  /// approximate, because fusion has not run. It assumes that the optimizer
  /// accesses 8 times and stores 4 times the size of a weight, and that half of
  /// all activations are saved for the backward pass.
  double estimateOpCost(Operation *op, double secondsPerByte) const {
    Value result = op->getResult(0);
    if (isa<nn::ParameterOp>(op))
      return getSizeInBytes(result) *
             (8 / cluster.memoryBandwidth + 4 * secondsPerByte);
    if (!dependencies.isActivation(result) ||
        op->hasTrait<OpTrait::DataMovement>() || isAnnotation(op))
      return 0;
    double maxBytes = getSizeInBytes(result);
    for (Value operand : op->getOperands())
      if (dependencies.isActivation(operand))
        maxBytes = std::max(maxBytes, getSizeInBytes(operand));
    return estimateMatmulSeconds(op) + maxBytes / cluster.memoryBandwidth +
           getSizeInBytes(result) * secondsPerByte / 2;
  }

  /// Returns the time of the collective that converts `value` from `source` to
  /// `target`.
  double estimateReshardSeconds(Value value, AxisLayout source,
                                AxisLayout target) const {
    if (source == target || source == kReplicated ||
        source == kReplicatedWithPartialGradient)
      return 0;
    double bytes = getSizeInBytes(value);
    if (source >= 0 && target >= 0)
      bytes /= toDouble(topology.rankCount);
    double seconds = estimateRingSeconds(bytes, topology, cluster);
    // Weight gradients are reduced in buckets, which amortizes the latency.
    if (dependencies.isWeight(value))
      seconds -= estimateRingSeconds(0, topology, cluster);
    return source == kPartial && target < 0 ? 2 * seconds : seconds;
  }

  /// Returns the cost of resharding `value`, and its gradient in the opposite
  /// direction.
  double estimateReshardCost(Value value, AxisLayout source,
                             AxisLayout target) const {
    if (target == kPartial && source != kPartial)
      return kInfeasibleCost;
    // Completion reshards the other operands rather than all-gather a weight.
    if (dependencies.isWeight(value) && source >= 0 && target != source)
      return kInfeasibleCost;
    return estimateReshardSeconds(value, source, target) +
           (dependencies.needsGradient(value)
                ? estimateReshardSeconds(value, getGradientLayout(target),
                                         getGradientLayout(source))
                : 0);
  }

  //===--------------------------------------------------------------------===//
  // Variables: one per op for its sharding, one per value for its layout
  //===--------------------------------------------------------------------===//

  void addOpVariable(PairwiseCostSolver &solver, Operation *op,
                     double secondsPerByte) {
    ArrayRef<OpSharding> shardings = opShardings.at(op);
    double unshardedCost =
        getLayerCount(op) * estimateOpCost(op, secondsPerByte);
    std::vector<double> costs;
    for (const OpSharding &sharding : shardings)
      costs.push_back(unshardedCost * getWorkFraction(sharding));
    size_t variable = opVariables[op] = solver.addVariable(costs);
    for (OpOperand &operand : op->getOpOperands())
      solver.addPairwiseCost(
          valueVariables.at(operand.get()), variable,
          [&](size_t layoutIndex, size_t shardingIndex) {
            return getLayerCount(op) *
                   estimateReshardCost(
                       operand.get(), decodeLayout(layoutIndex),
                       shardings[shardingIndex]
                           .operandLayouts[operand.getOperandNumber()]);
          });
    for (OpResult result : op->getResults())
      addValueVariable(solver, result);
  }

  void addValueVariable(PairwiseCostSolver &solver, OpResult value) {
    std::vector<double> costs(dist::getGlobalShape(value).size() +
                              kUnshardedLayouts.size());
    std::optional<int64_t> fixedDim = model.getFixedShardDim(value);
    for (auto [index, cost] : llvm::enumerate(costs)) {
      AxisLayout layout = decodeLayout(index);
      bool isProducible =
          layout < 0 ||
          llvm::any_of(
              opShardings.at(value.getOwner()),
              [&](const OpSharding &sharding) {
                return sharding.resultLayouts[value.getResultNumber()] ==
                       layout;
              });
      if (fixedDim ? std::max(layout, kReplicated) != *fixedDim : !isProducible)
        cost = kInfeasibleCost;
    }
    valueVariables[value] = solver.addVariable(costs);
    double reshardCount = 1;
    for (Operation *user : value.getUsers())
      reshardCount =
          std::max(reshardCount, std::min(getLayerCount(user),
                                          getLayerCount(value.getOwner())));
    addResultReshardCost(solver, value, value, reshardCount);
  }

  /// Adds the cost of converting `result`, `reshardCount` times, from the
  /// layout that its op produces to the layout that is selected for `target`.
  void addResultReshardCost(PairwiseCostSolver &solver, OpResult result,
                            Value target, double reshardCount) {
    ArrayRef<OpSharding> shardings = opShardings.at(result.getOwner());
    solver.addPairwiseCost(
        opVariables.at(result.getOwner()), valueVariables.at(target),
        [&](size_t shardingIndex, size_t layoutIndex) {
          return reshardCount *
                 estimateReshardCost(
                     result,
                     shardings[shardingIndex]
                         .resultLayouts[result.getResultNumber()],
                     decodeLayout(layoutIndex));
        });
  }

  //===--------------------------------------------------------------------===//
  // Solution
  //===--------------------------------------------------------------------===//

  const OpSharding &getSelectedSharding(Operation *op) const {
    return opShardings.at(op)[solution[opVariables.at(op)]];
  }
  AxisLayout getSelectedLayout(Value value) const {
    return decodeLayout(solution[valueVariables.at(value)]);
  }

  /// A 1-D parameter, such as a bias, needs no rule: completion infers its
  /// layout from its user.
  bool needsPlaceRule(Value value, bool includeActivations) const {
    if (model.getValueNames(value).empty())
      return false;
    return value.getDefiningOp<nn::ParameterOp>()
               ? dist::getGlobalShape(value).size() > 1
               : includeActivations && dependencies.isActivation(value);
  }

  /// Sums the GEMMs, half of the memory-bound work, and the bandwidth term of
  /// the forward collectives, which never overlap with compute.
  double computeLowerBoundSeconds() const {
    double seconds = 0, latency = estimateRingSeconds(0, topology, cluster);
    auto getTransferSeconds = [&](Value value, AxisLayout source,
                                  AxisLayout target) {
      return std::max(0.0, estimateReshardSeconds(value, source, target) -
                               2 * latency);
    };
    for (Operation &op : model.step->without_terminator()) {
      if (!dependencies.isActivation(op.getResult(0)))
        continue;
      const OpSharding &sharding = getSelectedSharding(&op);
      double opSeconds = (estimateMatmulSeconds(&op) + estimateOpCost(&op, 0)) /
                         2 * getWorkFraction(sharding);
      for (auto [operand, layout] :
           llvm::zip(op.getOperands(), sharding.operandLayouts))
        opSeconds +=
            getTransferSeconds(operand, getSelectedLayout(operand), layout);
      for (auto [result, layout] :
           llvm::zip(op.getResults(), sharding.resultLayouts))
        opSeconds +=
            getTransferSeconds(result, layout, getSelectedLayout(result));
      seconds += getLayerCount(&op) * opSeconds;
    }
    return seconds / batchFraction;
  }

  const Model &model;
  ValueDependencyAnalysis dependencies;
  GroupTopology topology;
  double batchFraction;
  const Cluster &cluster;
  llvm::DenseMap<Operation *, SmallVector<OpSharding>> opShardings;
  llvm::DenseMap<Operation *, size_t> opVariables;
  llvm::DenseMap<Value, size_t> valueVariables;
  PairwiseCostSolver::Assignment solution;
};

} // namespace

std::vector<TensorParallelPlan>
findTensorParallelPlans(const Model &model, GroupTopology topology,
                        double batchFraction, const Cluster &cluster) {
  TensorParallelSolver solver(model, topology, batchFraction, cluster);
  std::vector<TensorParallelPlan> plans;
  auto addPlansFromSolution = [&] {
    for (bool includeActivations : {false, true})
      if (TensorParallelPlan plan = solver.extractPlan(includeActivations);
          llvm::none_of(plans, [&](const TensorParallelPlan &other) {
            return other.patternsByShardDims == plan.patternsByShardDims;
          }))
        plans.push_back(std::move(plan));
  };
  solver.minimizeCost(/*secondsPerByte=*/0);
  if (topology.rankCount == 1)
    return {
        {.lowerBoundSeconds = solver.extractPlan(/*includeActivations=*/false)
                                  .lowerBoundSeconds}};
  addPlansFromSolution();
  // If storing a byte costs as much as 30 memory accesses, it costs more than
  // sending the byte. Small models need a higher penalty to offset the latency.
  for (double accessCount : {3e1, 3e3, 3e5}) {
    solver.minimizeCost(accessCount / cluster.memoryBandwidth);
    if (solver.areAllWeightMatricesSharded())
      break;
  }
  addPlansFromSolution();
  return plans;
}

} // namespace meshwright::planner
