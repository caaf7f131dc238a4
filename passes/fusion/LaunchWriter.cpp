// Implements the kernel and launch emission that LaunchWriter.h describes.

#include "passes/fusion/LaunchWriter.h"

#include "llvm/ADT/TypeSwitch.h"

#include <format>
#include <numeric>

using namespace mlir;
using namespace meshwright::exec;

namespace meshwright {
namespace {

/// The widest vector load or store, in elements.
constexpr int64_t kMaxAlignment = 8;

/// Returns the largest power of two, up to `kMaxAlignment`, that divides every
/// value of `startOffset`.
int32_t getAlignment(const RankDependentInt &startOffset) {
  return static_cast<int32_t>(
      std::gcd(startOffset.getCommonDivisor(), kMaxAlignment));
}

/// Emits the body of a group's kernel, and collects the arguments of its
/// launch.
class KernelBodyWriter {
public:
  KernelBodyWriter(const FusionGroup &group, Block *body, Location location)
      : group(group),
        builder(ImplicitLocOpBuilder::atBlockEnd(location, body)) {
    for (const FusionInput &input : group.inputs)
      inputRoots[input.root->value] = input.root;
    for (const FusionOutput &output : group.outputs)
      emitOutput(output);
  }

  /// Sorts the pointers into the read, updated and written operands of
  /// `launch`, renumbers the `pointer` attributes in `body` to match, and sets
  /// `reusable`.
  void assignLaunchOperands(PendingLaunch &launch, Block &body) {
    SmallVector<int32_t> operandIndices(pointers.size());
    int32_t operandCount = 0;
    for (auto [slices, isRead, isWritten] :
         {std::tuple(&launch.read, true, false),
          std::tuple(&launch.updated, true, true),
          std::tuple(&launch.written, false, true)})
      for (auto [pointer, operandIndex] : llvm::zip(pointers, operandIndices))
        if (pointer.isRead == isRead && pointer.isWritten == isWritten) {
          operandIndex = operandCount++;
          slices->push_back(pointer.slice);
        }
    for (Operation &op : body)
      if (auto pointer = op.getAttrOfType<IntegerAttr>("pointer"))
        op.setAttr("pointer",
                   builder.getI32IntegerAttr(operandIndices[pointer.getInt()]));
    for (auto [resultIndex, result] : llvm::enumerate(pointers))
      for (auto [sourceIndex, source] : llvm::enumerate(pointers))
        if (canOverwrite(result, source))
          reusable.append(
              {operandIndices[resultIndex], operandIndices[sourceIndex]});
  }

  SmallVector<Attribute> scalars;
  SmallVector<int32_t> scalarAlignments, reusable;

private:
  struct Pointer {
    /// Covers every element that the kernel accesses through the pointer.
    BufferSlice slice;
    bool isRead = false, isWritten = false;
    /// Whether iteration `i` accesses only element `i` of the buffer.
    bool isIdentityAccess = true;
  };

  /// Returns whether the buffers of `result` and `source` may share memory.
  bool canOverwrite(const Pointer &result, const Pointer &source) const {
    auto coversEntireBuffer = [&](const Pointer &pointer) {
      return pointer.isIdentityAccess &&
             getElementCount(pointer.slice.buffer) == group.elementCount;
    };
    return !result.isRead && !source.isWritten && coversEntireBuffer(result) &&
           coversEntireBuffer(source) &&
           getSizeInBytes(result.slice.buffer) ==
               getSizeInBytes(source.slice.buffer) &&
           llvm::count_if(pointers, [&](const Pointer &other) {
             return other.slice.buffer == source.slice.buffer;
           }) == 1;
  }

  /// Returns the index in `pointers` of the pointer to `slice`, and records the
  /// access.
  int32_t getOrAddPointer(const BufferSlice &slice, bool isRead, bool isWritten,
                          bool isIdentityAccess) {
    auto *found = llvm::find_if(pointers, [&](const Pointer &pointer) {
      return pointer.slice == slice;
    });
    if (found == pointers.end())
      found = &pointers.emplace_back(Pointer{slice});
    found->isRead |= isRead;
    found->isWritten |= isWritten;
    found->isIdentityAccess &=
        isIdentityAccess &&
        slice.indexMap == StridedIndexMap::getDense(group.elementCount);
    return static_cast<int32_t>(found - pointers.begin());
  }

  /// Returns a subslice of `storage`. `FusionGroupBuilder` has verified that it
  /// exists.
  static BufferSlice
  getRequiredSubslice(const std::optional<BufferSlice> &storage,
                      const StridedIndexMap &indexMap,
                      const RankDependentInt &shift = {}) {
    std::optional<BufferSlice> slice =
        storage ? storage->getSubslice(indexMap, shift) : std::nullopt;
    if (!slice)
      llvm::reportFatalInternalError("--fuse: a kernel operand has no storage, "
                                     "or its index map is not strided");
    return *slice;
  }

  Value emitLoad(const BufferSlice &slice) {
    return LoadOp::create(builder, getScalarType(slice.buffer),
                          getOrAddPointer(slice, true, false, true),
                          slice.indexMap.withOffset(0), nullptr, 0);
  }

