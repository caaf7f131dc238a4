// `--select-fp8`: chooses the linear layers that compute in FP8, and assigns a
// scale slot to each of their operands.
//
// The choice depends on neither the plan nor the batch shape, so all programs
// of a model share their scales. Layers with the same input share their slots,
// so that they can become one GEMM.

#include "dialects/nn/ops/Matmul.h"
#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/import/StepResults.h"
#include "passes/precision/Fp8.h"
#include "passes/strategy/Settings.h"

#include "llvm/ADT/IntEqClasses.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"

#include <format>

using namespace mlir;

namespace meshwright {
#define GEN_PASS_DEF_SELECTFP8PASS
#include "passes/Passes.h.inc"

namespace {

/// Returns the value of which `value` is a cast or an annotation, or with
/// `includesViews` also a transpose or a reshape.
Value findSource(Value value, bool includesViews) {
  while (true) {
    Operation *op = value.getDefiningOp();
    if (!isa<nn::CastOp>(op) && !isAnnotation(op) &&
        !(includesViews && isa<nn::TransposeOp, nn::ReshapeOp>(op)))
      return value;
    value = op->getOperand(0);
  }
}

/// A linear layer, which is identified by its weight operand.
struct Layer {
  Operation *getOp() const { return weight->getOwner(); }
  bool isInExperts() const { return isa<nn::ExpertsOp>(getOp()); }
  /// Returns null if the weight is computed.
  nn::ParameterOp getParameter() const {
    return findSource(weight->get(), /*includesViews=*/true)
        .getDefiningOp<nn::ParameterOp>();
  }

  void setSlots(ArrayRef<int64_t> slots) const {
    auto experts = dyn_cast<nn::ExpertsOp>(getOp());
    SmallVector<int64_t> allSlots(slots);
    if (experts) {
      allSlots.assign(2 * nn::Fp8Result, -1);
      llvm::copy(experts.getFp8Slots().value_or(ArrayRef<int64_t>()),
                 allSlots.begin());
      llvm::copy(slots,
                 allSlots.begin() +
                     (weight == &experts.getDownMutable() ? nn::Fp8Result : 0));
    }
    getOp()->setAttr(nn::kFp8SlotsAttrName,
                     DenseI64ArrayAttr::get(getOp()->getContext(), allSlots));
  }

  OpOperand *weight;
};

SmallVector<Layer, 2> getLayers(Operation &op) {
  if (auto experts = dyn_cast<nn::ExpertsOp>(op))
    return {{&experts.getUpMutable()}, {&experts.getDownMutable()}};
  if (isa<nn::LinearOp, nn::AdaptedLinearOp>(op))
    return {{&op.getOpOperand(1)}};
  return {};
}

/// Layers that share their input, and whose weights are all trained or frozen.
/// A layer of experts is a group by itself.
using LayerGroup = SmallVector<Layer, 3>;

/// Adds the ops from which activation ops compute `value` to `sources`.
void collectActivationSources(Value value,
                              llvm::SmallPtrSetImpl<Operation *> &visited,
                              SmallVectorImpl<Operation *> &sources) {
  Operation *op = stripAnnotations(value).getDefiningOp();
  if (isa<nn::ConstantOp>(op) || !visited.insert(op).second)
    return;
  if (!isActivationOp(op))
    return sources.push_back(op);
  for (Value operand : op->getOperands())
    collectActivationSources(operand, visited, sources);
}

/// Returns the indices of the groups whose results pass through an activation
/// function to another group, as in an MLP.
llvm::SetVector<int64_t> findActivatedGroups(ArrayRef<LayerGroup> groups) {
  llvm::DenseMap<Operation *, int64_t> groupByLayer;
  for (auto [index, group] : llvm::enumerate(groups))
    for (Layer layer : group)
      if (!layer.isInExperts())
        groupByLayer[layer.getOp()] = static_cast<int64_t>(index);
  llvm::SetVector<int64_t> indices;
  for (const LayerGroup &group : groups) {
    llvm::SmallPtrSet<Operation *, 16> visited;
    SmallVector<Operation *> sources;
    collectActivationSources(group.front().getOp()->getOperand(0), visited,
                             sources);
    auto sourceGroups = llvm::map_range(
        sources, [&](Operation *op) { return groupByLayer.lookup_or(op, -1); });
    if (!sources.empty() && llvm::all_equal(sourceGroups) &&
        *sourceGroups.begin() >= 0)
      indices.insert(*sourceGroups.begin());
  }
  return indices;
}

/// Returns the ops whose results reach a linear layer.
llvm::DenseSet<Operation *> findLayerAncestors(Block &step) {
  llvm::DenseSet<Operation *> ancestors;
  for (Operation &op : llvm::reverse(step))
    if (!getLayers(op).empty() || ancestors.contains(&op))
      for (Value operand : op.getOperands())
        ancestors.insert(operand.getDefiningOp());
  return ancestors;
}

class Fp8Selector {
public:
  Fp8Selector(Block &step, const Settings &settings)
      : step(step), settings(settings), dependencies(step),
        builder(step.getParentOp()) {
    auto function = cast<func::FuncOp>(step.getParentOp());
    for (unsigned index : llvm::seq(function.getNumResults()))
      assignedNames.insert(getAssignedName(function, index));
  }

