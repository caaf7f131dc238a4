// `--fuse` performs loop fusion and bufferization together. It replaces the
// tensor ops of each fragment with launches on buffers:
//
//   %h = exec.matmul ...           exec.launch writes(%b0) { exec.matmul }
//   %a = exec.map tanh %h      ->  exec.launch @kernel_0 reads(%b0) writes(%b1)
//   %b = exec.map add %a, %h
//   %y = exec.matmul %b ...        exec.launch reads(%b1) { exec.matmul }
//
//  1. FusionRoots.h selects the values that are computed once.
//  2. This file visits the ops in order. It passes roots and writes to
//     FusionGroupBuilder.h, and resolves the operands of library calls to
//     buffer slices. A value whose only user inserts it into a larger array, or
//     updates it in place, is computed directly in that user's storage.
//  3. LaunchWriter.h emits the launches and kernels.

#include "passes/Passes.h"
#include "passes/fusion/FusionGroupBuilder.h"
#include "passes/fusion/FusionRoots.h"
#include "passes/fusion/LaunchWriter.h"
#include "passes/fusion/LibraryCallLayouts.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

#include "llvm/ADT/TypeSwitch.h"

#include <deque>
#include <vector>

using namespace mlir;
using namespace meshwright::exec;

namespace meshwright {
#define GEN_PASS_DEF_FUSEPASS
#include "passes/Passes.h.inc"

namespace {

/// Fuses the body of one function.
class FunctionFuser {
public:
  explicit FunctionFuser(Block &block)
      : block(block), roots(findFusionRoots(block)), groupBuilder(launches) {}

  void fuseOps(LaunchWriter &writer) {
    SmallVector<Operation *> ops(llvm::make_pointer_range(block));
    llvm::DenseMap<int, int> runCounts;
    for (TaskAttr task : (*block.getOps<ScheduleOp>().begin()).getTasks())
      ++runCounts[task.getFragment()];
    int fragmentIndex = -1, repeatedFragment = kRunsOnce;
    for (Operation *op : ops) {
      if (isa<BeginFragmentOp>(op))
        repeatedFragment =
            runCounts[++fragmentIndex] > 1 ? fragmentIndex : kRunsOnce;
      repeatedFragments[op] = repeatedFragment;
      groupBuilder.recordMemorySpace(op);
    }
    for (Operation *op : ops)
      visitOp(op);
    for (const PendingLaunch &launch : launches)
      writer.emitLaunch(launch);
    for (const auto &[op, slice] : boundTensors)
      bindToBuffer(op, slice);
    for (Operation *op : llvm::reverse(ops))
      if (isa<WriteOp, BeginFragmentOp>(op) ||
          (op->getNumResults() > 0 && !isa<BufferOp, LibraryCallOp>(op)))
        op->erase();
  }

private:
  void visitOp(Operation *op) {
    llvm::TypeSwitch<Operation *>(op)
        .Case([&](BeginFragmentOp begin) {
          endFragment();
          OpBuilder builder(begin);
          fragment =
              FragmentOp::create(builder, begin.getLoc(), begin.getLabel());
          fragment.getRegion().emplaceBlock();
        })
        .Case([&](ScheduleOp) { endFragment(); })
        .Case([&](ReadOp read) {
          FusionRoot &root = groupBuilder.addRoot(read);
          root.storage =
              BufferSlice{read.getBuffer(),
                          StridedIndexMap::getDense(getElementCount(read))};
          root.producers = groupBuilder.getOpenWriters(read.getBuffer());
        })
        .Case([&](WriteOp write) {
          groupBuilder.addWrite(
              write.getSource(),
              {write.getBuffer(), getIndexMap(write.getBufferAccess())});
        })
        .Case([&](InsertSlicesOp insertOp) { visitInsertSlices(insertOp); })
        .Case([&](LibraryCallOp call) { visitLibraryCall(call); })
        .Case([&](ScatterOp scatter) {
          FusionRoot &root = initializeInPlaceResult(scatter);
          groupBuilder.closeGroups(root.producers);
          groupBuilder.addDefinition(root);
        })
        .Case([&](BindTensorOp bindOp) {
          if (isa<TensorType>(bindOp.getStorage().getType()))
            boundTensors.emplace_back(
                bindOp, groupBuilder.getOrAllocateStorage(
                            materializeValue(bindOp.getStorage())));
        })
        .Default([&](Operation *) {
          if (isa<ReduceRowsOp, ReduceColumnsOp>(op) ||
              (isInlinable(op) && roots.contains(op->getResult(0))))
            groupBuilder.addDefinition(addRoot(op->getResult(0)));
        });
  }

