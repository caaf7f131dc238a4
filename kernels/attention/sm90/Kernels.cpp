// The algorithm of ../sm80/Kernels.cpp with TMA, wgmma and warp specialization,
// and with dropout if HAS_DROPOUT. The kernels are persistent: a block
// processes many work items, and loads the tiles of the next during the current
// one.

#pragma clang force_cuda_host_device begin
#include "kernels/attention/OnlineSoftmax.h"
#include "kernels/attention/sm90/Masks.h"

namespace meshwright::flash::sm90 {
namespace {

QueryStatistics *getQueryStatistics(const Parameters &p, TileOrigin origin) {
  return p.statistics +
         (int64_t{origin.sample} * p.headCount + origin.head) *
             getTileCount(p.queryLength) +
         origin.row / kTileRows;
}

/// An out-of-range `row` is clamped to the last query.
float *getLogSumExpPointer(const Parameters &p, TileOrigin origin, int row) {
  return p.logSumExp +
         (int64_t{origin.sample} * p.headCount + origin.head) * p.queryLength +
         min(origin.row + row, p.queryLength - 1);
}

float getDropoutScale(const Parameters &p) {
  return kHasDropout ? p.dropoutScale : 1;
}

/// Consecutive rows of one head: one tile for each consumer warpgroup.
struct WorkItem {
  BlockShape shape;
  TileOrigin start;

  int getEndRow() const { return start.row + shape.getRowCount(); }
  TileOrigin getTile(int consumer) const {
    return {start.sample, start.head, start.row + consumer * kTileRows};
  }

  /// Loads each consumer's tile of each tensor in `maps`, two tiles per stage.
  template <int Count>
  void produceResidentTiles(PipelineState &pipeline,
                            const TensorMap *const (&maps)[Count]) const {
    auto getSource = [&](int tileIndex) {
      return tileIndex < Count * shape.consumerCount
                 ? TileSource{maps[tileIndex % Count],
                              getTile(tileIndex / Count)}
                 : TileSource{};
    };
#pragma unroll
    for (int tileIndex = 0; tileIndex < Count * shape.consumerCount;
         tileIndex += 2)
      pipeline.fill(getSource(tileIndex), getSource(tileIndex + 1));
  }

