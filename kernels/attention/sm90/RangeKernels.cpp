// FlashAttention in which each query attends to one range of keys, as in packed
// sequences and sliding windows. Heads have up to 64 * BOX_COUNT columns.
//
// A block is one warpgroup that computes one tile, and visits only the tiles
// that its ranges overlap. The work per tile varies widely, so the GPU's
// scheduler balances the load, and the blocks on an SM hide each other's
// latencies.

#pragma clang force_cuda_host_device begin
#include "kernels/attention/KeyRanges.h"
#include "kernels/attention/ScoreModifiers.h"
#include "kernels/attention/sm90/TileRing.h"

namespace meshwright::flash::sm90 {
namespace {

/// Consecutive blocks have the same rows, so that heads share their keys in L2.
TileOrigin getTileOrigin(int block, int headCount, int rowCount) {
  int tile = block / headCount, tileCount = getTileCount(rowCount);
  return {tile / tileCount, block % headCount, tile % tileCount * kTileRows};
}

/// A block's tile of queries, and the tiles of keys that it attends to. These
/// start at the first attended key, which need not be aligned.
struct QueryTile {
  explicit QueryTile(const RangeParameters &p)
      : origin(getTileOrigin(getBlockIndex(), p.headCount, p.queryLength)),
        keys(TileRanges::load(p, origin.sample, origin.row)),
        keyTileCount(getTileCount(keys.any.end - keys.any.begin)),
        kvHead(origin.head / (p.headCount / p.kvHeadCount)) {
    unrollLoop<2>([&](int half) {
      rowRanges[half] = loadKeyRange(p, origin.sample, getQuery(half));
    });
  }

  int getQuery(int half) const { return origin.row + getRowInTile(half); }
  TileOrigin getKeyTile(unsigned index) const {
    return {origin.sample, kvHead,
            keys.any.begin + static_cast<int>(index) * kTileRows};
  }
  ScoreModifier<kTileRows, false> getModifier(const RangeParameters &p,
                                              int keyTile) const {
    return {p, origin.sample, origin.head, getQuery(0),
            getKeyTile(keyTile).row};
  }
  float *getLogSumExp(const RangeParameters &p, int half) const {
    return p.logSumExp +
           (int64_t{origin.sample} * p.headCount + origin.head) *
               p.queryLength +
           getQuery(half);
  }

  /// Scales `scores` to base 2, subtracts `offsets`, and applies the mask.
  void prepareScores(const RangeParameters &p, ScoreTile &scores, int keyTile,
                     const float (&offsets)[2]) const {
    scores.forEach([&](float &x, int half, int) {
      x = x * (p.scale * kLog2e) - offsets[half];
    });
    int firstKey = getKeyTile(keyTile).row;
    if (keys.all.begin <= firstKey && firstKey + kTileRows <= keys.all.end)
      return;
    firstKey += getLaneColumn();
    scores.forEach([&](float &x, int half, int column) {
      bool isAttended = column >= rowRanges[half].begin - firstKey &&
                        column < rowRanges[half].end - firstKey;
      x = isAttended ? x : kMaskedScore;
    });
  }

  TileOrigin origin;
  TileRanges keys;
  int keyTileCount, kvHead;
  KeyRange rowRanges[2];
};

/// Streams `leading`, if it has a map, and then `first` and `second` for each
/// tile of keys.
struct KeyLoader {
  const QueryTile &queries;
  const TensorMap *leading, *first, *second;

