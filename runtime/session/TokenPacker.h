// Packs the live tokens of a padded batch, as program/TokenPacking.h describes.

#ifndef MESHWRIGHT_RUNTIME_SESSION_TOKENPACKER_H
#define MESHWRIGHT_RUNTIME_SESSION_TOKENPACKER_H

#include "runtime/Session.h"

#include <deque>

namespace meshwright::runtime {

class TokenPacker {
public:
  /// Retains both arguments. Throws an `InputError` if `batch` lacks an input,
  /// or if the shapes of its inputs disagree.
  TokenPacker(const program::TokenPacking &packing, const TensorViews &batch);

  int64_t getBatchSize() const { return batchSize; }
  int64_t getLength() const { return length; }
  int64_t getLiveTokenCount() const { return std::ssize(tokens); }
  int64_t getMaxSequenceLength() const;
  /// Returns false if `packing.needsVisibleKey`, and a live query sees no key.
  bool isPackable() const;

  /// Returns the smallest size with `rowCount` rows that the batch fits in.
  program::PackingSize computeSize(int64_t rowCount) const;
  /// Returns the smallest dense size, unless the batch masks a key.
  std::optional<program::PackingSize> computeDenseSize() const;
  bool fitsIn(const program::PackingSize &size) const;

  /// Returns the batch with packed inputs for `packing.size`, which live as
  /// long as this object. Throws an `InputError` if the batch does not fit.
  TensorViews packBatch();

private:
  /// Tokens that attend only to each other: a range of `tokens`, which starts
  /// with the keys in their original order.
  struct Sequence {
    int64_t begin = 0, tokenCount = 0, keyCount = 0, labelCount = 0;
  };
  using Row = std::vector<Sequence>;

  const TensorView &findInput(const std::string &name) const;
  std::vector<int64_t> readIntegers(const std::string &name) const;
  bool hasLabel(int64_t token) const;
  /// Adds the live tokens among those from `begin` to `end`.
  void addSequence(int64_t begin, int64_t end);
  /// Returns the range of the keys of `sequence` that `query` attends to.
  std::pair<int32_t, int32_t> findKeys(const Sequence &sequence, int64_t query,
                                       program::TokenPacking::Mask mask) const;
  std::vector<Row> assignRows(int64_t rowCount) const;

  template <typename T>
  std::span<T> createInput(const std::string &name, std::vector<int64_t> shape);
  void writeTokenInputs(std::span<const int64_t> slotTokens);
  void writeLabels(std::span<const int64_t> slotTokens);
  void writeKeyRanges(size_t maskIndex, std::span<const Row> rows);

  const program::TokenPacking &packing;
  const TensorViews &batch;
  int64_t batchSize = 0, length = 0;
  /// By token, which is an index into the flattened batch.
  std::vector<int64_t> labels;
  std::vector<bool> isKey;
  bool isDense = true;
  std::vector<int64_t> tokens;
  /// The longest comes first.
  std::vector<Sequence> sequences;

  TensorViews packedBatch;
  std::deque<std::vector<std::byte>> buffers;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_SESSION_TOKENPACKER_H