  /// Closes all groups and assigns the new launches to the current `fragment`.
  void endFragment() {
    groupBuilder.endFragment();
    for (; assignedLaunchCount < launches.size(); ++assignedLaunchCount)
      launches[assignedLaunchCount].fragment = fragment;
  }

  /// Returns the slice that the only user of `value` would copy it to, if
  /// `value` can be computed there directly. The definition and the user must
  /// execute together: in the same fragment, or once each.
  std::optional<BufferSlice> getDestination(Value value) {
    if (!value.hasOneUse())
      return std::nullopt;
    OpOperand &use = *value.use_begin();
    Operation *user = use.getOwner();
    if (repeatedFragments[user] != repeatedFragments[value.getDefiningOp()])
      return std::nullopt;
    if (auto insertOp = dyn_cast<InsertSlicesOp>(user))
      return reserveStorage(insertOp).getSubslice(cast<BufferAccessAttr>(
          insertOp.getBufferAccesses()[use.getOperandNumber()]));
    if (&use == getOverwrittenOperand(user))
      return reserveStorage(user->getResult(0));
    return std::nullopt;
  }

  /// Returns the contiguous storage of `value`, which several launches write:
  /// the result of `exec.insert_slices` or of an in-place op. The first call
  /// allocates the storage and zeroes any padding.
  BufferSlice reserveStorage(Value value) {
    if (auto found = reservedStorage.find(value);
        found != reservedStorage.end())
      return found->second;
    OpOperand *overwritten = getOverwrittenOperand(value.getDefiningOp());
    if (auto read =
            overwritten ? overwritten->get().getDefiningOp<ReadOp>() : nullptr;
        read && !read.getBuffer().getDefiningOp<BufferOp>().getPersistent())
      return {read.getBuffer(),
              StridedIndexMap::getDense(getElementCount(read))};
    std::optional<BufferSlice> destination = getDestination(value);
    BufferSlice slice = destination && destination->indexMap.isContiguous() &&
                                destination->shift.isConstant()
                            ? *destination
                            : groupBuilder.createBuffer(value);
    if (auto insertOp = value.getDefiningOp<InsertSlicesOp>();
        insertOp && insertOp.getPadded())
      addZeroFill(slice, value.getLoc());
    return reservedStorage[value] = slice;
  }

  void addZeroFill(const BufferSlice &slice, Location location) {
    auto builder = OpBuilder::atBlockBegin(&block);
    auto type = RankedTensorType::get(slice.indexMap.size(),
                                      getScalarType(slice.buffer));
    launches.push_back({.call = ZeroOp::create(builder, location, type),
                        .location = location,
                        .written = {slice}});
  }

  /// Creates the root of `value`. Its storage is `getDestination(value)` if the
  /// defining op can write that layout.
  FusionRoot &addRoot(Value value) {
    FusionRoot &root = groupBuilder.addRoot(value);
    std::optional<BufferSlice> destination = getDestination(value);
    auto call = value.getDefiningOp<LibraryCallOp>();
    if (destination && (call ? isSupportedOperandLayout(
                                   call,
                                   call->getNumOperands() +
                                       cast<OpResult>(value).getResultNumber(),
                                   *destination)
                             : destination->indexMap.isContiguous() ||
                                   !value.getDefiningOp<ReduceColumnsOp>()))
      root.storage = destination;
    return root;
  }

  /// Ensures that `source` is stored in `slice`, which is part of the storage
  /// of `destinationRoot`. Emits no copy if `source` was computed there.
  void storeToSlice(FusionRoot &destinationRoot, Value source,
                    const BufferSlice &slice) {
    FusionRoot *root = groupBuilder.findRoot(source);
    if (root && root->storage == slice)
      destinationRoot.producers.append(root->producers);
    else if (isZero(source) &&
             getElementCount(source) == getElementCount(destinationRoot.value))
      addZeroFill(slice, destinationRoot.value.getLoc());
    else
      groupBuilder.addCopy(source, slice, destinationRoot);
  }

