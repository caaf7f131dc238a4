#include "passes/codegen/nvptx/LaunchConfig.h"

using namespace llvm;
using namespace meshwright::exec;

namespace meshwright {
namespace {

constexpr int64_t kDefaultBlockSize = 256, kMaxBlockSize = 1024;
/// The maximum vectors of a row that a thread keeps in registers between
/// passes.
constexpr int64_t kMaxVectorsInRegisters = 4;
/// The maximum loads in flight per thread, for a row that is not in registers.
constexpr int64_t kMaxUnrollFactor = 8;

/// Aims for 16-byte accesses: eight lanes in half precision, or four in f32.
unsigned chooseLaneCount(const KernelAnalysis &analysis) {
  // Atomics are fastest when a warp's lanes update consecutive elements.
  if (analysis.scatter)
    return 1;
  // The remainder of a long row is processed as scalars.
  if (!analysis.phases.empty() && analysis.groupCount == 0 &&
      analysis.columns > kMaxVectorsInRegisters * kMaxBlockSize)
    return 8;
  if (!analysis.isElementwise())
    return std::gcd<int64_t>(analysis.columns, 8);
  int64_t narrowAccessSurplus = 0;
  KernelOp kernel = analysis.kernel;
  for (mlir::Operation &op : kernel.getRegion().front()) {
    if (auto map = dyn_cast<MapOp>(op);
        map && map.getFunction() == exec::Function::Random16)
      narrowAccessSurplus = INT32_MAX;
    const StridedIndexMap *access = findAccess(op);
    if (access && !isa<GlobalIndexOp>(op) && !access->isBroadcast()) {
      mlir::Value accessed =
          isa<LoadOp>(op) ? op.getResult(0) : op.getOperand(0);
      narrowAccessSurplus += getByteWidth(accessed.getType()) < 4 ? 1 : -1;
    }
  }
  return std::gcd<int64_t>(analysis.constantStrideLength,
                           narrowAccessSurplus >= 0 ? 8 : 4);
}

/// Returns whether all loads are column-major, as in a column sum. A warp must
/// then span eight rows to use all of each 32-byte sector.
bool hasColumnMajorLoads(const KernelAnalysis &analysis) {
  KernelOp kernel = analysis.kernel;
  return all_of(kernel.getOps<LoadOp>(), [&](LoadOp load) {
    auto strides =
        load.getIndexMap().getStrides({analysis.rows, analysis.columns});
    return strides && (*strides)[0] == 1 && (*strides)[1] > 1;
  });
}

/// An optimizer update that roughly fits in L2 is faster with evict-first
/// accesses. A larger one is slower.
bool isSmallUpdate(const KernelAnalysis &analysis) {
  constexpr int64_t kMaxElementCount = 1 << 21;
  KernelOp kernel = analysis.kernel;
  return analysis.rows == 1 && analysis.columns <= kMaxElementCount &&
         any_of(analysis.elementStores, [&](StoreOp store) {
           return any_of(kernel.getOps<LoadOp>(), [&](LoadOp load) {
             return load.getPointer() == store.getPointer();
           });
         });
}

int64_t roundUpThreadCount(int64_t vectorCount) {
  return static_cast<int64_t>(vectorCount < kWarpSize
                                  ? PowerOf2Ceil(vectorCount)
                                  : alignTo(vectorCount, kWarpSize));
}

} // namespace

LaunchConfig chooseLaunchConfig(const KernelAnalysis &analysis,
                                bool deterministic) {
  LaunchConfig config{chooseLaneCount(analysis)};
  int64_t vectorCount = analysis.columns / config.laneCount,
          blockSize = kDefaultBlockSize;
  config.isSmallUpdate = isSmallUpdate(analysis);
  config.partitionsTableRows = analysis.scatter && deterministic;
  if (analysis.isElementwise() || analysis.scatter) {
    config.threadsPerRow =
        roundUpThreadCount(std::min(vectorCount, kDefaultBlockSize));
    if (!analysis.scatter || config.partitionsTableRows)
      blockSize = config.threadsPerRow;
  } else if (!analysis.phases.empty() && analysis.groupCount == 0 &&
             hasColumnMajorLoads(analysis)) {
    config.threadsPerRow =
        std::min<int64_t>(roundUpThreadCount(vectorCount), 4);
    config.vectorsPerThread =
        divideCeilSigned(vectorCount, config.threadsPerRow);
    config.keepsRowInRegisters =
        config.vectorsPerThread <= kMaxVectorsInRegisters;
    blockSize = kDefaultBlockSize / 2;
  } else if (!analysis.phases.empty() ||
             (deterministic &&
              vectorCount <= kMaxVectorsInRegisters * kMaxBlockSize)) {
    int64_t targetVectorCount =
        std::min(divideCeilSigned(vectorCount, 2 * kDefaultBlockSize),
                 kMaxVectorsInRegisters);
    config.threadsPerRow = std::min(
        roundUpThreadCount(divideCeilSigned(vectorCount, targetVectorCount)),
        kMaxBlockSize);
    config.vectorsPerThread =
        divideCeilSigned(vectorCount, config.threadsPerRow);
    blockSize =
        analysis.groupCount > 0 ? 2 * kDefaultBlockSize : kDefaultBlockSize;
    // A row that fills an SM's registers leaves memory idle during its
    // computation. Two rows per SM that are reloaded from L2 overlap their
    // loads with each other's computation.
    config.keepsRowInRegisters =
        config.threadsPerRow <= kMaxBlockSize / 2 || analysis.groupCount > 0;
  } else {
    config.threadsPerRow = roundUpThreadCount(std::min(vectorCount, kWarpSize));
  }
  if (!config.keepsRowInRegisters) {
    config.unrollFactor = divideCeilSigned(
        config.vectorsPerThread,
        divideCeilSigned(config.vectorsPerThread, kMaxUnrollFactor));
    config.vectorsPerThread = static_cast<int64_t>(
        alignTo(config.vectorsPerThread, config.unrollFactor));
  }
  config.tileCount = divideCeilSigned(vectorCount, config.threadsPerRow *
                                                       config.vectorsPerThread);
  config.rowsPerBlock = std::max<int64_t>(blockSize / config.threadsPerRow, 1);
  config.groupCount =
      analysis.groupCount > 0 ? analysis.groupCount
      : config.partitionsTableRows
          ? kDefaultBlockSize
          : divideCeilSigned(analysis.rows, config.rowsPerBlock);
  config.rowsPerThreadGroup =
      config.partitionsTableRows
          ? analysis.rows
          : divideCeilSigned(analysis.rows,
                             config.groupCount * config.rowsPerBlock);
  return config;
}

} // namespace meshwright
