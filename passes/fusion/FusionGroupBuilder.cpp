// Implements the greedy grouping that FusionGroupBuilder.h describes.

#include "passes/fusion/FusionGroupBuilder.h"

#include <algorithm>
#include <functional>
#include <utility>

using namespace mlir;
using namespace meshwright::exec;

namespace meshwright {

/// A group with more inputs and outputs than this accepts no further output.
static constexpr size_t kMaxKernelOperands = 40;
/// Bounds the search for a group: the oldest is closed when this many are open.
static constexpr size_t kMaxOpenGroups = 24;
/// A GPU kernel with both a row and a column reduction holds one accumulator
/// per column in registers.
static constexpr int64_t kMaxColumnsWithBothReductions = 4096;

FusionRoot &FusionGroupBuilder::addRoot(Value value) {
  return *(rootsByValue[value] = &roots.emplace_back(FusionRoot{value}));
}

void FusionGroupBuilder::recordMemorySpace(Operation *op) {
  auto buffer = dyn_cast<BufferOp>(op);
  bool isOnHost = (buffer && buffer.getHost()) ||
                  llvm::any_of(op->getOperands(), [&](Value operand) {
                    return hostValues.contains(operand);
                  });
  if (auto copy = dyn_cast<CopyOp>(op))
    isOnHost = copy.getToHost();
  if (isOnHost)
    hostValues.insert_range(op->getResults());
}

BufferSlice FusionGroupBuilder::createBuffer(Value value) {
  auto builder = OpBuilder::atBlockBegin(value.getParentBlock());
  return {BufferOp::create(
              builder, value.getLoc(),
              MemRefType::get(getElementCount(value), getScalarType(value)),
              /*persistent=*/false, hostValues.contains(value), nullptr,
              nullptr),
          StridedIndexMap::getDense(getElementCount(value))};
}

const BufferSlice &FusionGroupBuilder::getOrAllocateStorage(FusionRoot &root) {
  if (!root.storage)
    root.storage = createBuffer(root.value);
  return *root.storage;
}

Value FusionGroupBuilder::collectInputs(Value value,
                                        const StridedIndexMap &indexMap,
                                        InputList &inputs) {
  if (llvm::is_contained(visitedIndexMaps[value], indexMap))
    return {};
  visitedIndexMaps[value].push_back(indexMap);
  FusionRoot *root = findRoot(value);
  if (!root)
    return collectOperandInputs(value.getDefiningOp(), indexMap, inputs);
  inputs.push_back({root, indexMap});
  return {};
}

Value FusionGroupBuilder::collectOperandInputs(Operation *op,
                                               const StridedIndexMap &indexMap,
                                               InputList &inputs) {
  Value result = op->getResult(0);
  if (auto index = dyn_cast<IndexOp>(op))
    return getIndexMap(index.getBufferAccess()).compose(indexMap) ? Value()
                                                                  : result;
  if (auto view = dyn_cast<ViewOp>(op)) {
    std::optional<StridedIndexMap> sourceIndexMap =
        getIndexMap(view.getBufferAccess()).compose(indexMap);
    if (!sourceIndexMap)
      return result;
    if (!view.getBufferAccess().getShift())
      return collectInputs(view.getSource(), *sourceIndexMap, inputs);
    inputs.push_back({findRoot(view.getSource()), *sourceIndexMap, true});
    return {};
  }
  if (auto record = dyn_cast<RecordMaxOp>(op))
    return collectInputs(record.getSource(), indexMap, inputs);
  if (auto gather = dyn_cast<GatherOp>(op)) {
    int64_t rowCount = getElementCount(gather.getRows()),
            columnCount = getElementCount(result) / rowCount;
    std::optional<StridedIndexMap> rowIndexMap =
        getRowIndexMap(rowCount, columnCount).compose(indexMap);
    if (!rowIndexMap ||
        !getColumnIndexMap(rowCount, columnCount).compose(indexMap))
      return result;
    if (!findRoot(gather.getTable()))
      return gather.getTable();
    inputs.push_back({findRoot(gather.getTable()), indexMap, true});
    return collectInputs(gather.getRows(), *rowIndexMap, inputs);
  }
  for (Value operand : op->getOperands())
    if (Value nonInlinableValue = collectInputs(operand, indexMap, inputs))
      return nonInlinableValue;
  return {};
}

Value FusionGroupBuilder::collectInputs(const OutputRequest &request,
                                        const StridedIndexMap &indexMap,
                                        InputList &inputs) {
  visitedIndexMaps.clear();
  inputs.clear();
  if (!request.output.root)
    return collectInputs(request.output.value, indexMap, inputs);
  Operation *op = request.output.value.getDefiningOp();
  auto scatter = dyn_cast<ScatterOp>(op);
  if (!scatter)
    return collectOperandInputs(op, indexMap, inputs);
  Value nonInlinableValue =
      collectInputs(scatter.getRows(),
                    getRowIndexMap(getElementCount(scatter.getRows()),
                                   request.space.columnCount),
                    inputs);
  return nonInlinableValue
             ? nonInlinableValue
             : collectInputs(scatter.getSource(), indexMap, inputs);
}

std::optional<StridedIndexMap>
FusionGroupBuilder::matchIterationSpace(const OutputRequest &request,
                                        const FusionGroup &group) const {
  const IterationSpace &space = request.space;
  if (!group.isFusible || !space.isFusible ||
      group.isOnHost != space.isOnHost ||
      group.outputs.size() + group.inputs.size() > kMaxKernelOperands ||
      (request.overwritesBuffer && group.columnCount > 0))
    return std::nullopt;
  if (space.elementCount != group.elementCount) {
    // A group with a row reduction can also compute one value per row.
    if (space.columnCount == 0 && group.hasRowReduction &&
        space.elementCount == group.elementCount / group.columnCount)
      return getRowIndexMap(space.elementCount, group.columnCount);
    return std::nullopt;
  }
  auto areCountsCompatible = [](int64_t lhs, int64_t rhs) {
    return lhs == 0 || rhs == 0 || lhs == rhs;
  };
  bool hasBothReductions = (space.hasRowReduction || group.hasRowReduction) &&
                           (space.rowGroupCount > 0 || group.rowGroupCount > 0);
  bool hasReduction = space.hasRowReduction || group.hasRowReduction ||
                      space.rowGroupCount + group.rowGroupCount > 0;
  if ((hasReduction &&
       (space.hasTransposingStore || group.hasTransposingStore)) ||
      !areCountsCompatible(space.columnCount, group.columnCount) ||
      !areCountsCompatible(space.rowGroupCount, group.rowGroupCount) ||
      (hasBothReductions && std::max(space.columnCount, group.columnCount) >
                                kMaxColumnsWithBothReductions))
    return std::nullopt;
  return StridedIndexMap::getDense(space.elementCount);
}

bool FusionGroupBuilder::isFusionProfitable(const OutputRequest &request,
                                            const InputList &inputs,
                                            const FusionGroup &group) const {
  // The FP8 copies of a GEMM's column blocks share a kernel, which can then be
  // its epilogue.
  bool isQuantized = isFp8(getScalarType(request.output.value));
  auto readSameData = [&](const FusionInput &lhs, const FusionInput &rhs) {
    return lhs.root == rhs.root && lhs.indexMap.modes == rhs.indexMap.modes &&
           (lhs.indexMap.offset == rhs.indexMap.offset ||
            (isQuantized && lhs.root->value.getDefiningOp<MatmulOp>()));
  };
  for (const FusionInput &input : inputs)
    if (llvm::is_contained(input.root->producers, &group) ||
        (!input.indexMap.isBroadcast() && input.indexMap.size() > 1 &&
         llvm::any_of(group.inputs, [&](const FusionInput &other) {
           return readSameData(other, input);
         })))
      return true;
  // If `group` depends on an open group, that group could no longer use the
  // scalar.
  if (request.space.elementCount == 1)
    return llvm::none_of(group.predecessors, std::mem_fn(&FusionGroup::isOpen));
  return request.space.elementCount != group.elementCount;
}

/// Returns whether `group` is `dependency`, or transitively depends on it
/// through open groups.
static bool
dependsOnGroup(const FusionGroup *group, const FusionGroup *dependency,
               llvm::SmallPtrSetImpl<const FusionGroup *> &visitedGroups) {
  return group == dependency ||
         (group->isOpen && visitedGroups.insert(group).second &&
          llvm::any_of(
              group->predecessors, [&](const FusionGroup *predecessor) {
                return dependsOnGroup(predecessor, dependency, visitedGroups);
              }));
}

static bool readsBuffer(const FusionInput &input, Value buffer) {
  return input.root->storage && input.root->storage->buffer == buffer;
}

std::optional<SmallVector<FusionGroup *>>
FusionGroupBuilder::findPredecessors(const OutputRequest &request,
                                     const InputList &inputs,
                                     FusionGroup &group) const {
  SmallVector<FusionGroup *> predecessors;
  for (const FusionInput &input : inputs)
    if (!llvm::is_contained(input.root->producers, &group))
      predecessors.append(input.root->producers);
    else if (input.isIndirect || input.root->registerIndexMap != input.indexMap)
      return std::nullopt;

  // Write-after-read and write-after-write dependencies. `group` itself may
  // read only the element that the same iteration overwrites.
  if (request.overwritesBuffer && request.output.destination) {
    const BufferSlice &slice = *request.output.destination;
    for (const FusionInput &input : group.inputs)
      if (readsBuffer(input, slice.buffer) &&
          (input.isIndirect || input.indexMap != slice.indexMap))
        return std::nullopt;
    for (FusionGroup *other : openGroups)
      if (other != &group &&
          llvm::any_of(other->inputs, [&](const FusionInput &input) {
            return readsBuffer(input, slice.buffer);
          }))
        predecessors.push_back(other);
    predecessors.append(getOpenWriters(slice.buffer));
  }
  llvm::SmallPtrSet<const FusionGroup *, 8> visitedGroups;
  llvm::erase_if(predecessors,
                 [](FusionGroup *other) { return !other->isOpen; });
  if (llvm::any_of(predecessors, [&](FusionGroup *other) {
        return dependsOnGroup(other, &group, visitedGroups);
      }))
    return std::nullopt;
  return predecessors;
}

void FusionGroupBuilder::appendToGroup(const OutputRequest &request,
                                       const InputList &inputs,
                                       ArrayRef<FusionGroup *> predecessors,
                                       FusionGroup &group) {
  for (const FusionInput &input : inputs)
    if (!llvm::is_contained(input.root->producers, &group)) {
      getOrAllocateStorage(*input.root);
      if (llvm::none_of(group.inputs, [&](const FusionInput &other) {
            return other.root == input.root && other.indexMap == input.indexMap;
          }))
        group.inputs.push_back(input);
    }
  for (FusionGroup *predecessor : predecessors)
    if (!llvm::is_contained(group.predecessors, predecessor))
      group.predecessors.push_back(predecessor);
  group.columnCount = std::max(group.columnCount, request.space.columnCount);
  group.rowGroupCount =
      std::max(group.rowGroupCount, request.space.rowGroupCount);
  group.hasRowReduction |= request.space.hasRowReduction;
  group.hasTransposingStore |= request.space.hasTransposingStore;
  group.outputs.push_back(request.output);
}

FusionGroup &FusionGroupBuilder::addOutput(OutputRequest request) {
  StridedIndexMap identityMap =
      StridedIndexMap::getDense(request.space.elementCount);
  InputList inputs;
  while (Value nonInlinableValue =
             collectInputs(request, identityMap, inputs)) {
    temporaryRoots.push_back(nonInlinableValue);
    addDefinition(addRoot(nonInlinableValue));
  }
  for (FusionGroup *group : openGroups) {
    std::optional<StridedIndexMap> indexMap =
        matchIterationSpace(request, *group);
    InputList groupInputs = inputs;
    if (!indexMap ||
        (indexMap != identityMap &&
         collectInputs(request, *indexMap, groupInputs)) ||
        !isFusionProfitable(request, groupInputs, *group))
      continue;
    // If `group` came to depend on a larger group, the larger group could no
    // longer use the outputs of `group`.
    auto wouldDelayGroup = [&](FusionGroup *other) {
      return other->elementCount > group->elementCount &&
             !llvm::is_contained(group->predecessors, other);
    };
    if (auto predecessors = findPredecessors(request, groupInputs, *group);
        predecessors && llvm::none_of(*predecessors, wouldDelayGroup)) {
      if (indexMap != identityMap)
        request.output.indexMap = *indexMap;
      appendToGroup(request, groupInputs, *predecessors, *group);
      return *group;
    }
  }
  if (openGroups.size() >= kMaxOpenGroups)
    closeGroups(std::vector{openGroups.front()});
  FusionGroup &group = groups.emplace_back(FusionGroup{request.space});
  appendToGroup(request, inputs,
                findPredecessors(request, inputs, group)
                    .value_or(SmallVector<FusionGroup *>()),
                group);
  openGroups.push_back(&group);
  return group;
}

/// Gives `space` the rows of an FP8 matrix that `slice` stores transposed.
static void matchTransposingStore(IterationSpace &space,
                                  const BufferSlice &slice) {
  ArrayRef modes = slice.indexMap.modes;
  if (isFp8(getScalarType(slice.buffer)) && modes.size() == 2 &&
      modes.front().stride == 1) {
    space.hasTransposingStore = true;
    space.columnCount = modes.back().size;
  }
}

void FusionGroupBuilder::addDefinition(FusionRoot &root) {
  Operation *op = root.value.getDefiningOp();
  int64_t elementCount = getElementCount(root.value);
  OutputRequest request{
      {root.value, StridedIndexMap::getDense(elementCount), &root},
      {.elementCount = elementCount,
       .isOnHost = hostValues.contains(root.value)}};
  IterationSpace &space = request.space;
  if (auto rowReduction = dyn_cast<ReduceRowsOp>(op)) {
    space.elementCount = getElementCount(rowReduction.getSource());
    space.columnCount = space.elementCount / elementCount;
    space.hasRowReduction = true;
    request.output.indexMap = getRowIndexMap(elementCount, space.columnCount);
  } else if (auto columnReduction = dyn_cast<ReduceColumnsOp>(op)) {
    space.elementCount = getElementCount(columnReduction.getSource());
    space.columnCount = static_cast<int64_t>(columnReduction.getColumns());
    space.rowGroupCount = elementCount / space.columnCount;
  } else if (auto scatter = dyn_cast<ScatterOp>(op)) {
    space.elementCount = getElementCount(scatter.getSource());
    space.columnCount = space.elementCount / getElementCount(scatter.getRows());
    space.isFusible = false;
  } else if (root.storage) {
    matchTransposingStore(space, *root.storage);
  }
  FusionGroup &group = addOutput(request);
  root.producers = {&group};
  if (space.rowGroupCount == 0 && space.isFusible)
    root.registerIndexMap = group.outputs.back().indexMap;
}

void FusionGroupBuilder::addCopy(Value value, const BufferSlice &slice,
                                 FusionRoot &destinationRoot) {
  IterationSpace space{.elementCount = getElementCount(value),
                       .isOnHost =
                           slice.buffer.getDefiningOp<BufferOp>().getHost()};
  matchTransposingStore(space, slice);
  destinationRoot.producers.push_back(
      &addOutput({{value, StridedIndexMap::getDense(getElementCount(value)),
                   nullptr, slice},
                  space}));
}

void FusionGroupBuilder::addWrite(Value value, const BufferSlice &slice) {
  addOutput({{value, StridedIndexMap::getDense(getElementCount(value)), nullptr,
              slice},
             {.elementCount = getElementCount(value),
              .isOnHost = hostValues.contains(slice.buffer)},
             /*overwritesBuffer=*/true});
}

SmallVector<FusionGroup *, 1>
FusionGroupBuilder::getOpenWriters(Value buffer) const {
  return llvm::filter_to_vector<1>(openGroups, [&](const FusionGroup *group) {
    return llvm::any_of(group->outputs, [&](const FusionOutput &output) {
      return output.destination && output.destination->buffer == buffer;
    });
  });
}

void FusionGroupBuilder::closeGroups(ArrayRef<FusionGroup *> groupsToClose) {
  for (FusionGroup *group : groupsToClose) {
    if (!std::exchange(group->isOpen, false))
      continue;
    closeGroups(group->predecessors);
    llvm::erase(openGroups, group);
    launches.push_back({group, {}, group->outputs.front().value.getLoc()});
  }
}

void FusionGroupBuilder::closeAllGroups() {
  closeGroups(std::vector(openGroups));
}

void FusionGroupBuilder::endFragment() {
  closeAllGroups();
  for (Value value : std::exchange(temporaryRoots, {}))
    rootsByValue.erase(value);
}

} // namespace meshwright
