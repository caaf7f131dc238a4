// Verifiers and accessors of the ops in Launches.td.

#include "dialects/exec/Exec.h"
#include "dialects/exec/OpChecker.h"

using namespace mlir;

namespace meshwright::exec {

LogicalResult FragmentOp::verify() {
  OpChecker check(*this);
  for (Operation &op : *getBody())
    check.require(isa<LaunchOp, FusedGemmOp>(op), "contains '", op.getName(),
                  "'; expected only launches");
  return check;
}

std::vector<LaunchOp> FragmentOp::getLaunches() {
  std::vector<LaunchOp> launches;
  for (Operation &op : *getBody())
    if (auto fusedGemm = dyn_cast<FusedGemmOp>(op))
      llvm::append_range(launches, fusedGemm.getOps<LaunchOp>());
    else
      launches.push_back(cast<LaunchOp>(op));
  return launches;
}

LogicalResult ScheduleOp::verify() {
  int64_t fragmentCount =
      llvm::count_if(*(*this)->getBlock(), [](Operation &op) {
        return isa<BeginFragmentOp, FragmentOp>(op);
      });
  OpChecker check(*this);
  for (TaskAttr task : getTasks())
    check.require(task.getFragment() >= 0 && task.getFragment() < fragmentCount,
                  "runs fragment ", task.getFragment(), "; expected less than ",
                  fragmentCount);
  return check;
}

SmallVector<TaskAttr> ScheduleOp::getTasks() {
  SmallVector<TaskAttr> tasks;
  for (ArrayAttr section : {getInitializeTasks(), getRefreshWeightsTasks(),
                            getGradientTasks(), getUpdateTasks()})
    llvm::append_range(tasks, section.getAsRange<TaskAttr>());
  return tasks;
}

void ScheduleOp::setTasks(ArrayRef<Attribute> tasks) {
  Properties &properties = getProperties();
  for (ArrayAttr *section :
       {&properties.initializeTasks, &properties.refreshWeightsTasks,
        &properties.gradientTasks, &properties.updateTasks}) {
    *section = ArrayAttr::get(getContext(), tasks.take_front(section->size()));
    tasks = tasks.drop_front(section->size());
  }
}

/// Checks that the buffers of `launch` match the operands and results of
/// `call`, in layouts that `call` supports.
static LogicalResult verifyLibraryLaunch(LaunchOp launch, LibraryCallOp call) {
  size_t updatedCount = launch.getUpdated().size();
  OpChecker check(launch);
  check
      .require(
          llvm::equal(call->getOperands(), launch.getRegion().getArguments()),
          "must pass its block arguments, in order, to '", call->getName(), "'")
      .require(updatedCount <= size_t{call.getInPlaceOperand() != nullptr} &&
                   updatedCount >= size_t{call.requiresInPlace()},
               "updates ", updatedCount, " buffers in place, which '",
               call->getName(), "' does not support")
      .requireEqual<size_t>("the number of buffers read or updated",
                            launch.getRead().size() + updatedCount,
                            call->getNumOperands())
      .requireEqual<size_t>("the number of buffers updated or written",
                            updatedCount + launch.getWritten().size(),
                            call->getNumResults());
  if (failed(check))
    return failure();
  for (auto [index, buffer] : llvm::enumerate(launch.getOperands())) {
    Value value = index < call->getNumOperands()
                      ? call->getOperand(index)
                      : call->getResult(index - call->getNumOperands());
    BufferAccessAttr bufferAccess = launch.getBufferAccess(index);
    if (failed(
            check
                .requireSameElementType("buffer " + Twine(index), buffer, value)
                .requireEqual(
                    "the size of the access to buffer " + Twine(index),
                    getIndexMap(bufferAccess).size(), getElementCount(value))))
      return failure();
    check.require(call.supportsLayout(index, getIndexMap(bufferAccess),
                                      bufferAccess.getShift()
                                          ? bufferAccess.getShift().getValue()
                                          : RankDependentInt{}),
                  "accesses buffer ", index, " at ", bufferAccess, ", which '",
                  call->getName(), "' does not support");
  }
  return check;
}

LogicalResult LaunchOp::verifyRegions() {
  OpChecker check(*this);
  check.requireEqual<size_t>("the access count", getBufferAccesses().size(),
                             getNumOperands());
  for (auto [index, buffer, bufferAccess] :
       llvm::zip(llvm::seq(getNumOperands()), getOperands(),
                 getBufferAccesses().getAsRange<BufferAccessAttr>()))
    check.requireInBounds("buffer " + Twine(index), bufferAccess, buffer);
  check.require(getKernel() ? getRegion().empty()
                            : !getRegion().empty() &&
                                  llvm::hasSingleElement(getRegion().front()) &&
                                  isa<LibraryCallOp>(getLibraryCall()),
                "must have either a kernel or a region with one library call");
  if (failed(check) || getKernel())
    return check;
  return verifyLibraryLaunch(*this, cast<LibraryCallOp>(getLibraryCall()));
}

LogicalResult FusedGemmOp::verifyRegions() {
  auto launches = llvm::to_vector(getOps<LaunchOp>());
  if (launches.size() != 2 || getBody()->getOperations().size() != 2 ||
      !isa_and_present<MatmulOp>(launches.front().getLibraryCall()) ||
      !launches.back().getKernel())
    return emitOpError(
        "must hold the launch of a matmul, and then the launch of a kernel");
  return OpChecker(*this).require(
      llvm::is_contained(launches.back().getRead(),
                         launches.front().getOperands().back()),
      "has an epilogue that does not read the result of the matmul");
}

} // namespace meshwright::exec
