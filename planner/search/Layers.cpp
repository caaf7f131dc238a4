#include "planner/search/Layers.h"

#include "passes/import/PipelineStages.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace meshwright::planner {

StringRef getLayerPrefix(StringRef name) {
  for (StringRef component : llvm::split(name, '.'))
    if (!component.empty() && llvm::all_of(component, llvm::isDigit))
      return name.take_front(component.end() - name.begin());
  return "";
}

namespace {

/// Consecutive activation ops of one layer or, outside layers, of one top-level
/// scope.
struct Segment {
  StringRef scopeName;
  SmallVector<Operation *> ops;
};

std::vector<Segment> findSegments(Block &step,
                                  const ValueDependencyAnalysis &dependencies) {
  std::vector<Segment> segments;
  for (Operation &op : step.without_terminator()) {
    if (!dependencies.isActivation(op.getResult(0)))
      continue;
    StringRef scope = getScopeName(op.getLoc()), name = getLayerPrefix(scope);
    if (name.empty())
      name = scope.split('.').first;
    if (segments.empty() || segments.back().scopeName != name)
      segments.push_back({name});
    segments.back().ops.push_back(&op);
  }
  return segments;
}

/// Computes a structural hash, which is equal for segments that apply the same
/// ops to weights with the same layer-relative names and the same placements.
class SegmentHasher {
public:
  SegmentHasher(const Segment &segment,
                const ValueDependencyAnalysis &dependencies)
      : dependencies(dependencies), layerName(segment.scopeName) {
    for (Operation *op : segment.ops)
      hashOp(op);
  }

  llvm::hash_code getHash() const { return hash; }

private:
  void hashOp(Operation *op) {
    hashValues(op->getName(), getRelativeName(getScopeName(op->getLoc())),
               llvm::hash_combine_range(op->getResultTypes()));
    for (NamedAttribute attribute : op->getAttrDictionary())
      if (auto name = dyn_cast<StringAttr>(attribute.getValue()))
        hashValues(getRelativeName(name));
      else if (attribute.getName() != "stream")
        hashValues(attribute.getValue());
    for (Value operand : op->getOperands()) {
      Operation *producer = operand.getDefiningOp();
      if (dependencies.isWeight(operand) && !opNumbers.contains(producer))
        hashOp(producer);
      hashValues(operand.getType(), opNumbers.lookup(producer));
    }
    opNumbers.try_emplace(op, opNumbers.size() + 1);
  }

  StringRef getRelativeName(StringRef name) const {
    name.consume_front(layerName);
    return name;
  }
  void hashValues(const auto &...values) {
    hash = llvm::hash_combine(hash, values...);
  }

  const ValueDependencyAnalysis &dependencies;
  StringRef layerName;
  /// Numbers the hashed ops from 1; a producer outside the segment maps to 0.
  llvm::DenseMap<Operation *, size_t> opNumbers;
  llvm::hash_code hash = 0;
};

double countGlobalElements(Value value) {
  return static_cast<double>(llvm::product_of(dist::getGlobalShape(value)));
}

class LayerDeduplicator {
public:
  explicit LayerDeduplicator(Block &step) : step(step), dependencies(step) {}

  DeduplicatedLayers deduplicateLayers() {
    std::vector<Segment> representatives;
    llvm::hash_code previousHash = 0;
    for (const Segment &segment : findSegments(step, dependencies)) {
      llvm::hash_code hash = SegmentHasher(segment, dependencies).getHash();
      if (!representatives.empty() && hash == previousHash &&
          !getLayerPrefix(segment.scopeName).empty() &&
          segment.ops.size() == representatives.back().ops.size()) {
        eraseDuplicate(segment, representatives.back());
      } else {
        representatives.push_back(segment);
        result.groups.emplace_back();
      }
      result.groups.back().layers.push_back(segment.scopeName.str());
      previousHash = hash;
    }
    // Erase the weights of the erased layers. Unused activation ops must stay,
    // because `representatives` points to them.
    for (Operation &op : llvm::make_early_inc_range(llvm::reverse(step)))
      if (op.getNumResults() > 0 && op.use_empty() &&
          !dependencies.isActivation(op.getResult(0)))
        op.erase();
    for (auto [groupIndex, segment] : llvm::enumerate(representatives))
      addSections(groupIndex, segment);
    assignRemainingOps();
    return std::move(result);
  }

private:
  void eraseDuplicate(const Segment &duplicate, const Segment &representative) {
    for (auto [op, original] : llvm::zip(duplicate.ops, representative.ops))
      for (auto [operand, originalOperand] :
           llvm::zip(op->getOperands(), original->getOperands()))
        if (llvm::is_contained(representative.ops, operand.getDefiningOp()))
          result.loopCarriedValues.insert({operand, originalOperand});
    for (auto [op, original] : llvm::zip(duplicate.ops, representative.ops))
      op->replaceAllUsesWith(original);
    for (Operation *op : llvm::reverse(duplicate.ops))
      op->erase();
  }

  /// Splits `segment` into sections wherever at most one value is live, and
  /// collects its child scopes.
  void addSections(size_t groupIndex, const Segment &segment) {
    LayerStructure::Group &group = result.groups[groupIndex];
    group.firstSection = result.sections.size();
    for (Operation *op : segment.ops) {
      bool isStageBoundary = liveValues.size() <= 1 && !isAnnotation(op);
      if (isStageBoundary || result.sections.size() == group.firstSection)
        result.sections.push_back(
            {groupIndex, 0, isStageBoundary, countLiveElements()});
      result.sections.back().flops += estimateFlops(op);
      result.sectionByOp[op] = result.sections.size() - 1;
      updateLiveValues(op, liveValues);
      StringRef relativeScope =
          getScopeName(op->getLoc()).substr(segment.scopeName.size());
      std::string childScope =
          relativeScope.take_front(relativeScope.find('.', 1)).str();
      if (!childScope.empty() &&
          !llvm::is_contained(group.childScopes, childScope))
        group.childScopes.push_back(childScope);
    }
    group.endSection = result.sections.size();
  }

  double countLiveElements() const {
    double elementCount = 0;
    for (Value value : llvm::make_first_range(liveValues))
      elementCount += countGlobalElements(value);
    return elementCount;
  }

  /// Assigns each op outside the segments to the section of its first user, and
  /// counts the tied weights.
  void assignRemainingOps() {
    if (result.groups.empty()) {
      result.groups.push_back({{""}, {}, 0, 1});
      result.sections.emplace_back();
    }
    for (Operation &op : llvm::reverse(step)) {
      size_t firstSection = result.sections.size() - 1;
      for (Operation *user : op.getUsers())
        firstSection = std::min(firstSection, result.sectionByOp.at(user));
      result.sectionByOp.try_emplace(&op, firstSection);
      if (op.getNumResults() == 1 && dependencies.isWeight(op.getResult(0)) &&
          llvm::any_of(op.getUsers(), [&](Operation *user) {
            return result.sections[result.sectionByOp.at(user)].group !=
                   result.sections[firstSection].group;
          }))
        result.tiedElementCount += countGlobalElements(op.getResult(0));
    }
  }

  Block &step;
  ValueDependencyAnalysis dependencies;
  DeduplicatedLayers result;
  LiveValueMap liveValues;
};

} // namespace

DeduplicatedLayers deduplicateLayers(Block &step) {
  return LayerDeduplicator(step).deduplicateLayers();
}

} // namespace meshwright::planner