  /// Moves the tiles of `consumer` from the pipeline into registers.
  template <int Count>
  void
  consumeResidentTiles(PipelineState &pipeline, int consumer,
                       OperandFragment<kHeadDim> (&fragments)[Count]) const {
    int stageCount = (Count * shape.consumerCount + 1) / 2;
    for (int stage = 0; stage < stageCount; ++stage)
      pipeline.acquire();
    unrollLoop<Count>([&](int tensorIndex) {
      unsigned tileIndex = consumer * Count + tensorIndex;
      fragments[tensorIndex] = pipeline.getPrevious(stageCount - tileIndex / 2)
                                   .getTile(tileIndex % 2)
                                   .load();
    });
    // The next TMA writes to these stages must not overtake the loads above.
    fenceProxyAsync();
    for (int remaining = stageCount; remaining > 0; --remaining)
      pipeline.getPrevious(remaining).release();
  }
};

void skipStages(PipelineState &pipeline, int tileCount) {
  for (int tile = 0; tile < tileCount; ++tile)
    pipeline.acquire().release();
}

SharedTile getOutputTile(int index) {
  return {getSharedAddress(getSharedLayout().outputTiles[index])};
}

/// Runs `produce(p, pipeline, item)` on one thread, and `consume(p, pipeline,
/// item, consumer)` on each consumer warpgroup, for each of this block's work
/// items. The first item of a head starts at `firstRow`.
template <BlockShape Shape>
void runPersistentLoop(const Parameters &p, int headCount, int rowCount,
                       int firstRow, auto produce, auto consume) {
  PipelineState::initializeBarriers(Shape);
  PipelineState pipeline;
  // Every second wave assigns items to blocks, and tiles to consumers, in
  // reverse order. That balances the load under a causal mask.
  auto forEachItem = [&](auto visit) {
    unsigned itemsPerHead = Shape.getWorkItemCount(rowCount),
             count = p.batchSize * headCount * itemsPerHead;
    unsigned blockCount = getBlockCount(), block = getBlockIndex();
    int consumer = getWarpgroupIndex();
    for (unsigned first = 0; first + block < count; first += blockCount) {
      unsigned item = first + block, head = item / itemsPerHead;
      visit(WorkItem{Shape,
                     {static_cast<int>(head / headCount),
                      static_cast<int>(head % headCount),
                      firstRow + static_cast<int>(item % itemsPerHead) *
                                     Shape.getRowCount()}},
            consumer);
      block = blockCount - 1 - block;
      consumer = Shape.consumerCount - 1 - consumer;
    }
  };
  // The producer warpgroup releases its spare registers to the consumers.
  constexpr int kInitialRegisterCount = 65536 / Shape.getThreadCount() / 8 * 8,
                kProducerRegisterCount = 32;
  constexpr int kConsumerRegisterCount =
      (kInitialRegisterCount +
       (kInitialRegisterCount - kProducerRegisterCount) / Shape.consumerCount) /
      8 * 8;
  if (getWarpgroupIndex() == Shape.consumerCount) {
    setMaxRegisters<kProducerRegisterCount, /*Increases=*/false>();
    if (getWarpIndex() % 4 == 0 && electLane())
      forEachItem([&](WorkItem item, int) { produce(p, pipeline, item); });
  } else {
    setMaxRegisters<kConsumerRegisterCount, /*Increases=*/true>();
    forEachItem([&](WorkItem item, int consumer) {
      consume(p, pipeline, item, consumer);
    });
    waitForTmaStores();
  }
}

//===----------------------------------------------------------------------===//
// Forward pass and dQ
//===----------------------------------------------------------------------===//

/// Returns the number of key tiles that the queries before `end` attend to.
int getKeyTileCount(const Parameters &p, int end) {
  return getTileCount(p.causal ? min(end, p.keyLength) : p.keyLength);
}

/// If the tiles do not divide evenly into items, the first item is partial,
/// since it has the least work. Its first row is then negative.
int getFirstRow(const Parameters &p, BlockShape shape) {
  return getTileCount(p.queryLength) * kTileRows -
         shape.getWorkItemCount(p.queryLength) * shape.getRowCount();
}

void produceKeyTiles(const Parameters &p, PipelineState &pipeline,
                     WorkItem item) {
  TileOrigin keys{item.start.sample,
                  item.start.head / (p.headCount / p.kvHeadCount), 0};
  for (int remaining = getKeyTileCount(p, item.getEndRow()); remaining > 0;
       --remaining, keys.row += kTileRows)
    pipeline.fill({&p.k, keys}, {&p.v, keys});
}

/// Applies the causal and key length masks, which affect only the last key
/// tile.
void maskLastKeyTile(const Parameters &p, TileOrigin queries,
                     ScoreTile &scores) {
  int first = (getKeyTileCount(p, queries.row + kTileRows) - 1) * kTileRows +
              getLaneColumn();
  scores.forEach([&](float &x, int half, int column) {
    int last = p.causal ? min(queries.row + getRowInTile(half), p.keyLength - 1)
                        : p.keyLength - 1;
    x = column <= last - first ? x : kMaskedScore;
  });
}

void produceForward(const Parameters &p, PipelineState &pipeline,
                    WorkItem item) {
  item.produceResidentTiles(pipeline, {&p.q});
  produceKeyTiles(p, pipeline, item);
}

void consumeForward(const Parameters &p, PipelineState &pipeline, WorkItem item,
                    int consumer) {
  TileOrigin origin = item.getTile(consumer);
  OperandFragment<kHeadDim> loaded[1], &q = loaded[0];
  item.consumeResidentTiles(pipeline, consumer, loaded);
  if (origin.row < 0)
    return skipStages(pipeline, getKeyTileCount(p, item.getEndRow()));
  Masks<QueryMajorBits> masks(p);
  masks.advance(origin, 0);
  OnlineSoftmax softmax;
  Accumulator<kHeadDim> out;
  int tileCount = getKeyTileCount(p, origin.row + kTileRows);
  auto processTile = [&](int tile, bool isLast) {
    PipelineState stage = pipeline.acquire();
    if (!isLast && masks.isNextTileFullyMasked()) {
      masks.advance(origin, (tile + 1) * kTileRows);
      return stage.release();
    }
    ScoreTile probabilities;
    stage.getTile(0).issueMultiplyTransposed(probabilities, q);
    masks.advance(origin, (tile + 1) * kTileRows);
    waitForWgmma<0>(probabilities);
    probabilities.forEach([&](float &x, int half, int) {
      x = x * (p.scale * kLog2e) - softmax.offsets[half];
    });
    if (isLast)
      maskLastKeyTile(p, origin, probabilities);
    masks.applyMask(probabilities, kMaskedScore);
    if (softmax.update(probabilities))
      softmax.rescale(out);
    fenceAccumulator(out);
    stage.getTile(1).issueMultiplyAccumulate(
        out, masks.applyDropout(probabilities).roundToHalf());
    if (isLast)
      return;
    waitForWgmma<0>(out);
    stage.release();
  };
  for (int tile = 0; tile < tileCount - 1; ++tile)
    processTile(tile, /*isLast=*/false);
  processTile(tileCount - 1, /*isLast=*/true);
  OnlineSoftmax::Result results[2] = {softmax.finalizeRow(0),
                                      softmax.finalizeRow(1)};
  waitForWgmma<0>(out);
  pipeline.getPrevious().release();
  waitForTmaStores();
  out.forEach([&](float &x, int half, int) { x *= results[half].factor; });
  getOutputTile(getWarpgroupIndex())
      .store(out, getDropoutScale(p), p.out, origin);
  unrollLoop<2>([&](int half) {
    if (origin.row + getRowInTile(half) < p.queryLength)
      *getLogSumExpPointer(p, origin, getRowInTile(half)) =
          results[half].logSumExp;
  });
  skipStages(pipeline, getKeyTileCount(p, item.getEndRow()) - tileCount);
}

void produceBackwardQueries(const Parameters &p, PipelineState &pipeline,
                            WorkItem item) {
  for (int row = item.start.row < 0 ? -item.start.row : 0;
       row < item.shape.getRowCount(); row += 32)
    asm volatile(
        "prefetch.L2 [%0];" ::"l"(getLogSumExpPointer(p, item.start, row)));
  item.produceResidentTiles(pipeline, {&p.q, &p.dOut, &p.out});
  produceKeyTiles(p, pipeline, item);
}

void consumeBackwardQueries(const Parameters &p, PipelineState &pipeline,
                            WorkItem item, int consumer) {
  TileOrigin origin = item.getTile(consumer);
  OperandFragment<kHeadDim> loaded[3];
  auto &[q, dOut, out] = loaded;
  item.consumeResidentTiles(pipeline, consumer, loaded);
  if (origin.row < 0)
    return skipStages(pipeline, getKeyTileCount(p, item.getEndRow()));
  Masks<QueryMajorBits> masks(p);
  masks.advance(origin, 0);
  float log2SumExp[2], deltas[2];
  // An out-of-range query gets probabilities of 0.
  unrollLoop<2>([&](int half) {
    log2SumExp[half] =
        *getLogSumExpPointer(p, origin, getRowInTile(half)) * kLog2e +
        (origin.row + getRowInTile(half) < p.queryLength ? 0
                                                         : __builtin_inff());
  });
  computeRowDots(dOut, out, deltas);
  // Factors out `dropoutScale`, which is applied once to the result.
  unrollLoop<2>([&](int half) {
    deltas[half] *= kHasDropout ? reciprocal(p.dropoutScale) : 1;
  });

  Accumulator<kHeadDim> dQ;
  int tileCount = getKeyTileCount(p, origin.row + kTileRows);
  auto processTile = [&](int tile, bool isLast) {
    PipelineState stage = pipeline.acquire();
    if (!isLast && masks.isNextTileFullyMasked()) {
      masks.advance(origin, (tile + 1) * kTileRows);
      waitForWgmma<0>(dQ);
      if (tile > 0)
        stage.getPrevious().release();
      return;
    }
    ScoreTile scores, dScores;
    stage.getTile(0).issueMultiplyTransposed(scores, q);
    stage.getTile(1).issueMultiplyTransposed(dScores, dOut);
    masks.advance(origin, (tile + 1) * kTileRows);
    waitForWgmma<1>(scores);
    if (tile > 0)
      stage.getPrevious().release();
    ScoreTile probabilities;
    probabilities.forEach([&](float &x, int half, int column) {
      x = scores.at(half, column) * (p.scale * kLog2e) - log2SumExp[half];
    });
    if (isLast)
      maskLastKeyTile(p, origin, probabilities);
    masks.applyMask(probabilities, kMaskedScore);
    probabilities.forEach([](float &x, int, int) { x = exp2(x); });
    fenceAccumulator(probabilities);
    waitForWgmma<0>(dScores);
    ScoreTile dProbabilities = masks.applyDropout(dScores);
    probabilities.forEach([&](float &x, int half, int column) {
      x *= dProbabilities.at(half, column) - deltas[half];
    });
    stage.getTile(0).issueMultiplyAccumulate(dQ, probabilities.roundToHalf());
  };
  for (int tile = 0; tile < tileCount - 1; ++tile)
    processTile(tile, /*isLast=*/false);
  processTile(tileCount - 1, /*isLast=*/true);
  // The four lanes of a row store the same values.
  unrollLoop<2>([&](int half) {
    getQueryStatistics(p, origin)->log2SumExp[getRowInTile(half)] =
        log2SumExp[half];
    getQueryStatistics(p, origin)->deltas[getRowInTile(half)] = deltas[half];
  });
  waitForWgmma<0>(dQ);
  pipeline.getPrevious().release();
  waitForTmaStores();
  getOutputTile(getWarpgroupIndex())
      .store(dQ, p.scale * getDropoutScale(p), p.dQ, origin);
  skipStages(pipeline, getKeyTileCount(p, item.getEndRow()) - tileCount);
}

//===----------------------------------------------------------------------===//
// dK and dV
//===----------------------------------------------------------------------===//

/// Returns the first query tile that attends to the keys from `key` on.
int getFirstQueryTile(const Parameters &p, int key) {
  return p.causal ? min(key / kTileRows, getTileCount(p.queryLength)) : 0;
}

void produceBackwardKeys(const Parameters &p, PipelineState &pipeline,
                         WorkItem item) {
  item.produceResidentTiles(pipeline, {&p.k, &p.v});
  int headsPerKvHead = p.headCount / p.kvHeadCount;
  for (int head = item.start.head * headsPerKvHead;
       head < (item.start.head + 1) * headsPerKvHead; ++head)
    for (int tile = getFirstQueryTile(p, item.start.row);
         tile < getTileCount(p.queryLength); ++tile) {
      TileOrigin queries{item.start.sample, head, tile * kTileRows};
      pipeline.fill({&p.q, queries}, {&p.dOut, queries},
                    {&p.statisticsMap, {queries.sample, head, tile}});
    }
}

void consumeBackwardKeys(const Parameters &p, PipelineState &pipeline,
                         WorkItem item, int consumer) {
  TileOrigin origin = item.getTile(consumer);
  OperandFragment<kHeadDim> loaded[2];
  auto &[k, v] = loaded;
  item.consumeResidentTiles(pipeline, consumer, loaded);
  Accumulator<kHeadDim> dK, dV;
  int first = getFirstQueryTile(p, origin.row),
      tileCount = getTileCount(p.queryLength) - first;
  Masks<KeyMajorBits> masks(p);
  auto processTile = [&](int head, int tile, bool isFirst) {
    PipelineState stage = pipeline.acquire();
    TileOrigin next{origin.sample, head, (first + tile + 1) * kTileRows};
    if (!isFirst && masks.isNextTileFullyMasked()) {
      masks.advance(next, origin.row);
      waitForWgmma<0>(dK, dV);
      return stage.getPrevious().release();
    }
    ScoreTile scores, dScores;
    stage.getTile(0).issueMultiplyTransposed(scores, k);
    stage.getTile(1).issueMultiplyTransposed(dScores, v);
    // These loads overlap with the wgmma above.
    float log2SumExp[kTileRows], deltas[kTileRows];
    auto loadColumns = [](float (&destination)[kTileRows],
                          const float (&source)[kTileRows]) {
      unrollLoop<kTileRows / 4>([&](int i) {
        destination[i / 2 * 8 + i % 2] =
            source[getLaneColumn() + i / 2 * 8 + i % 2];
      });
    };
    masks.advance(next, origin.row);
    loadColumns(log2SumExp, stage.getStatistics().log2SumExp);
    waitForWgmma<1>(scores);
    if (!isFirst)
      stage.getPrevious().release();
    ScoreTile probabilities;
    probabilities.forEach([&](float &x, int half, int column) {
      x = exp2(scores.at(half, column) * (p.scale * kLog2e) -
               log2SumExp[column]);
    });
    if (p.causal && isFirst)
      probabilities.forEach([&](float &x, int half, int column) {
        x = column >= getRowInTile(half) - getLaneColumn() ? x : 0;
      });
    masks.applyMask(probabilities, 0);
    loadColumns(deltas, stage.getStatistics().deltas);
    masks.negateDropped(probabilities);
    stage.getTile(1).issueMultiplyAccumulate(
        dV, probabilities.roundToHalf</*AppliesRelu=*/kHasDropout>());
    waitForWgmma<1>(dScores);
    probabilities.forEach([&](float &x, int half, int column) {
      float dProbability = dScores.at(half, column), delta = deltas[column];
      x = kHasDropout ? max(x, 0) * dProbability - __builtin_fabsf(x) * delta
                      : x * (dProbability - delta);
    });
    stage.getTile(0).issueMultiplyAccumulate(dK, probabilities.roundToHalf());
  };
  int headsPerKvHead = p.headCount / p.kvHeadCount;
  for (int head = origin.head * headsPerKvHead;
       head < (origin.head + 1) * headsPerKvHead; ++head) {
    skipStages(pipeline, first - getFirstQueryTile(p, item.start.row));
    if (tileCount == 0)
      continue;
    masks.advance({origin.sample, head, first * kTileRows}, origin.row);
    processTile(head, 0, /*isFirst=*/true);
    for (int tile = 1; tile < tileCount; ++tile)
      processTile(head, tile, /*isFirst=*/false);
    waitForWgmma<0>(dK, dV);
    pipeline.getPrevious().release();
  }
  waitForTmaStores();
  getOutputTile(2 * getWarpgroupIndex())
      .store(dK, p.scale * getDropoutScale(p), p.dK, origin);
  getOutputTile(2 * getWarpgroupIndex() + 1)
      .store(dV, getDropoutScale(p), p.dV, origin);
}

} // namespace
#pragma clang force_cuda_host_device end

#define KERNEL(name, shape)                                                    \
  extern "C"                                                                   \
      __attribute__((global, launch_bounds((shape).getThreadCount(), 1))) void \
      name(const __attribute__((grid_constant)) Parameters p)

KERNEL(flashForward, kForwardShape) {
  runPersistentLoop<kForwardShape>(p, p.headCount, p.queryLength,
                                   getFirstRow(p, kForwardShape),
                                   produceForward, consumeForward);
}

KERNEL(flashForwardSmall, kSmallForwardShape) {
  runPersistentLoop<kSmallForwardShape>(p, p.headCount, p.queryLength,
                                        getFirstRow(p, kSmallForwardShape),
                                        produceForward, consumeForward);
}

/// Also writes `p.statistics`, so it must run before `flashBackwardKeys`.
KERNEL(flashBackwardQueries, kBackwardQueriesShape) {
  runPersistentLoop<kBackwardQueriesShape>(
      p, p.headCount, p.queryLength, getFirstRow(p, kBackwardQueriesShape),
      produceBackwardQueries, consumeBackwardQueries);
}

KERNEL(flashBackwardKeys, kBackwardKeysShape) {
  runPersistentLoop<kBackwardKeysShape>(p, p.kvHeadCount, p.keyLength, 0,
                                        produceBackwardKeys,
                                        consumeBackwardKeys);
}

} // namespace meshwright::flash::sm90