  void visitInsertSlices(InsertSlicesOp op) {
    FusionRoot &root = groupBuilder.addRoot(op);
    BufferSlice storage = reserveStorage(op);
    root.storage = storage;
    for (auto [source, access] :
         llvm::zip(op.getSlices(), op.getBufferAccesses()))
      if (std::optional<BufferSlice> slice =
              storage.getSubslice(cast<BufferAccessAttr>(access)))
        storeToSlice(root, source, *slice);
  }

  /// Returns the root of the result of the in-place `op`, with its storage
  /// initialized to the overwritten operand.
  FusionRoot &initializeInPlaceResult(Operation *op) {
    FusionRoot &root = groupBuilder.addRoot(op->getResult(0));
    BufferSlice storage = reserveStorage(root.value);
    root.storage = storage;
    storeToSlice(root, getOverwrittenOperand(op)->get(), storage);
    return root;
  }

  /// Returns a root for `value`. A constant has no root, so each call stores it
  /// to a new buffer.
  FusionRoot &materializeValue(Value value) {
    if (FusionRoot *root = groupBuilder.findRoot(value))
      return *root;
    FusionRoot &root = constantRoots.emplace_back(FusionRoot{value});
    if (getElementCount(value) > 0)
      storeToSlice(root, value, groupBuilder.getOrAllocateStorage(root));
    return root;
  }

  void visitLibraryCall(LibraryCallOp call) {
    PendingLaunch launch{.call = call, .location = call.getLoc()};
    for (OpOperand &operand : call->getOpOperands()) {
      if (&operand == getOverwrittenOperand(call)) {
        FusionRoot &root = initializeInPlaceResult(call);
        groupBuilder.closeGroups(root.producers);
        launch.updated.push_back(groupBuilder.getOrAllocateStorage(root));
        continue;
      }
      ResolvedView resolvedView =
          resolveOperandViews(call, operand.getOperandNumber());
      FusionRoot &root = materializeValue(resolvedView.base);
      BufferSlice slice = resolvedView.slice;
      slice.buffer = groupBuilder.getOrAllocateStorage(root).buffer;
      slice.indexMap.offset +=
          groupBuilder.getOrAllocateStorage(root).indexMap.offset;
      launch.read.push_back(slice);
      groupBuilder.closeGroups(root.producers);
    }
    if (launch.updated.empty())
      for (Value result : call->getResults())
        launch.written.push_back(
            groupBuilder.getOrAllocateStorage(addRoot(result)));
    launches.push_back(launch);
    // A group that stayed open across a matmul would extend the live ranges of
    // its inputs.
    if (isMatmulLike(call))
      groupBuilder.closeAllGroups();
  }

  /// Replaces the tensor operand of `op` with the buffer and offset of `slice`.
  static void bindToBuffer(BindTensorOp op, const BufferSlice &slice) {
    RankDependentInt offset = op.getOffset().getValue();
    offset.constant += slice.indexMap.offset;
    op.setOffsetAttr(RankDependentIntAttr::get(op.getContext(), offset));
    op.getStorageMutable().assign(slice.buffer);
  }

  Block &block;
  llvm::DenseSet<Value> roots;
  std::vector<PendingLaunch> launches;
  /// The number of leading `launches` whose fragment is set.
  size_t assignedLaunchCount = 0;
  FragmentOp fragment;
  FusionGroupBuilder groupBuilder;
  /// The index of each op's fragment, or `kRunsOnce` if the schedule runs that
  /// fragment once.
  llvm::DenseMap<Operation *, int> repeatedFragments;
  static constexpr int kRunsOnce = -1;
  llvm::DenseMap<Value, BufferSlice> reservedStorage;
  std::deque<FusionRoot> constantRoots;
  std::vector<std::pair<BindTensorOp, BufferSlice>> boundTensors;
};

struct FusePass : impl::FusePassBase<FusePass> {
  void runOnOperation() override {
    LaunchWriter writer(getOperation());
    for (auto function :
         llvm::to_vector(getOperation().getOps<func::FuncOp>())) {
      if (function.getOps<ScheduleOp>().empty() ||
          function.getOps<BeginFragmentOp>().empty() ||
          !function.getOps<OptimizerStepOp>().empty()) {
        emitError(function.getLoc())
            << "this pass needs the output of --lower-update: expected @"
            << function.getSymName()
            << " to contain exec.begin_fragment and exec.schedule, and no "
               "exec.optimizer_step";
        return signalPassFailure();
      }
      FunctionFuser(function.front()).fuseOps(writer);
    }
  }
};

} // namespace
} // namespace meshwright
