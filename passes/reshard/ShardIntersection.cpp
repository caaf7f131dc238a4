#include "passes/reshard/ShardIntersection.h"

#include "llvm/ADT/Sequence.h"

#include <algorithm>

using namespace meshwright::dist;

namespace meshwright {

/// Returns the global indices of `shard` in dimension `dim`, as sorted
/// intervals.
static SmallVector<Interval, 1> getGlobalIntervals(ShardRef shard, size_t dim) {
  SmallVector<Interval, 1> intervals{{0, 1}};
  for (const Factor &factor : shard.layout.dims[dim]) {
    Interval owned = factor.getShard(*shard.layout.mesh, shard.coordinate);
    if (owned.size() == 0)
      return {};
    SmallVector<Interval, 1> refined;
    for (Interval interval : intervals) {
      if (owned.size() == factor.size)
        refined.push_back(
            {interval.begin * factor.size, interval.end * factor.size});
      else
        for (int64_t majorIndex : llvm::seq(interval.begin, interval.end))
          refined.push_back({majorIndex * factor.size + owned.begin,
                             majorIndex * factor.size + owned.end});
    }
    intervals = std::move(refined);
  }
  return intervals;
}

namespace {
/// `count` evenly spaced runs of `length` consecutive indices of one dimension.
/// Starts and steps are in the local indices of each shard.
struct StridedRun {
  int64_t sourceStart, targetStart, length;
  int64_t count = 1, sourceStep = 0, targetStep = 0;

  /// Appends the single run `next` if it continues the pattern, and returns
  /// whether it did.
  bool tryAppendRun(const StridedRun &next) {
    if (next.length != length)
      return false;
    if (count == 1) {
      sourceStep = next.sourceStart - sourceStart;
      targetStep = next.targetStart - targetStart;
    }
    if (next.sourceStart != sourceStart + count * sourceStep ||
        next.targetStart != targetStart + count * targetStep)
      return false;
    ++count;
    return true;
  }
};
} // namespace

/// Intersects `source` and `target` in dimension `dim` by merging their sorted
/// intervals.
static SmallVector<StridedRun, 1>
intersectDimension(ShardRef source, ShardRef target, size_t dim) {
  SmallVector<Interval, 1> sourceIntervals = getGlobalIntervals(source, dim);
  SmallVector<Interval, 1> targetIntervals = getGlobalIntervals(target, dim);
  SmallVector<StridedRun, 1> runs;
  // The local indices at which the current intervals begin.
  int64_t sourceOffset = 0, targetOffset = 0;
  const Interval *sourceInterval = sourceIntervals.begin();
  const Interval *targetInterval = targetIntervals.begin();
  while (sourceInterval != sourceIntervals.end() &&
         targetInterval != targetIntervals.end()) {
    int64_t begin = std::max(sourceInterval->begin, targetInterval->begin);
    int64_t end = std::min(sourceInterval->end, targetInterval->end);
    StridedRun run{sourceOffset + begin - sourceInterval->begin,
                   targetOffset + begin - targetInterval->begin, end - begin};
    if (begin < end && (runs.empty() || !runs.back().tryAppendRun(run)))
      runs.push_back(run);
    if (sourceInterval->end == end)
      sourceOffset += (sourceInterval++)->size();
    else
      targetOffset += (targetInterval++)->size();
  }
  return runs;
}

int64_t countCommonIndices(ShardRef source, ShardRef target, size_t dim) {
  int64_t indexCount = 0;
  for (const StridedRun &run : intersectDimension(source, target, dim))
    indexCount += run.count * run.length;
  return indexCount;
}

/// Extends `indexMap` with a minor dimension whose elements are `stride` apart.
/// `start` and `step` are those of `run` in the shard that `indexMap` indexes.
static exec::StridedIndexMap
appendDimension(const exec::StridedIndexMap &indexMap, int64_t start,
                int64_t step, const StridedRun &run, int64_t stride) {
  Shape sizes, strides;
  for (exec::StridedIndexMap::Mode mode : indexMap.modes) {
    sizes.push_back(mode.size);
    strides.push_back(mode.stride);
  }
  sizes.append({run.count, run.length});
  strides.append({step * stride, stride});
  return exec::StridedIndexMap::getStrided(sizes, strides,
                                           indexMap.offset + start * stride);
}

SmallVector<CopyRegion, 1> intersectShards(ShardRef source, ShardRef target) {
  Shape sourceStrides =
      exec::getRowMajorStrides(source.layout.getLocalShape(source.coordinate));
  Shape targetStrides =
      exec::getRowMajorStrides(target.layout.getLocalShape(target.coordinate));
  // The regions are the Cartesian product of the runs of all dimensions.
  SmallVector<CopyRegion, 1> regions(1);
  for (size_t dim : llvm::seq(sourceStrides.size())) {
    SmallVector<CopyRegion, 1> extended;
    for (const StridedRun &run : intersectDimension(source, target, dim))
      for (const CopyRegion &region : regions)
        extended.push_back(
            {appendDimension(region.source, run.sourceStart, run.sourceStep,
                             run, sourceStrides[dim]),
             appendDimension(region.target, run.targetStart, run.targetStep,
                             run, targetStrides[dim])});
    regions = std::move(extended);
  }
  return regions;
}

} // namespace meshwright
