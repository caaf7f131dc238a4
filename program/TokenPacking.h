// Describes a program that computes only the live tokens of a batch.
//
// The model's inputs are [batch, length, ...]. A token is live if it has a
// label, or if a live token attends to it. The runtime copies the live tokens
// of each sequence to one of a few rows, and derives the inputs below. The
// program therefore accepts any batch size and length whose live tokens fit.

#ifndef MESHWRIGHT_PROGRAM_TOKENPACKING_H
#define MESHWRIGHT_PROGRAM_TOKENPACKING_H

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

namespace meshwright::program {

constexpr const char *kPackedInputPrefix = "packing.";
/// I64 [rowCount, rowLength]: each token's index in its sample, and in the
/// flattened batch.
constexpr const char *kPackedPositionsName = "packing.positions";
constexpr const char *kPackedTokenIndicesName = "packing.token_indices";
/// I64 [rowCount, labelCount]: the labels, and the slot of each one's token in
/// its row. Unused entries are ignored labels.
constexpr const char *kPackedLabelsName = "packing.labels";
constexpr const char *kLabeledSlotsName = "packing.labeled_slots";
/// I64 [rowCount, rowLength]: the inverse of the labeled slots, or -1.
constexpr const char *kLabelIndicesName = "packing.label_indices";
/// Followed by an index into `TokenPacking::masks`. I32 [rowCount, 1,
/// rowLength, 2]: the slots [begin, end) that each token attends to.
constexpr const char *kKeyRangesPrefix = "packing.key_ranges.";

struct PackingSize {
  int64_t rowCount = 1, rowLength = 1;
  /// The number of labels per row.
  int64_t labelCount = 1;
  /// Whether each row is one whole sample without masked keys. Attention then
  /// needs no key ranges.
  bool isDense = false;

  bool isValid() const {
    return rowCount > 0 && labelCount > 0 && labelCount <= rowLength &&
           rowLength <= (int64_t{1} << 30) / rowCount;
  }
  auto operator<=>(const PackingSize &) const = default;
};

struct TokenPacking {
  /// The structure of an attention op in the original positions.
  struct Mask {
    bool isCausal = false;
    /// Query i sees key j only if |i - j| < `window`, unless that is 0.
    int64_t window = 0;

    bool operator==(const Mask &) const = default;
  };

  PackingSize size;
  /// The shape of the model's inputs. A batch must not be longer.
  int64_t batchSize = 1, length = 1;
  /// The FLOPs per label, divided by the FLOPs per token.
  double labelCost = 0;
  /// The number of parts into which ranks and micro-batches divide the rows.
  int64_t partCount = 1;
  /// Whether attention costs nothing for keys outside a range, so that rows may
  /// be much longer than sequences.
  bool skipsMaskedKeys = false;

  /// The inputs that are packed under their own names.
  std::vector<std::string> tokenInputs;
  /// Token i has the label at i + `labelShift` of this input.
  std::string labelInput;
  int64_t labelShift = 0, ignoreIndex = 0;
  /// If not empty: the input that is `maskedValue` for keys that no query sees,
  /// and the input of `nn.sequence_mask`.
  std::string keyMaskInput, positionInput;
  int64_t maskedValue = 0;
  /// Whether a query without keys has a result that a packed program cannot
  /// compute, as with `finite_mask`.
  bool needsVisibleKey = false;
  std::vector<Mask> masks;
};

} // namespace meshwright::program

#endif // MESHWRIGHT_PROGRAM_TOKENPACKING_H