  static int getExtraBytes(unsigned) { return 0; }
  void operator()(unsigned index, WideTile tile, uint32_t barrier) const {
    if (leading && index-- == 0)
      return tile.issueLoad({leading, queries.origin}, barrier);
    tile.issueLoad(
        {index % 2 == 0 ? first : second, queries.getKeyTile(index / 2)},
        barrier);
  }
};

void runForward(const RangeParameters &p) {
  QueryTile queries(p);
  TileRing<kForwardRing, KeyLoader> ring({{&p.q, queries.origin}},
                                         2 * queries.keyTileCount,
                                         {queries, nullptr, &p.k, &p.v});
  WideTile q = ring.getResident(0);
  OnlineSoftmax softmax;
  WideAccumulator<kBoxCount> out;
  ring.waitForResidents();
  for (int tile = 0; tile < queries.keyTileCount; ++tile) {
    ScoreTile scores;
    q.issueMultiplyTransposed(scores, ring.acquire(2 * tile));
    waitForWgmma<0>(scores);
    ring.release(2 * tile);
    queries.getModifier(p, tile).modifyScores(scores);
    queries.prepareScores(p, scores, tile, softmax.offsets);
    if (softmax.update(scores))
      unrollLoop<kBoxCount>([&](int box) { softmax.rescale(out.boxes[box]); });
    out.issueAccumulate(scores.roundToHalf(), ring.acquire(2 * tile + 1));
    waitForWgmma<0>();
    out.fence();
    ring.release(2 * tile + 1);
  }
  OnlineSoftmax::Result results[2] = {softmax.finalizeRow(0),
                                      softmax.finalizeRow(1)};
  unrollLoop<kBoxCount>([&](int box) {
    out.boxes[box].forEach(
        [&](float &x, int half, int) { x *= results[half].factor; });
  });
  out.store(q, 1, p.out, queries.origin);
  unrollLoop<2>([&](int half) {
    if (queries.getQuery(half) < p.queryLength && getLaneColumn() == 0)
      *queries.getLogSumExp(p, half) = results[half].logSumExp;
  });
  waitForTmaStores();
}

void writeStatistics(const RangeParameters &p, const QueryTile &queries,
                     const float (&log2SumExp)[2], const float (&deltas)[2]) {
  auto [sample, head, row] = queries.origin;
  int tileCount = getTileCount(p.queryLength);
  RangeStatistics &statistics =
      p.statistics[(int64_t{sample} * p.headCount + head) * tileCount +
                   row / kTileRows];
  if (getLaneColumn() == 0)
    unrollLoop<2>([&](int half) {
      statistics.log2SumExp[getRowInTile(half)] = log2SumExp[half];
      statistics.deltas[getRowInTile(half)] = deltas[half];
      statistics.ranges[getRowInTile(half)] = queries.rowRanges[half];
    });
  if (head == 0 && getThreadIndex() == 0)
    p.tileKeys[sample * tileCount + row / kTileRows] = queries.keys.any;
}

void runBackwardQueries(const RangeParameters &p) {
  QueryTile queries(p);
  TileRing<kBackwardQueriesRing, KeyLoader> ring(
      {{&p.q, queries.origin}, {&p.dOut, queries.origin}},
      1 + 2 * queries.keyTileCount, {queries, &p.out, &p.v, &p.k});
  WideTile q = ring.getResident(0), dOut = ring.getResident(1);
  float log2SumExp[2], deltas[2] = {};
  unrollLoop<2>([&](int half) {
    log2SumExp[half] = queries.getQuery(half) < p.queryLength
                           ? *queries.getLogSumExp(p, half) * kLog2e
                           : 0;
  });
  ring.waitForResidents();
  WideTile out = ring.acquire(0);
  unrollLoop<kBoxCount>([&](int box) {
    float dots[2];
    computeRowDots(dOut.getBox(box).load(), out.getBox(box).load(), dots);
    unrollLoop<2>([&](int half) { deltas[half] += dots[half]; });
  });
  fenceProxyAsync();
  ring.release(0);
  writeStatistics(p, queries, log2SumExp, deltas);

  WideAccumulator<kBoxCount> dQ;
  for (int tile = 0; tile < queries.keyTileCount; ++tile) {
    WideTile v = ring.acquire(2 * tile + 1), k = ring.acquire(2 * tile + 2);
    ScoreTile scores, dScores;
    q.issueMultiplyTransposed(scores, k);
    dOut.issueMultiplyTransposed(dScores, v);
    waitForWgmma<1>(scores);
    ScoreTile probabilities = scores;
    ScoreModifier modifier = queries.getModifier(p, tile);
    modifier.modifyScores(probabilities);
    queries.prepareScores(p, probabilities, tile, log2SumExp);
    probabilities.forEach([](float &x, int, int) { x = exp2(x); });
    fenceAccumulator(probabilities);
    waitForWgmma<0>(dScores);
    probabilities.forEach([&](float &x, int half, int column) {
      x *= dScores.at(half, column) - deltas[half];
    });
    modifier.storeBiasGradient(probabilities, 1);
    modifier.applyChainRule(probabilities);
    dQ.issueAccumulate(probabilities.roundToHalf(), k);
    waitForWgmma<0>();
    dQ.fence();
    ring.release<2>(2 * tile + 1);
  }
  dQ.store(q, p.scale, p.dQ, queries.origin);
  waitForTmaStores();
}

/// Streams dO, and then Q with its statistics, for each of `tiles` in each of
/// the query heads from `firstHead`.
struct QueryLoader {
  const RangeParameters &p;
  int sample, firstHead;
  KeyRange tiles;