  void run(ModuleOp module) {
    auto names = llvm::map_to_vector(
        step.getOps<nn::ParameterOp>(),
        [](nn::ParameterOp parameter) { return parameter.getLabel().str(); });
    for (const Glob &glob : settings.fp8.exclude)
      glob.requireMatch(names, "parameter");
    std::vector<LayerGroup> groups = findCandidates();
    std::erase_if(groups, [&](const LayerGroup &group) {
      std::string reason = checkWidth(group);
      for (Layer layer : group)
        recordDecision(layer, reason);
      return !reason.empty();
    });
    module->setAttr(kFp8DecisionsAttrName,
                    decisions.getDictionary(module.getContext()));
    if (!groups.empty())
      module->setAttr(kFp8SlotCountsAttrName,
                      builder.getDenseI64ArrayAttr(assignSlots(groups)));
  }

private:
  void recordDecision(Layer layer, StringRef reason) {
    Location location = layer.getOp()->getLoc();
    nn::ParameterOp weight = layer.getParameter();
    std::string name =
        weight ? weight.getLabel().str() : getScopeName(location).str();
    decisions.set(name.empty() ? "nn.linear " + formatSourceLocation(location)
                               : name,
                  builder.getStringAttr(reason));
  }

  /// Returns the reason why `layer` cannot compute in FP8, or "".
  StringRef checkLayer(Layer layer) const {
    nn::ParameterOp weight = layer.getParameter();
    if (!dist::getScalarType(layer.getOp()->getResult(0)).isBF16())
      return "it keeps its precision";
    if (!weight || assignedNames.contains(weight.getLabelAttr()) ||
        settings.isConstant(weight.getLabel()))
      return "its weight is not a parameter";
    if (!dependencies.dependsOnInput(layer.getOp()->getOperand(0)))
      return "its input does not depend on the batch";
    if (llvm::any_of(settings.fp8.exclude, [&](const Glob &glob) {
          return glob.matches(weight.getLabel());
        }))
      return "fp8.exclude matches it";
    return "";
  }

  std::vector<LayerGroup> findCandidates() {
    llvm::MapVector<std::pair<const void *, int>, LayerGroup> groups;
    for (Operation &op : step)
      for (Layer layer : getLayers(op)) {
        if (StringRef reason = checkLayer(layer); !reason.empty()) {
          recordDecision(layer, reason);
          continue;
        }
        const void *input =
            layer.isInExperts()
                ? layer.weight
                : findSource(op.getOperand(0), /*includesViews=*/false)
                      .getAsOpaquePointer();
        groups[{input, layer.getParameter().getFrozen()}].push_back(layer);
      }
    auto layers = llvm::make_second_range(groups);
    return {layers.begin(), layers.end()};
  }

