// Builds the "meshes", "tensors" and "gathered" entries of the report.
//
// Sharding completion does not record which annotation caused a placement, so
// causes are reconstructed afterwards: each annotation is propagated along the
// def-use chains of values whose layouts use the same mesh axis.

#include "dialects/comm/Comm.h"
#include "dialects/exec/Exec.h"
#include "passes/analysis/StepFunction.h"
#include "passes/precision/Fp8.h"
#include "passes/strategy/Settings.h"
#include "planner/explain/Report.h"

#include "llvm/Support/FormatVariadic.h"

#include <format>

using namespace mlir;
using namespace meshwright::dist;

namespace meshwright::planner {
namespace {

/// Maps a value and a mesh axis to the index of the annotation that caused the
/// value's placement on that axis. Axes are identified by name, so that a cause
/// can propagate to another mesh.
class PlacementCauses {
public:
  /// Has no effect if `value` is replicated on `axis` or already has a cause.
  void addCause(Value value, Axis axis, size_t annotationIndex) {
    if (axis < getDeviceMesh(value).getNumAxes() &&
        getLayout(value).usesAxis(axis))
      causes.try_emplace({value, getDeviceMesh(value).getDisplayName(axis)},
                         annotationIndex);
  }

  /// Alternates forward and backward sweeps, in the same order as completion.
  void propagateToFixedPoint(Block &step) {
    for (size_t previousSize = 0;
         std::exchange(previousSize, causes.size()) != causes.size();) {
      for (Operation &op : step)
        propagateCauses(op.getOperands(), op.getResults());
      for (Operation &op : llvm::reverse(step)) {
        propagateCauses(op.getResults(), op.getOperands());
        propagateCauses(op.getOperands(), op.getOperands());
      }
    }
  }

  std::optional<size_t> findCause(Value value, StringRef axisName) const {
    auto entry = causes.find({value, axisName});
    return entry == causes.end() ? std::nullopt : std::optional(entry->second);
  }

private:
  void propagateCauses(ValueRange sources, ValueRange targets) {
    for (Value target : targets)
      for (auto [axis, axisName] :
           llvm::enumerate(getDeviceMesh(target).getAxisNames()))
        for (Value source : sources)
          if (std::optional<size_t> cause = findCause(source, axisName))
            addCause(target, static_cast<Axis>(axis), *cause);
  }

