// Implements OpWindow.h.

#include "passes/fusion/OpWindow.h"

using namespace mlir;
using namespace meshwright::exec;

namespace meshwright {

OpWindow::OpWindow(Operation *first, int maxCallCount) {
  for (Operation *op = first; op && !isa<BeginFragmentOp, ScheduleOp>(op);
       op = op->getNextNode()) {
    if (op->hasTrait<OpTrait::IsTerminator>() ||
        (isa<LibraryCallOp>(op) && maxCallCount-- == 0))
      break;
    positions[op] = ops.size();
    ops.push_back(op);
  }
}

Operation *OpWindow::getLaterOp(Operation *lhs, Operation *rhs) const {
  return !lhs || (rhs && positions.at(rhs) > positions.at(lhs)) ? rhs : lhs;
}

Operation *OpWindow::findNextCall(Operation *op) const {
  do
    op = op->getNextNode();
  while (contains(op) && !isa<LibraryCallOp>(op));
  return op;
}

// Only SSA dependencies are followed. Buffers add none, since a fragment adds
// to each accumulator only once.
std::optional<OpSet> OpWindow::findOpsToSink(const OpSet &sunkOps,
                                             Operation *insertionPoint) const {
  OpSet opsToSink;
  bool sinksCommunication = false;
  for (Operation *op : ops) {
    if (op == insertionPoint)
      break;
    bool isCommunicationOp = isCommunication(op);
    if (sunkOps.contains(op) ||
        llvm::any_of(op->getOperands(), [&](Value operand) {
          return opsToSink.contains(operand.getDefiningOp());
        })) {
      opsToSink.insert(op);
      sinksCommunication |= isCommunicationOp;
    } else if (isCommunicationOp && sinksCommunication) {
      return std::nullopt;
    }
  }
  return opsToSink;
}

} // namespace meshwright