  static StridedIndexMap composeIndexMaps(const StridedIndexMap &outer,
                                          const StridedIndexMap &inner) {
    return getRequiredSubslice(BufferSlice{nullptr, outer}, inner).indexMap;
  }

  Value emitView(ViewOp view, const StridedIndexMap &indexMap) {
    StridedIndexMap sourceIndexMap =
        composeIndexMaps(getIndexMap(view.getBufferAccess()), indexMap);
    if (RankDependentIntAttr shift = view.getBufferAccess().getShift())
      return emitLoad(
          getRequiredSubslice(inputRoots.at(view.getSource())->storage,
                              sourceIndexMap, shift.getValue()));
    return getOrEmitElement(view.getSource(), sourceIndexMap);
  }

  Value emitIndex(IndexOp index, const StridedIndexMap &indexMap) {
    StridedIndexMap composedMap =
        composeIndexMaps(getIndexMap(index.getBufferAccess()), indexMap);
    RankDependentInt startOffset = getStartOffset(index.getBufferAccess());
    startOffset.constant +=
        composedMap.offset - getIndexMap(index.getBufferAccess()).offset;
    scalars.push_back(
        RankDependentIntAttr::get(builder.getContext(), startOffset));
    scalarAlignments.push_back(composedMap.getInnermostMode().stride == 1 &&
                                       composedMap.size() > 1
                                   ? getAlignment(startOffset)
                                   : 1);
    return GlobalIndexOp::create(builder, getScalarType(index),
                                 scalars.size() - 1, composedMap.withOffset(0));
  }

  Value emitGather(GatherOp gather, const StridedIndexMap &indexMap) {
    int64_t rowCount = getElementCount(gather.getRows()),
            columnCount = getElementCount(gather) / rowCount;
    Value row = getOrEmitElement(
        gather.getRows(),
        composeIndexMaps(getRowIndexMap(rowCount, columnCount), indexMap));
    BufferSlice table = getRequiredSubslice(
        inputRoots.at(gather.getTable())->storage,
        StridedIndexMap::getDense(getElementCount(gather.getTable())));
    return LoadOp::create(
        builder, getScalarType(gather),
        getOrAddPointer(table, true, false, false),
        composeIndexMaps(getColumnIndexMap(rowCount, columnCount), indexMap),
        row, columnCount);
  }

  /// Emits the computation of element `indexMap(i)` of the result of `op`, for
  /// iteration index `i`.
  Value emitOp(Operation *op, const StridedIndexMap &indexMap) {
    Type type = getScalarType(op->getResult(0));
    return llvm::TypeSwitch<Operation *, Value>(op)
        .Case([&](ConstantOp constant) {
          return ConstantOp::create(builder, type, constant.getValue());
        })
        .Case([&](MapOp map) {
          auto operands =
              llvm::map_to_vector(map.getInputs(), [&](Value input) {
                return getOrEmitElement(input, indexMap);
              });
          return MapOp::create(builder, type, map.getFunction(), operands);
        })
        .Case([&](RecordMaxOp record) {
          Value source = getOrEmitElement(record.getSource(), indexMap);
          BufferSlice slot{record.getMaxima(),
                           StridedIndexMap::getDense(1, record.getIndex())};
          AtomicMaxOp::create(builder, source,
                              getOrAddPointer(slot, true, true, false));
          return source;
        })
        .Case([&](ViewOp view) { return emitView(view, indexMap); })
        .Case([&](IndexOp index) { return emitIndex(index, indexMap); })
        .Case([&](GatherOp gather) { return emitGather(gather, indexMap); })
        .Case([&](ReduceRowsOp reduce) {
          return RowReduceOp::create(
              builder, type, getOrEmitCurrentElement(reduce.getSource()),
              reduce.getCombiner());
        });
  }

  Value *findEmittedValue(Value value, const StridedIndexMap &indexMap) {
    for (auto &[other, result] : emittedValues[value])
      if (other == indexMap)
        return &result;
    return nullptr;
  }

  /// Returns element `indexMap(i)` of `value`: a load if `value` is an input of
  /// the group, and otherwise its inlined expression.
  Value getOrEmitElement(Value value, const StridedIndexMap &indexMap) {
    if (Value *found = findEmittedValue(value, indexMap))
      return *found;
    FusionRoot *root = inputRoots.lookup(value);
    Value result = root && root->storage
                       ? emitLoad(getRequiredSubslice(root->storage, indexMap))
                       : emitOp(value.getDefiningOp(), indexMap);
    emittedValues[value].emplace_back(indexMap, result);
    return result;
  }

  /// Returns element `i` of `value`, for iteration index `i`.
  Value getOrEmitCurrentElement(Value value) {
    return getOrEmitElement(value,
                            StridedIndexMap::getDense(group.elementCount));
  }