  /// FP8 saves time in proportion to `in * out`, and quantizing costs time in
  /// proportion to `in + out`, so their harmonic mean decides.
  std::string checkWidth(const LayerGroup &group) const {
    int64_t inputWidth =
                dist::getGlobalShape(group.front().weight->get()).back(),
            outputWidth = 0;
    for (Layer layer : group)
      outputWidth += dist::getGlobalShape(layer.weight->get()).end()[-2];
    int64_t width = 2 * inputWidth * outputWidth / (inputWidth + outputWidth);
    return width >= settings.fp8.minWidth
               ? ""
               : std::format("its width of {} is below fp8.min_width ({})",
                             width, settings.fp8.minWidth);
  }

  /// Returns the number of slots of each kind. Groups that share a parameter
  /// share its slot.
  std::array<int64_t, kFp8SlotKindCount>
  assignSlots(std::vector<LayerGroup> &groups) {
    auto isTrained = [](const LayerGroup &group) {
      return !group.front().getParameter().getFrozen();
    };
    int64_t groupCount = std::ssize(groups),
            trainedGroupCount =
                std::ranges::stable_partition(groups, isTrained).begin() -
                groups.begin();
    llvm::IntEqClasses weightSlots(groupCount);
    llvm::DenseMap<Operation *, size_t> groupByParameter;
    for (auto [index, group] : llvm::enumerate(groups))
      for (Layer layer : group)
        weightSlots.join(
            index, groupByParameter.try_emplace(layer.getParameter(), index)
                       .first->second);
    weightSlots.compress();
    llvm::SetVector<int64_t> activatedGroups = findActivatedGroups(groups);
    int64_t activationCount = groupCount + std::ssize(activatedGroups),
            nextResultSlot = groupCount;
    llvm::DenseSet<Operation *> ancestors = findLayerAncestors(step);
    auto isHidden = [&](const LayerGroup &group) {
      return llvm::all_of(group, [&](Layer layer) {
        return layer.isInExperts() || ancestors.contains(layer.getOp());
      });
    };
    int64_t hiddenCount = llvm::count_if(groups, isHidden),
            nextHiddenSlot = activationCount,
            nextOutputSlot = activationCount + hiddenCount;
    for (int64_t index : llvm::seq(groupCount)) {
      SmallVector<int64_t> slots{
          index, activationCount + groupCount + weightSlots[index],
          isHidden(groups[index]) ? nextHiddenSlot++ : nextOutputSlot++};
      if (activatedGroups.contains(index))
        slots.push_back(nextResultSlot++);
      for (Layer layer : groups[index])
        layer.setSlots(slots);
    }
    int64_t weightCount = weightSlots.getNumClasses(),
            trainedCount = trainedGroupCount < groupCount
                               ? weightSlots[trainedGroupCount]
                               : weightCount;
    return {activationCount, hiddenCount, groupCount - hiddenCount,
            trainedCount, weightCount - trainedCount};
  }

  Block &step;
  const Settings &settings;
  ValueDependencyAnalysis dependencies;
  Builder builder;
  llvm::DenseSet<StringAttr> assignedNames;
  NamedAttrList decisions;
};

struct SelectFp8Pass : impl::SelectFp8PassBase<SelectFp8Pass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    Block *step = getStepBody(module, /*completed=*/false);
    if (!step)
      return signalPassFailure();
    for (Operation &op : *step)
      if (op.hasAttr(nn::kFp8SlotsAttrName)) {
        op.emitOpError("has fp8_slots, which only the compiler may set; use "
                       "the precision \"fp8\"");
        return signalPassFailure();
      }
    module->removeAttr(kFp8SlotCountsAttrName);
    Settings settings = Settings::fromModule(module);
    if (settings.usesFp8() && failed(runWithDiagnostics(&getContext(), [&] {
          Fp8Selector(*step, settings).run(module);
          return success();
        })))
      signalPassFailure();
  }
};

} // namespace
} // namespace meshwright
