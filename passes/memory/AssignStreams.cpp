// `--assign-streams` moves launches off the compute stream, so that they
// overlap with the matmuls. The runtime derives the synchronization between
// streams from the launches' buffer accesses, so the assignment affects only
// performance.
//
// Two dataflow walks over the non-persistent buffers find the launches that a
// matmul depends on and the launches that depend on a matmul. Each launch then
// gets the stream of the first rule that applies:
//
//   the library call requires a stream             that stream
//   the buffers are in host memory                 host
//   small, and not between two matmuls             small_kernels, or copy if it
//                                                  reads nothing
//   no matmul depends on it, or it can run early   auxiliary_compute
//   otherwise                                      compute

#include "dialects/exec/Exec.h"
#include "passes/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

#include <optional>
#include <utility>

using namespace mlir;
using namespace meshwright::exec;

namespace meshwright {
#define GEN_PASS_DEF_ASSIGNSTREAMSPASS
#include "passes/Passes.h.inc"

namespace {

/// A launch that accesses fewer bytes leaves most of a GPU idle.
constexpr int64_t kSmallLaunchBytes = 4 << 20;

bool isMatmulLaunch(LaunchOp launch) {
  return isMatmulLike(launch.getLibraryCall());
}

/// Returns whether the first `operandCount` operands of `launch` span fewer
/// than `kSmallLaunchBytes` in total.
bool isBelowByteThreshold(LaunchOp launch, size_t operandCount) {
  int64_t bytes = 0;
  for (auto [index, buffer] :
       llvm::enumerate(launch.getOperands().take_front(operandCount)))
    bytes += getIndexMap(launch.getBufferAccess(index)).getSpan() *
             getByteWidth(getScalarType(buffer));
  return bytes < kSmallLaunchBytes;
}

/// Returns the launches that transitively depend on a matmul if `forward`, and
/// otherwise the launches that a matmul transitively depends on.
llvm::DenseSet<Operation *> findMatmulDependencies(ArrayRef<LaunchOp> launches,
                                                   bool forward) {
  llvm::DenseSet<Operation *> reachedLaunches;
  llvm::DenseSet<Value> reachedBuffers;
  for (size_t step : llvm::seq(launches.size())) {
    LaunchOp launch = launches[forward ? step : launches.size() - 1 - step];
    OperandRange inputs =
        launch.getOperands().drop_back(launch.getWritten().size());
    OperandRange outputs =
        launch.getOperands().drop_front(launch.getRead().size());
    if (llvm::any_of(forward ? inputs : outputs, [&](Value buffer) {
          return reachedBuffers.contains(buffer);
        }))
      reachedLaunches.insert(launch);
    // An exchange counts as a matmul, since it connects to the matmuls of
    // another pipeline stage.
    if (reachedLaunches.contains(launch) || isMatmulLaunch(launch) ||
        isa_and_present<ExchangeOp>(launch.getLibraryCall()))
      for (Value buffer : forward ? outputs : inputs)
        if (!buffer.getDefiningOp<BufferOp>().getPersistent())
          reachedBuffers.insert(buffer);
  }
  return reachedLaunches;
}

Stream chooseStream(LaunchOp launch, bool isMatmulPredecessor,
                    bool isMatmulSuccessor) {
  if (auto call = dyn_cast_if_present<LibraryCallOp>(launch.getLibraryCall()))
    if (std::optional<Stream> stream = call.getRequiredStream())
      return *stream;
  if (launch.getOperand(0).getDefiningOp<BufferOp>().getHost())
    return Stream::Host;
  size_t inputCount = launch.getRead().size() + launch.getUpdated().size();
  // A launch without inputs uses the copy stream, so that it does not queue
  // behind small kernels that are blocked on their inputs.
  if (isBelowByteThreshold(launch, launch.getNumOperands()) &&
      !(isMatmulPredecessor && isMatmulSuccessor))
    return inputCount == 0 ? Stream::Copy : Stream::SmallKernels;
  // A launch whose inputs are small and depend on no matmul, such as that of a
  // dropout mask, can run long before its user.
  bool canRunEarly = !isMatmulSuccessor && inputCount > 0 &&
                     isBelowByteThreshold(launch, inputCount);
  return isMatmulPredecessor && !canRunEarly ? Stream::Compute
                                             : Stream::AuxiliaryCompute;
}

/// Moves every second auxiliary launch in each fragment of `trailingLaunches`
/// to the compute stream, which is idle after the last matmul.
void balanceTrailingLaunches(ArrayRef<LaunchOp> trailingLaunches) {
  bool shouldMoveNext = false;
  Block *fragment = nullptr;
  for (LaunchOp launch : trailingLaunches) {
    if (std::exchange(fragment, launch->getBlock()) != launch->getBlock())
      shouldMoveNext = false;
    if (launch.getStream() == Stream::AuxiliaryCompute &&
        std::exchange(shouldMoveNext, !shouldMoveNext))
      launch.setStream(Stream::Compute);
  }
}

void assignStreams(func::FuncOp function) {
  SmallVector<LaunchOp> launches;
  for (auto fragment : function.getOps<FragmentOp>())
    llvm::append_range(launches, fragment.getLaunches());
  auto matmulPredecessors = findMatmulDependencies(launches, /*forward=*/false);
  auto matmulSuccessors = findMatmulDependencies(launches, /*forward=*/true);
  for (LaunchOp launch : launches)
    launch.setStream(chooseStream(launch, matmulPredecessors.contains(launch),
                                  matmulSuccessors.contains(launch)));
  if (auto lastMatmul = llvm::find_if(llvm::reverse(launches), isMatmulLaunch);
      lastMatmul != launches.rend())
    balanceTrailingLaunches(ArrayRef(lastMatmul.base(), launches.end()));
}

struct AssignStreamsPass : impl::AssignStreamsPassBase<AssignStreamsPass> {
  void runOnOperation() override {
    llvm::for_each(getOperation().getOps<func::FuncOp>(), assignStreams);
  }
};

} // namespace
} // namespace meshwright
