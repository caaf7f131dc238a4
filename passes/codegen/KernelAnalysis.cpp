#include "passes/codegen/KernelAnalysis.h"

#include "llvm/ADT/TypeSwitch.h"

#include <numeric>

using namespace llvm;
using namespace meshwright::exec;

namespace meshwright {

const StridedIndexMap *findAccess(mlir::Operation &op) {
  return TypeSwitch<mlir::Operation *, const StridedIndexMap *>(&op)
      .Case<LoadOp, StoreOp, GlobalIndexOp>(
          [](auto access) { return &access.getIndexMap(); })
      .Default(nullptr);
}

KernelAnalysis::KernelAnalysis(KernelOp kernel, int64_t columns)
    : kernel(kernel),
      rows(static_cast<int64_t>(kernel.getRows() * kernel.getColumns()) /
           columns),
      columns(columns), constantStrideLength(columns) {
  int64_t maxIndex = rows * columns;
  for (mlir::Operation &op : kernel.getRegion().front()) {
    size_t depth = 0;
    for (mlir::Value operand : op.getOperands())
      depth = std::max(depth, depths.at(operand));
    if (const StridedIndexMap *access = findAccess(op)) {
      constantStrideLength =
          std::gcd(constantStrideLength, access->getInnermostMode().size);
      maxIndex = std::max(maxIndex, access->offset + access->getSpan());
    }
    TypeSwitch<mlir::Operation *>(&op)
        .Case([&](RowReduceOp reduction) {
          phases.resize(std::max(phases.size(), ++depth));
          phases[depth - 1].push_back(reduction);
        })
        .Case([&](StoreColumnReductionOp reduction) {
          columnReductions.push_back(reduction);
          groupCount = static_cast<int64_t>(reduction.getGroups());
        })
        .Case([&](StoreOp store) {
          (store.getPerRow() ? rowStores : elementStores).push_back(store);
        })
        .Case([&](AtomicMaxOp atomicMax) { atomicMaxima.push_back(atomicMax); })
        .Case([&](ScatterAddOp scatterAdd) { scatter = scatterAdd; });
    for (mlir::Value result : op.getResults())
      depths[result] = depth;
  }
  // The factor of 2 leaves headroom for out-of-range indices before clamping.
  needs64BitIndices = maxIndex > INT32_MAX / 2;
}

} // namespace meshwright
