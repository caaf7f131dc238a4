// FlashAttention-2 (Dao, 2023) with a precomputed dropout mask or key ranges,
// for sm_80 and later. The backward pass is two kernels, one for dQ and one for
// dK and dV. Each recomputes the attention probabilities, so neither needs
// atomics, and the results are bitwise reproducible.

#pragma clang force_cuda_host_device begin
#include "kernels/attention/KeyRanges.h"
#include "kernels/attention/ScoreModifiers.h"
#include "kernels/attention/sm80/Tiles.h"

namespace meshwright::flash::sm80 {
namespace {

/// Consecutive blocks process the same head, so that they share its streamed
/// tensors in L2.
WarpTile getWarpTile(const Parameters &p, int rowCount, int headCount,
                     bool isReversed) {
  int tileCount = getTileCount(rowCount);
  int tile = getBlockIndex() % tileCount, head = getBlockIndex() / tileCount;
  return {head / headCount, head % headCount,
          isReversed ? tileCount - 1 - tile : tile, rowCount, p.headDim};
}

/// Returns the index of `query` in `logSumExp` and `deltas`.
int64_t getQueryIndex(const Parameters &p, int sample, int head, int query) {
  return (int64_t{sample} * p.headCount + head) * p.queryLength + query;
}

/// Issues the copies of the mask words of a tile. Out-of-range queries and keys
/// are clamped.
void fetchMasks(const Parameters &p, int sample, int head, int firstQuery,
                int firstKey, TileMetadata &metadata) {
  int query = getThreadIndex() / 2, word = getThreadIndex() % 2;
  int row = min(firstQuery + query, p.queryLength - 1);
  int column =
      min(firstKey + word * kKeysPerWord, p.keyLength - 1) / kKeysPerWord;
  if (p.keyRanges.start) {
    KeyRange range = loadKeyRange(p, sample, row);
    auto getKeysBelow = [&](int key) {
      int count = key - column * kKeysPerWord;
      return count <= 0 ? 0 : ~0U >> (kKeysPerWord - min(count, kKeysPerWord));
    };
    metadata.attentionMask[word][query] =
        getKeysBelow(range.end) & ~getKeysBelow(range.begin);
    metadata.keepMask[word][query] = ~0U;
    return;
  }
  issueAsyncCopy(metadata.keepMask[word][query],
                 p.keepMask.getRowPointer(sample, head, row)[column]);
  if (p.attentionMask.start)
    issueAsyncCopy(metadata.attentionMask[word][query],
                   p.attentionMask.getRowPointer(sample, head, row)[column]);
}

bool hasMask(const Parameters &p) {
  return p.attentionMask.start || p.keyRanges.start;
}

/// Extends `rows` to the start of a tile and the end of a mask word.
KeyRange alignRows(KeyRange rows) {
  return {rows.begin / kTileRows * kTileRows,
          (rows.end + kKeysPerWord - 1) / kKeysPerWord * kKeysPerWord};
}

KeyRange findKeys(const Parameters &p, const WarpTile &queries) {
  if (p.keyRanges.start)
    return alignRows(
        TileRanges::load(p, queries.sample, queries.tileStart).any);
  return {0, p.causal ? min(queries.tileStart + kTileRows, p.keyLength)
                      : p.keyLength};
}

KeyRange findQueries(const Parameters &p, const WarpTile &keys) {
  if (p.keyRanges.start)
    return alignRows(
        findOverlappingRanges(p.queryLength, keys.tileStart, [&](int query) {
          return loadKeyRange(p, keys.sample, query);
        }));
  return {p.causal ? keys.tileStart : 0, p.queryLength};
}

/// Returns the mask word of `query` for the keys from `key` on, including the
/// causal mask.
uint32_t getUnmaskedKeys(const Parameters &p, const TileMetadata &metadata,
                         int query, int key) {
  uint32_t bits =
      hasMask(p)
          ? metadata.attentionMask[getMaskWord(key)][getIndexInTile(query)]
          : ~0U;
  if (!p.causal || query >= key + kKeysPerWord - 1)
    return bits;
  return query < key ? 0 : bits & ((2U << (query - key)) - 1);
}

/// Whether a warp's subtile of scores is fully masked or fully unmasked. Each
/// lane holds the mask word of one query.
struct MaskSummary {
  MaskSummary(const Parameters &p, const TileMetadata &metadata, int firstQuery,
              int queryCount, int key) {
    if (!hasMask(p) && (!p.causal || firstQuery >= key + kKeysPerWord - 1))
      return;
    word = getUnmaskedKeys(p, metadata,
                           firstQuery + getLaneIndex() % queryCount, key);
    isFullyUnmasked = !voteAny(~word);
    isFullyMasked = !voteAny(word);
  }
  uint32_t word = ~0U;
  bool isFullyUnmasked = true, isFullyMasked = false;
};

/// The mask bits of a lane's scores, when the rows are queries.
struct QueryMajorBits {
  explicit QueryMajorBits(auto getRowWord)
      : words{getRowWord(getLaneRow()) >> getLaneColumn(),
              getRowWord(getLaneRow() + 8) >> getLaneColumn()} {}
  bool operator()(int half, int column) const {
    return words[half] & 1U << column;
  }
  uint32_t words[2];
};

/// The mask bits of a lane's scores, when the rows are keys.
struct KeyMajorBits {
  KeyMajorBits(auto getColumnWord, const WarpTile &keys) {
    unrollLoop<8>([&](int i) {
      words[i] = getColumnWord(getLaneColumn() + i / 2 * 8 + i % 2) >>
                 keys.getRow(0) % kKeysPerWord;
    });
  }
  bool operator()(int half, int column) const {
    return words[column / 8 * 2 + column % 2] & 1U << 8 * half;
  }
  uint32_t words[8];
};

void applyMask(Scores &scores, const auto &isUnmasked) {
  scores.forEach([&](float &x, int half, int column) {
    x = isUnmasked(half, column) ? x : kMaskedScore;
  });
}

/// Calls `visit(scores, isKept, keys, values, modifier)` for each subtile of
/// keys that is not fully masked. Each row's entry of `offsets` is subtracted
/// from its scores.
void forEachKeySubtile(const Parameters &p, const WarpTile &warpTile,
                       const float (&offsets)[2], auto visit) {
  OperandFragment<kHeadDim> q = warpTile.load(p.q);
  KeyRange keyRows = findKeys(p, warpTile);
  TileStream stream{p.k,
                    p.v,
                    warpTile.sample,
                    warpTile.head / (p.headCount / p.kvHeadCount),
                    keyRows.begin,
                    keyRows.end,
                    p.headDim};
  auto fetchMetadata = [&](int key, TileMetadata &metadata) {
    fetchMasks(p, warpTile.sample, warpTile.head, warpTile.tileStart, key,
               metadata);
  };
  stream.forEach(fetchMetadata, [&](int key, SharedSubtile keys,
                                    SharedSubtile values,
                                    const TileMetadata &metadata) {
    MaskSummary maskSummary(p, metadata, warpTile.firstWarpRow, 16, key);
    if (maskSummary.isFullyMasked)
      return;
    Scores scores = keys.multiplyTransposed(q);
    ScoreModifier<kKeysPerWord, false> modifier(
        p, warpTile.sample, warpTile.head, warpTile.getRow(0), key);
    modifier.modifyScores(scores);
    scores.forEach([&](float &x, int half, int) {
      x = x * (p.scale * kLog2e) - offsets[half];
    });
    if (!maskSummary.isFullyUnmasked)
      applyMask(scores, QueryMajorBits([&](int row) {
                  return shuffleIndex(maskSummary.word, row);
                }));
    QueryMajorBits isKept([&](int row) {
      return metadata.keepMask[getMaskWord(key)]
                              [getIndexInTile(warpTile.firstWarpRow) + row];
    });
    visit(scores, isKept, keys, values, modifier);
  });
}

} // namespace
#pragma clang force_cuda_host_device end

/// Limits the register count so that `blocksPerSm` blocks fit on one SM.
#define KERNEL(blocksPerSm)                                                    \
  extern "C" __attribute__((global,                                            \
                            launch_bounds(kThreadsPerTile, blocksPerSm))) void

constexpr bool kNeedsFewRegisters = kHeadDim <= 64 && !kModifiesScores;

KERNEL(kNeedsFewRegisters ? 4 : 2) flashForward(Parameters p) {
  WarpTile warpTile =
      getWarpTile(p, p.queryLength, p.headCount, /*isReversed=*/true);
  OnlineSoftmax softmax;
  Accumulator<kHeadDim> out;
  forEachKeySubtile(p, warpTile, softmax.offsets,
                    [&](Scores &scores, QueryMajorBits isKept, SharedSubtile,
                        SharedSubtile values, auto &) {
                      if (softmax.update(scores))
                        softmax.rescale(out);
                      scores.forEach([&](float &x, int half, int column) {
                        x = isKept(half, column) ? x : 0;
                      });
                      values.multiplyAccumulate(out, scores.roundToHalf());
                    });
  float factors[2];
  unrollLoop<2>([&](int half) {
    auto [factor, logSumExp] = softmax.finalizeRow(half);
    factors[half] = factor * p.dropoutScale;
    if (warpTile.isInBounds && getLaneColumn() == 0)
      p.logSumExp[getQueryIndex(p, warpTile.sample, warpTile.head,
                                warpTile.getRow(half))] = logSumExp;
  });
  warpTile.store(out, p.out, [&](int half) { return factors[half]; });
}

/// Also computes `deltas`, so it must run before `flashBackwardKeys`.
KERNEL(kNeedsFewRegisters ? 4 : 2) flashBackwardQueries(Parameters p) {
  WarpTile warpTile =
      getWarpTile(p, p.queryLength, p.headCount, /*isReversed=*/true);
  OperandFragment<kHeadDim> dOut = warpTile.load(p.dOut);
  float deltas[2], log2SumExp[2];
  computeRowDots(dOut, warpTile.load(p.out), deltas);
  unrollLoop<2>([&](int half) {
    int64_t index =
        getQueryIndex(p, warpTile.sample, warpTile.head, warpTile.getRow(half));
    // Factors out `dropoutScale`, which is applied once to the result.
    deltas[half] /= p.dropoutScale;
    log2SumExp[half] = p.logSumExp[index] * kLog2e;
    if (warpTile.isInBounds && getLaneColumn() == 0)
      p.deltas[index] = deltas[half];
  });
  Accumulator<kHeadDim> dQ;
  forEachKeySubtile(
      p, warpTile, log2SumExp,
      [&](Scores &scores, QueryMajorBits isKept, SharedSubtile keys,
          SharedSubtile values, auto &modifier) {
        Scores dProbabilities = values.multiplyTransposed(dOut);
        scores.forEach([&](float &x, int half, int column) {
          float dProbability =
              isKept(half, column) ? dProbabilities.at(half, column) : 0;
          x = exp2(x) * (dProbability - deltas[half]);
        });
        modifier.storeBiasGradient(scores, p.dropoutScale);
        modifier.applyChainRule(scores);
        keys.multiplyAccumulate(dQ, scores.roundToHalf());
      });
  warpTile.store(dQ, p.dQ, [&](int) { return p.scale * p.dropoutScale; });
}

KERNEL(kNeedsFewRegisters ? 3 : 2) flashBackwardKeys(Parameters p) {
  WarpTile warpTile =
      getWarpTile(p, p.keyLength, p.kvHeadCount, /*isReversed=*/false);
  OperandFragment<kHeadDim> k = warpTile.load(p.k), v = warpTile.load(p.v);
  Accumulator<kHeadDim> dK, dV;
  KeyRange queryRows = findQueries(p, warpTile);
  int headsPerKvHead = p.headCount / p.kvHeadCount,
      key = warpTile.firstWarpRow / kKeysPerWord * kKeysPerWord;
  for (int head = warpTile.head * headsPerKvHead;
       head < (warpTile.head + 1) * headsPerKvHead; ++head) {
    TileStream stream{p.q,      p.dOut,          warpTile.sample,
                      head,     queryRows.begin, queryRows.end,
                      p.headDim};
    auto fetchMetadata = [&](int first, TileMetadata &metadata) {
      fetchMasks(p, warpTile.sample, head, first, warpTile.tileStart, metadata);
      int query = getIndexInTile(getThreadIndex());
      bool isFirstHalf = getThreadIndex() < kTileRows;
      issueAsyncCopy(
          (isFirstHalf ? metadata.logSumExp : metadata.deltas)[query],
          (isFirstHalf ? p.logSumExp : p.deltas)[getQueryIndex(
              p, warpTile.sample, head,
              min(first + query, p.queryLength - 1))]);
    };
    stream.forEach(fetchMetadata, [&](int query, SharedSubtile queries,
                                      SharedSubtile dOuts,
                                      const TileMetadata &metadata) {
      MaskSummary maskSummary(p, metadata, query, kKeysPerWord, key);
      if (maskSummary.isFullyMasked)
        return;
      int first = getMaskWord(query) * kKeysPerWord,
          laneQuery = first + getLaneColumn();
      Scores scores = queries.multiplyTransposed(k),
             dScores = dOuts.multiplyTransposed(v);
      ScoreModifier<kKeysPerWord, true> modifier(p, warpTile.sample, head,
                                                 warpTile.getRow(0), query);
      modifier.modifyScores(scores);
      scores.forEach([&](float &x, int, int column) {
        x = x * (p.scale * kLog2e) -
            metadata.logSumExp[laneQuery + column] * kLog2e;
      });
      if (!maskSummary.isFullyUnmasked)
        applyMask(scores, KeyMajorBits(
                              [&](int column) {
                                return shuffleIndex(maskSummary.word, column);
                              },
                              warpTile));
      KeyMajorBits isKept(
          [&](int column) {
            return metadata.keepMask[getMaskWord(key)][first + column];
          },
          warpTile);
      scores.forEach([&](float &x, int half, int column) {
        float probability = exp2(x), &dScore = dScores.at(half, column);
        x = isKept(half, column) ? probability : 0;
        dScore = x * dScore - probability * metadata.deltas[laneQuery + column];
      });
      modifier.applyChainRule(dScores);
      dOuts.multiplyAccumulate(dV, scores.roundToHalf());
      queries.multiplyAccumulate(dK, dScores.roundToHalf());
    });
  }
  warpTile.store(dK, p.dK, [&](int) { return p.scale * p.dropoutScale; });
  warpTile.store(dV, p.dV, [&](int) { return p.dropoutScale; });
}

} // namespace meshwright::flash::sm80