  void emitOutput(const FusionOutput &output) {
    Operation *op = output.value.getDefiningOp();
    const std::optional<BufferSlice> &target =
        output.root ? output.root->storage : output.destination;
    if (auto reduce = dyn_cast<ReduceColumnsOp>(op); reduce && output.root) {
      Value source = getOrEmitCurrentElement(reduce.getSource());
      StoreColumnReductionOp::create(
          builder, source,
          getOrAddPointer(getRequiredSubslice(target, output.indexMap), false,
                          true, false),
          reduce.getCombiner(), group.rowGroupCount);
    } else if (auto scatter = dyn_cast<ScatterOp>(op); scatter && output.root) {
      Value row = getOrEmitElement(
          scatter.getRows(),
          getRowIndexMap(group.elementCount / group.columnCount,
                         group.columnCount));
      Value source = getOrEmitCurrentElement(scatter.getSource());
      ScatterAddOp::create(
          builder, source, row,
          getOrAddPointer(getRequiredSubslice(target, output.indexMap), true,
                          true, false),
          scatter.getMaximum());
    } else {
      Value value = output.root
                        ? emitOp(op, output.indexMap)
                        : getOrEmitElement(output.value, output.indexMap);
      if (output.root)
        emittedValues[output.value].emplace_back(output.indexMap, value);
      if (!target)
        return;
      BufferSlice slice = getRequiredSubslice(target, output.indexMap);
      StoreOp::create(builder, value, getOrAddPointer(slice, false, true, true),
                      slice.indexMap.withOffset(0),
                      output.indexMap.isBroadcast());
    }
  }

  const FusionGroup &group;
  ImplicitLocOpBuilder builder;
  llvm::SmallDenseMap<Value, FusionRoot *, 16> inputRoots;
  /// The scalar already emitted for each tensor and index map.
  llvm::DenseMap<Value, SmallVector<std::pair<StridedIndexMap, Value>, 1>>
      emittedValues;
  SmallVector<Pointer> pointers;
};

} // namespace

KernelOp LaunchWriter::internKernel(KernelOp kernel) {
  llvm::hash_code hash = kernel->hashProperties();
  for (Operation &op : kernel.getRegion().front())
    hash = llvm::hash_combine(hash, op.getName(), op.hashProperties());
  for (auto [found, end] = kernelsByHash.equal_range(hash); found != end;
       ++found) {
    KernelOp other = found->second;
    kernel.setSymNameAttr(other.getSymNameAttr());
    if (OperationEquivalence::isEquivalentTo(
            kernel, other, OperationEquivalence::IgnoreLocations)) {
      kernel->destroy();
      return other;
    }
  }
  kernel.setSymName(std::format("kernel_{}", kernelsByHash.size()));
  module.push_back(kernel);
  kernelsByHash.emplace(hash, kernel);
  return kernel;
}

void LaunchWriter::emitLaunch(PendingLaunch launch) {
  OpBuilder builder(module.getContext());
  SmallVector<Attribute> scalars;
  SmallVector<int32_t> reusable;
  FlatSymbolRefAttr kernelName;
  auto getOperandSlices = [&] {
    return llvm::concat<BufferSlice>(launch.read, launch.updated,
                                     launch.written);
  };
  if (const FusionGroup *group = launch.group) {
    int64_t columnCount =
        group->columnCount > 0 ? group->columnCount : group->elementCount;
    auto op = KernelOp::create(
        builder, launch.location, "", group->elementCount / columnCount,
        columnCount, 0, ArrayRef<int32_t>(), group->isOnHost, /*code=*/nullptr,
        /*fusedGemm=*/nullptr, /*fusedCode=*/nullptr);
    Block &block = op.getRegion().emplaceBlock();
    KernelBodyWriter body(*group, &block, launch.location);
    body.assignLaunchOperands(launch, block);
    SmallVector<int32_t> alignments;
    for (const BufferSlice &slice : getOperandSlices())
      alignments.push_back(
          slice.indexMap.getSpan() > 1
              ? getAlignment(getStartOffset(slice.getBufferAccess()))
              : 1);
    op.setOperandCount(alignments.size());
    alignments.append(body.scalarAlignments);
    op.setAlignments(alignments);
    kernelName = FlatSymbolRefAttr::get(internKernel(op).getSymNameAttr());
    scalars = body.scalars;
    reusable = body.reusable;
  }
  auto getBuffers = [](ArrayRef<BufferSlice> slices) {
    return llvm::map_to_vector(
        slices, [](const BufferSlice &slice) { return slice.buffer; });
  };
  SmallVector<Attribute> accesses;
  for (const BufferSlice &slice : getOperandSlices())
    accesses.push_back(slice.getBufferAccess());
  builder.setInsertionPointToEnd(launch.fragment.getBody());
  auto op = LaunchOp::create(
      builder, launch.location, kernelName, getBuffers(launch.read),
      getBuffers(launch.updated), getBuffers(launch.written),
      builder.getArrayAttr(accesses), builder.getArrayAttr(scalars), reusable,
      Stream::Compute);
  if (!launch.call)
    return;
  Block &block = op.getRegion().emplaceBlock();
  launch.call->moveBefore(&block, block.end());
  for (OpOperand &operand : launch.call->getOpOperands())
    operand.set(block.addArgument(operand.get().getType(), launch.location));
}

} // namespace meshwright
