// Applies the dropout and attention bit masks to a warpgroup's tile of scores.
// Each lane loads 32 bits, one tile ahead. The warp then transposes the bits
// with shuffles, so that each lane has those of the 32 scores that it holds.

#ifndef MESHWRIGHT_KERNELS_ATTENTION_SM90_MASKS_H
#define MESHWRIGHT_KERNELS_ATTENTION_SM90_MASKS_H

#include "kernels/attention/sm90/Pipeline.h"

namespace meshwright::flash::sm90 {

constexpr bool kHasDropout = HAS_DROPOUT;

/// Each mask bit has a lane index and a bit index. Exchanges bit `LaneBit` of
/// the former with bit `IndexBit` of the latter.
template <int LaneBit, int IndexBit>
uint32_t swapIndexBits(uint32_t word) {
  constexpr int kDistance = 1 << IndexBit;
  constexpr uint32_t kLowMask = ~0U / ((1U << kDistance) + 1);
  bool isHigh = getLaneIndex() >> LaneBit & 1;
  uint32_t other = __builtin_rotateleft32(shuffleXor(word, 1 << LaneBit),
                                          isHigh ? -kDistance : kDistance);
  uint32_t ownMask = isHigh ? ~kLowMask : kLowMask;
  return (word & ownMask) | (other & ~ownMask);
}

/// Out-of-range queries and keys are clamped.
inline uint32_t loadMaskWord(const Parameters &p, const BitMask &mask,
                             TileOrigin query, int key) {
  return mask
      .start[query.sample * mask.batchStride + query.head * mask.headStride +
             min(query.row, p.queryLength - 1) * mask.positionStride +
             unsigned(min(key, p.keyLength - 1)) / kKeysPerWord];
}

/// The layout when rows are queries. The four lanes of a fragment row load the
/// two words of each of its two rows.
struct QueryMajorBits {
  void load(const Parameters &p, const BitMask &mask, TileOrigin queries,
            int firstKey) {
    queries.row += getRowInTile(getLaneIndex() / 2 % 2);
    word = loadMaskWord(p, mask, queries,
                        firstKey + getLaneIndex() % 2 * kKeysPerWord);
  }
  uint32_t getLoadedWord() const { return word; }
  uint32_t transposeBits() const {
    return swapIndexBits<0, 1>(swapIndexBits<1, 2>(word));
  }
  static int getBitIndex(int half, int column) {
    return column % 32 + half * 4 + column / 32 * 2;
  }

  uint32_t word = 0;
};

/// The layout when rows are keys. Each lane loads its warp's 16 keys for two
/// queries.
struct KeyMajorBits {
  void load(const Parameters &p, const BitMask &mask, TileOrigin queries,
            int firstKey) {
    unrollLoop<2>([&](int wordIndex) {
      TileOrigin query = queries;
      query.row += wordIndex * 32 + getLaneIndex() / 8 * 8 +
                   getLaneIndex() % 4 * 2 + getLaneIndex() / 4 % 2;
      words[wordIndex] =
          loadMaskWord(p, mask, query, firstKey + getRowInTile(0));
    });
  }
  uint32_t getLoadedWord() const {
    return __nvvm_prmt(words[0], words[1],
                       getRowInTile(0) % kKeysPerWord < 16 ? 0x5410 : 0x7632);
  }
  uint32_t transposeBits() const {
    return swapIndexBits<2, 0>(
        swapIndexBits<3, 1>(swapIndexBits<4, 2>(getLoadedWord())));
  }
  static int getBitIndex(int half, int column) {
    return column / 32 * 16 + half * 8 + column / 8 % 4 * 2 + column % 2;
  }

  uint32_t words[2] = {};
};

/// The masks of the current and the next tile. A no-op without `kHasDropout`.
template <typename Layout>
class Masks {
public:
  explicit Masks(const Parameters &p) : p(p) {}

  /// Makes the prefetched tile current, and prefetches the tile at (`queries`,
  /// `firstKey`).
  void advance(TileOrigin queries, int firstKey) {
    if (!kHasDropout)
      return;
    keepMask = nextKeepMask.transposeBits();
    nextKeepMask.load(p, p.keepMask, queries, firstKey);
    if (!hasAttentionMask())
      return;
    isPartlyMasked = voteAny(~nextAttentionMask.getLoadedWord());
    if (isPartlyMasked)
      attentionMask = nextAttentionMask.transposeBits();
    nextAttentionMask.load(p, p.attentionMask, queries, firstKey);
  }

  /// Refers to the prefetched tile. All threads of the warpgroup must call it.
  bool isNextTileFullyMasked() const {
    return hasAttentionMask() &&
           !voteAnyInWarpgroup(nextAttentionMask.getLoadedWord());
  }

  void applyMask(ScoreTile &scores, float replacement) const {
    if (isPartlyMasked)
      replaceUnless(attentionMask, scores, [=](float) { return replacement; });
  }
  ScoreTile applyDropout(ScoreTile tile) const {
    if (kHasDropout)
      replaceUnless(keepMask, tile, [](float) { return 0.F; });
    return tile;
  }
  /// Records dropout in the sign bit, so that one set of registers provides the
  /// probabilities both before and after dropout.
  void negateDropped(ScoreTile &probabilities) const {
    if (kHasDropout)
      replaceUnless(keepMask, probabilities, [](float x) { return -x; });
  }

private:
  bool hasAttentionMask() const { return kHasDropout && p.attentionMask.start; }
  static void replaceUnless(uint32_t bits, ScoreTile &tile, auto replace) {
    tile.forEach([&](float &x, int half, int column) {
      x = bits & 1U << Layout::getBitIndex(half, column) ? x : replace(x);
    });
  }

  const Parameters &p;
  Layout nextKeepMask, nextAttentionMask;
  uint32_t keepMask = 0, attentionMask = 0;
  bool isPartlyMasked = false;
};

} // namespace meshwright::flash::sm90

#endif // MESHWRIGHT_KERNELS_ATTENTION_SM90_MASKS_H