  llvm::DenseMap<std::pair<Value, StringRef>, size_t> causes;
};

std::string getDisplayName(Operation *op) {
  if (auto label = op->getAttrOfType<StringAttr>("label"))
    return label.str();
  StringRef scope = getScopeName(op->getLoc());
  auto name = op->getAttrOfType<StringAttr>(nn::kNameAttrName);
  return !name           ? scope.str()
         : scope.empty() ? name.str()
                         : (scope + "." + name.getValue()).str();
}

/// Names the "place" rule of `strategy` that created `annotation`, or else the
/// annotation's location in the model.
std::string describeAnnotation(Operation *annotation,
                               const Strategy &strategy) {
  if (auto name = annotation->getAttrOfType<StringAttr>(nn::kNameAttrName))
    for (size_t index : llvm::reverse(llvm::seq(strategy.placeRules.size())))
      if (strategy.placeRules[index].match.matches(name))
        return std::format("place[{}] on {}", index, name.str());
  return std::format("{} at {}", annotation->getName().getStringRef().str(),
                     formatSourceLocation(annotation->getLoc()));
}

int64_t getMaxShardBytes(Value value) {
  return getLayout(value).getMaxShardElementCount() *
         exec::getByteWidth(getScalarType(value));
}

Json createTensorRow(Value value, const std::string &name) {
  Operation *op = value.getDefiningOp();
  Json placements = Json::array();
  for (const Placement &placement : toPlacements(getLayout(value)))
    placements.push_back(toString(placement));
  return {{"name", name},
          {"op", op->getName().getStringRef().str()},
          {"source", formatSourceLocation(op->getLoc())},
          {"shape", ArrayRef(getGlobalShape(value)).vec()},
          {"type", llvm::formatv("{0}", getScalarType(value)).str()},
          {"mesh", getDeviceMesh(value).getName()},
          {"placements", placements},
          {"local_bytes", getMaxShardBytes(value)}};
}

} // namespace

std::vector<PassObserver> TensorReport::createObservers() {
  return {
      {"mix-precision", [this](ModuleOp module) { recordAnnotations(module); }},
      {"select-fp8", [this](ModuleOp module) { recordFp8Layers(module); }},
      {"complete", [this](ModuleOp module) { recordLayouts(module); }},
      {"complete",
       [this](ModuleOp module) { experts = describeExperts(module); }},
      {"reshard", [this](ModuleOp module) { recordAllGathers(module); }}};
}

void TensorReport::recordAnnotations(ModuleOp module) {
  Settings settings = Settings::fromModule(module);
  for (Operation &op : *getStepBody(module, /*completed=*/false)) {
    if (!isAnnotation(&op))
      continue;
    Value value = stripAnnotations(op.getOperand(0));
    Annotation &annotation = annotations.emplace_back(
        Annotation{value, op.getLoc(), describeAnnotation(&op, settings)});
    for (auto [axis, placement] : llvm::enumerate(
             toPlacements(op.getAttrOfType<ArrayAttr>("placements"))))
      if (placement.kind != Placement::Kind::Replicate)
        annotation.axes.push_back(static_cast<Axis>(axis));
    if (auto name = op.getAttrOfType<StringAttr>(nn::kNameAttrName))
      valueNames[value] = name.str();
  }
}

void TensorReport::recordFp8Layers(ModuleOp module) {
  if (auto decisions =
          module->getAttrOfType<DictionaryAttr>(kFp8DecisionsAttrName))
    for (NamedAttribute decision : decisions) {
      std::string reason = cast<StringAttr>(decision.getValue()).str();
      fp8Layers.push_back({{"name", decision.getName().str()},
                           {"fp8", reason.empty()},
                           {"reason", reason}});
    }
}

void TensorReport::recordLayouts(ModuleOp module) {
  for (auto op : module.getOps<MeshOp>()) {
    const Mesh &mesh = op.getMesh().getValue();
    meshes.push_back({{"name", mesh.getName()},
                      {"axes", mesh.getAxisNames().vec()},
                      {"shape", mesh.getShape().vec()},
                      {"first_rank", mesh.getRanks().front()}});
  }
  Block &step = *getStepBody(module);
  llvm::DenseMap<Value, SmallVector<size_t, 1>> annotationsByValue;
  for (auto [index, annotation] : llvm::enumerate(annotations))
    annotationsByValue[annotation.value].push_back(index);
  // An annotation applies to its operand, or to the `dist.convert` that
  // completion replaced it with, which has the annotation's location.
  PlacementCauses causes;
  llvm::DenseMap<Value, size_t> directAnnotations;
  for (Operation &op : step)
    for (Value result : op.getResults()) {
      Value source = result;
      while (source.getDefiningOp<ConvertOp>())
        source = source.getDefiningOp()->getOperand(0);
      for (size_t index : annotationsByValue.lookup(source)) {
        if (annotations[index].location != op.getLoc() && source != result)
          continue;
        if (annotations[index].location == op.getLoc() ||
            op.getNumOperands() == 0)
          directAnnotations.try_emplace(result, index);
        for (Axis axis : annotations[index].axes)
          causes.addCause(result, axis, index);
      }
    }
  causes.propagateToFixedPoint(step);

  for (Operation &op : step)
    for (Value result : op.getResults()) {
      Json row = createTensorRow(
          result, valueNames.lookup_or(result, getDisplayName(&op)));
      for (const std::string &axisName : getDeviceMesh(result).getAxisNames()) {
        std::optional<size_t> cause = causes.findCause(result, axisName);
        if (!cause && directAnnotations.contains(result))
          cause = directAnnotations.at(result);
        row["causes"].push_back(cause ? Json(annotations[*cause].description)
                                      : Json());
      }
      tensors.push_back(std::move(row));
    }
}

void TensorReport::recordAllGathers(ModuleOp module) {
  for (auto op : getStepBody(module)->getOps<comm::AllGatherOp>()) {
    // Skip casts and layout conversions, to name the op that the user wrote.
    Operation *source = op.getInput().getDefiningOp();
    while (source->getNumOperands() == 1 &&
           (isa<nn::CastOp>(source) || !isa<nn::TensorOp>(source)))
      source = source->getOperand(0).getDefiningOp();
    Json row = createTensorRow(op.getResult(), getDisplayName(source));
    row["op"] = source->getName().getStringRef().str();
    for (Axis axis : comm::getMeshAxes(op))
      row["axes"].push_back(
          getDeviceMesh(op.getResult()).getDisplayName(axis).str());
    allGathers.push_back(std::move(row));
  }
}

} // namespace meshwright::planner