  static RangeStatistics &getStatistics(unsigned step) {
    return static_cast<RangeStatistics *>(__builtin_assume_aligned(
        sharedMemory + kBackwardKeysRing.getStatisticsOffset(kBoxCount),
        1024))[step % 2];
  }
  static int getExtraBytes(unsigned index) {
    return static_cast<int>(index % 2 * sizeof(RangeStatistics));
  }
  TileOrigin getQueryTile(unsigned step) const {
    unsigned tileCount = tiles.end - tiles.begin;
    return {sample, firstHead + static_cast<int>(step / tileCount),
            (tiles.begin + static_cast<int>(step % tileCount)) * kTileRows};
  }
  void operator()(unsigned index, WideTile tile, uint32_t barrier) const {
    unsigned step = index / 2;
    TileOrigin origin = getQueryTile(step);
    tile.issueLoad({index % 2 == 0 ? &p.dOut : &p.q, origin}, barrier);
    if (index % 2 == 1)
      issueTmaLoad(getSharedAddress(&getStatistics(step)), &p.statisticsMap, 0,
                   0, origin.row / kTileRows,
                   sample * p.headCount + origin.head, barrier);
  }
};

/// Zeroes the elements of `probabilities`, whose rows are the keys from
/// `firstKey`, that their query does not attend to.
void maskKeyRows(ScoreTile &probabilities, const RangeStatistics &statistics,
                 int firstKey) {
  bool isPartlyMasked = false;
  unrollLoop<kTileRows / 32>([&](int i) {
    KeyRange range = statistics.ranges[32 * i + getLaneIndex()];
    isPartlyMasked |=
        range.begin > firstKey || range.end < firstKey + kTileRows;
  });
  if (voteAny(isPartlyMasked))
    probabilities.forEach([&](float &x, int half, int column) {
      KeyRange range = statistics.ranges[getLaneColumn() + column];
      int key = firstKey + getRowInTile(half);
      x = range.begin <= key && key < range.end ? x : 0;
    });
}

void runBackwardKeys(const RangeParameters &p) {
  constexpr int kOutputBoxCount = kBoxCount < kMaxKeyGradientBoxes
                                      ? kBoxCount
                                      : kMaxKeyGradientBoxes,
                kBlocksPerTile = kBoxCount / kOutputBoxCount;
  TileOrigin origin = getTileOrigin(getBlockIndex() / kBlocksPerTile,
                                    p.kvHeadCount, p.keyLength);
  int firstBox = getBlockIndex() % kBlocksPerTile * kOutputBoxCount;
  int queryTileCount = getTileCount(p.queryLength),
      headsPerKvHead = p.headCount / p.kvHeadCount;
  KeyRange tiles =
      findOverlappingRanges(queryTileCount, origin.row, [&](int tile) {
        return p.tileKeys[origin.sample * queryTileCount + tile];
      });
  int stepCount = headsPerKvHead * (tiles.end - tiles.begin);
  QueryLoader loader{p, origin.sample, origin.head * headsPerKvHead, tiles};
  TileRing<kBackwardKeysRing, QueryLoader> ring(
      {{&p.k, origin}, {&p.v, origin}}, 2 * stepCount, loader);
  WideTile k = ring.getResident(0), v = ring.getResident(1);
  WideAccumulator<kOutputBoxCount> dK, dV;
  ring.waitForResidents();
  for (int step = 0; step < stepCount; ++step) {
    WideTile dOut = ring.acquire(2 * step), q = ring.acquire(2 * step + 1);
    const RangeStatistics &statistics = QueryLoader::getStatistics(step);
    ScoreTile scores, dScores;
    k.issueMultiplyTransposed(scores, q);
    v.issueMultiplyTransposed(dScores, dOut);
    waitForWgmma<1>(scores);
    ScoreTile probabilities = scores;
    TileOrigin queries = loader.getQueryTile(step);
    ScoreModifier<kTileRows, true> modifier(p, origin.sample, queries.head,
                                            origin.row + getRowInTile(0),
                                            queries.row);
    modifier.modifyScores(probabilities);
    probabilities.forEach([&](float &x, int, int column) {
      x = exp2(x * (p.scale * kLog2e) -
               statistics.log2SumExp[getLaneColumn() + column]);
    });
    maskKeyRows(probabilities, statistics, origin.row);
    dV.issueAccumulate(probabilities.roundToHalf(), dOut, firstBox);
    waitForWgmma<kOutputBoxCount>(dScores);
    probabilities.forEach([&](float &x, int half, int column) {
      x *= dScores.at(half, column) -
           statistics.deltas[getLaneColumn() + column];
    });
    modifier.applyChainRule(probabilities);
    dK.issueAccumulate(probabilities.roundToHalf(), q, firstBox);
    waitForWgmma<0>();
    dK.fence();
    dV.fence();
    // The next load of the statistics must not overtake the reads above.
    fenceProxyAsync();
    ring.release<2>(2 * step);
  }
  dK.store(k, p.scale, p.dK, origin, firstBox);
  dV.store(v, 1, p.dV, origin, firstBox);
  waitForTmaStores();
}

} // namespace
#pragma clang force_cuda_host_device end

/// Limits the registers so that as many blocks fit on an SM as its shared
/// memory allows, up to `maxBlockCount`.
#define KERNEL(name, ring, maxBlockCount)                                      \
  extern "C" __attribute__((                                                   \
      global, launch_bounds(kThreadsPerTile,                                   \
                            getBlocksPerSm(ring, maxBlockCount)))) void        \
  name(const __attribute__((grid_constant)) RangeParameters p)

constexpr int getBlocksPerSm(RingShape ring, int maxBlockCount) {
  int blockCount = (228 << 10) / (ring.getSharedBytes(kBoxCount) + 1024);
  maxBlockCount -= kModifiesScores ? 1 : 0;
  return blockCount < maxBlockCount ? blockCount : maxBlockCount;
}

KERNEL(flashForward, kForwardRing, 5) { runForward(p); }

/// Also writes `p.statistics` and `p.tileKeys`, so it must run before
/// `flashBackwardKeys`.
KERNEL(flashBackwardQueries, kBackwardQueriesRing, 4) { runBackwardQueries(p); }

KERNEL(flashBackwardKeys, kBackwardKeysRing, 3) { runBackwardKeys(p); }

} // namespace meshwright::flash::sm90
