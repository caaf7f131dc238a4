#include "runtime/session/TokenPacker.h"

#include "runtime/core/Elements.h"
#include "support/Format.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <ranges>

using namespace meshwright::program;

namespace meshwright::runtime {

/// Marks a slot that holds no live token.
static constexpr int64_t kUnusedSlot = -1;

//===----------------------------------------------------------------------===//
// Live tokens
//===----------------------------------------------------------------------===//

const TensorView &TokenPacker::findInput(const std::string &name) const {
  auto found = batch.find(name);
  if (found == batch.end())
    throwInputError(kNoLocation, "the batch has no \"{}\"", name);
  const std::vector<int64_t> &shape = found->second.shape;
  if (name == packing.labelInput && (shape.size() != 2 || shape[0] < 1 ||
                                     shape[1] < 1 || shape[1] > packing.length))
    throwInputError(kNoLocation,
                    "\"{}\" has the shape {}; expected [batch_size, length], "
                    "with a length from 1 to {}",
                    name, shape, packing.length);
  if (name != packing.labelInput &&
      (shape.size() < 2 || shape[0] != batchSize || shape[1] != length))
    throwInputError(
        kNoLocation,
        "\"{}\" has the shape {}, but \"{}\" has [{}, {}]; expected "
        "the same batch size and length",
        name, shape, packing.labelInput, batchSize, length);
  return found->second;
}

std::vector<int64_t> TokenPacker::readIntegers(const std::string &name) const {
  const TensorView &view = findInput(name);
  if (!isIndexType(view.type) || view.shape.size() != 2)
    throwInputError(kNoLocation,
                    "\"{}\" is {}{}; expected a matrix of integers", name,
                    getTypeName(view.type), view.shape);
  std::vector<int64_t> values(getElementCount(view.shape));
  const auto *data = static_cast<const std::byte *>(view.data);
  for (auto [index, value] : std::views::enumerate(values))
    value = view.type == ElementType::I64 ? loadElement<int64_t>(data, index)
                                          : loadElement<int32_t>(data, index);
  return values;
}

TokenPacker::TokenPacker(const TokenPacking &packing, const TensorViews &batch)
    : packing(packing), batch(batch) {
  labels = readIntegers(packing.labelInput);
  batchSize = findInput(packing.labelInput).shape[0];
  length = findInput(packing.labelInput).shape[1];
  isKey.assign(labels.size(), true);
  if (!packing.keyMaskInput.empty()) {
    const TensorView &mask = findInput(packing.keyMaskInput);
    if (mask.shape.size() != 2)
      throwInputError(kNoLocation, "\"{}\" has the shape {}; expected [{}, {}]",
                      packing.keyMaskInput, mask.shape, batchSize, length);
    dispatchElementType(mask.type, [&]<typename T>(T) {
      for (int64_t token = 0; token < std::ssize(isKey); ++token)
        isKey[token] = static_cast<double>(loadElement<T>(
                           static_cast<const std::byte *>(mask.data), token)) !=
                       static_cast<double>(packing.maskedValue);
    });
  }
  isDense = !std::ranges::contains(isKey, false);

  std::vector<int64_t> positions;
  if (!packing.positionInput.empty())
    positions = readIntegers(packing.positionInput);
  for (int64_t begin = 0, end = 1; end <= std::ssize(labels); ++end) {
    bool endsSample = end % length == 0;
    if (endsSample || (!positions.empty() &&
                       static_cast<uint64_t>(positions[end]) !=
                           static_cast<uint64_t>(positions[end - 1]) + 1)) {
      isDense &= endsSample;
      addSequence(std::exchange(begin, end), end);
    }
  }
  std::ranges::stable_sort(sequences, std::greater(), &Sequence::tokenCount);
}

bool TokenPacker::hasLabel(int64_t token) const {
  return token % length + packing.labelShift < length &&
         labels[token + packing.labelShift] != packing.ignoreIndex;
}

void TokenPacker::addSequence(int64_t begin, int64_t end) {
  int64_t labeledEnd = end;
  while (labeledEnd > begin && !hasLabel(labeledEnd - 1))
    --labeledEnd;
  if (labeledEnd == begin)
    return;
  if (std::ranges::all_of(packing.masks, &TokenPacking::Mask::isCausal))
    end = labeledEnd;
  Sequence sequence{std::ssize(tokens)};
  for (bool addsKeys : {true, false}) {
    for (int64_t token = begin; token < end; ++token) {
      bool isAttendedTo = isKey[token] && !packing.masks.empty();
      if (isAttendedTo == addsKeys && (addsKeys || hasLabel(token))) {
        tokens.push_back(token);
        sequence.labelCount += hasLabel(token);
      }
    }
    (addsKeys ? sequence.keyCount : sequence.tokenCount) =
        std::ssize(tokens) - sequence.begin;
  }
  sequences.push_back(sequence);
}

std::pair<int32_t, int32_t>
TokenPacker::findKeys(const Sequence &sequence, int64_t query,
                      TokenPacking::Mask mask) const {
  std::span keys = std::span(tokens).subspan(sequence.begin, sequence.keyCount);
  auto countKeysBelow = [&](int64_t token) {
    return static_cast<int32_t>(std::ranges::lower_bound(keys, token) -
                                keys.begin());
  };
  int64_t maxDistance =
      mask.window > 0 ? std::min(mask.window - 1, length) : length;
  return {countKeysBelow(query - maxDistance),
          countKeysBelow(query + (mask.isCausal ? 0 : maxDistance) + 1)};
}

bool TokenPacker::isPackable() const {
  if (!packing.needsVisibleKey)
    return true;
  // A token that is a key sees itself.
  for (const Sequence &sequence : sequences)
    for (int64_t index = sequence.keyCount; index < sequence.tokenCount;
         ++index)
      for (TokenPacking::Mask mask : packing.masks)
        if (auto [begin, end] =
                findKeys(sequence, tokens[sequence.begin + index], mask);
            begin == end)
          return false;
  return true;
}

//===----------------------------------------------------------------------===//
// Sizes
//===----------------------------------------------------------------------===//

int64_t TokenPacker::getMaxSequenceLength() const {
  return sequences.empty() ? 0 : sequences.front().tokenCount;
}

// Each sequence goes to the row with the fewest tokens.
std::vector<TokenPacker::Row> TokenPacker::assignRows(int64_t rowCount) const {
  std::vector<Row> rows(rowCount);
  using RowLoad = std::pair<int64_t, int64_t>;
  std::priority_queue<RowLoad, std::vector<RowLoad>, std::greater<>> loads;
  for (int64_t row = 0; row < rowCount; ++row)
    loads.emplace(0, row);
  for (const Sequence &sequence : sequences) {
    auto [tokenCount, row] = loads.top();
    loads.pop();
    rows[row].push_back(sequence);
    loads.emplace(tokenCount + sequence.tokenCount, row);
  }
  return rows;
}

PackingSize TokenPacker::computeSize(int64_t rowCount) const {
  PackingSize size{rowCount};
  for (const Row &row : assignRows(rowCount)) {
    int64_t tokenCount = 0, labelCount = 0;
    for (const Sequence &sequence : row) {
      tokenCount += sequence.tokenCount;
      labelCount += sequence.labelCount;
    }
    size.rowLength = std::max(size.rowLength, tokenCount);
    size.labelCount = std::max(size.labelCount, labelCount);
  }
  return size;
}

std::optional<PackingSize> TokenPacker::computeDenseSize() const {
  if (!isDense)
    return std::nullopt;
  PackingSize size{batchSize, length, 1, /*isDense=*/true};
  for (const Sequence &sequence : sequences)
    size.labelCount = std::max(size.labelCount, sequence.labelCount);
  return size;
}

bool TokenPacker::fitsIn(const PackingSize &size) const {
  std::optional<PackingSize> required =
      size.isDense ? computeDenseSize() : computeSize(size.rowCount);
  return required && required->rowCount == size.rowCount &&
         required->labelCount <= size.labelCount &&
         (size.isDense ? required->rowLength == size.rowLength
                       : required->rowLength <= size.rowLength);
}

//===----------------------------------------------------------------------===//
// Packed inputs
//===----------------------------------------------------------------------===//

template <typename T>
std::span<T> TokenPacker::createInput(const std::string &name,
                                      std::vector<int64_t> shape) {
  auto count = static_cast<size_t>(getElementCount(shape));
  auto *data =
      reinterpret_cast<T *>(buffers.emplace_back(count * sizeof(T)).data());
  packedBatch[name] = {std::is_same_v<T, int64_t> ? ElementType::I64
                                                  : ElementType::I32,
                       std::move(shape), data};
  return {data, count};
}

// An unused slot repeats a real token, whose values the model can compute with.
void TokenPacker::writeTokenInputs(std::span<const int64_t> slotTokens) {
  const PackingSize &size = packing.size;
  auto sources = slotTokens | std::views::transform([&](int64_t token) {
                   return token != kUnusedSlot ? token
                          : tokens.empty()     ? 0
                                               : tokens.front();
                 });
  for (const std::string &name : packing.tokenInputs) {
    TensorView view = findInput(name);
    int64_t tokenBytes = getElementCount(std::span(view.shape).subspan(2)) *
                         getElementByteWidth(view.type);
    std::vector<std::byte> &buffer = buffers.emplace_back();
    for (int64_t token : sources)
      buffer.append_range(std::span(static_cast<const std::byte *>(view.data) +
                                        token * tokenBytes,
                                    tokenBytes));
    view.shape[0] = size.rowCount;
    view.shape[1] = size.rowLength;
    view.data = buffer.data();
    packedBatch[name] = view;
  }
  std::ranges::copy(sources,
                    createInput<int64_t>(kPackedTokenIndicesName,
                                         {size.rowCount, size.rowLength})
                        .begin());
  std::ranges::transform(sources,
                         createInput<int64_t>(kPackedPositionsName,
                                              {size.rowCount, size.rowLength})
                             .begin(),
                         [&](int64_t token) { return token % length; });
}

void TokenPacker::writeLabels(std::span<const int64_t> slotTokens) {
  auto [rowCount, rowLength, labelCount, _] = packing.size;
  std::span packedLabels =
                createInput<int64_t>(kPackedLabelsName, {rowCount, labelCount}),
            slots =
                createInput<int64_t>(kLabeledSlotsName, {rowCount, labelCount}),
            indices =
                createInput<int64_t>(kLabelIndicesName, {rowCount, rowLength});
  std::ranges::fill(packedLabels, packing.ignoreIndex);
  std::ranges::fill(indices, -1);
  for (int64_t row = 0; row < rowCount; ++row)
    for (int64_t slot = 0, index = 0; slot < rowLength; ++slot)
      if (int64_t token = slotTokens[row * rowLength + slot];
          token != kUnusedSlot && hasLabel(token)) {
        packedLabels[row * labelCount + index] =
            labels[token + packing.labelShift];
        slots[row * labelCount + index] = slot;
        indices[row * rowLength + slot] = index++;
      }
}

void TokenPacker::writeKeyRanges(size_t maskIndex, std::span<const Row> rows) {
  int64_t rowLength = packing.size.rowLength;
  auto bound =
      createInput<int32_t>(kKeyRangesPrefix + std::to_string(maskIndex),
                           {std::ssize(rows), 1, rowLength, 2})
          .begin();
  for (const Row &row : rows) {
    int32_t slot = 0;
    for (const Sequence &sequence : row) {
      for (int64_t query :
           std::span(tokens).subspan(sequence.begin, sequence.tokenCount)) {
        auto [begin, end] = findKeys(sequence, query, packing.masks[maskIndex]);
        *bound++ = slot + begin;
        *bound++ = slot + end;
      }
      slot += static_cast<int32_t>(sequence.tokenCount);
    }
    // An unused slot attends to itself.
    for (; slot < rowLength; ++slot) {
      *bound++ = slot;
      *bound++ = slot + 1;
    }
  }
}

TensorViews TokenPacker::packBatch() {
  const PackingSize &size = packing.size;
  if (!isPackable())
    throwInputError(
        kNoLocation,
        "a labeled token attends to no key, which this model cannot "
        "compute when packed; select a program without --pack");
  if (!fitsIn(size)) {
    PackingSize required = computeSize(size.rowCount);
    throwInputError(
        kNoLocation,
        "the batch needs {} slots and {} labels in each of {} rows, "
        "but the program has {} and {}{}; select a larger program",
        required.rowLength, required.labelCount, size.rowCount, size.rowLength,
        size.labelCount,
        size.isDense ? ", for whole samples without padding" : "");
  }
  packedBatch = batch;
  std::vector<int64_t> slotTokens(size.rowCount * size.rowLength, kUnusedSlot);
  if (size.isDense) {
    std::ranges::iota(slotTokens, 0);
  } else {
    std::vector<Row> rows = assignRows(size.rowCount);
    for (auto [index, row] : std::views::enumerate(rows)) {
      auto slot = slotTokens.begin() + index * size.rowLength;
      for (const Sequence &sequence : row)
        slot = std::copy_n(tokens.begin() + sequence.begin, sequence.tokenCount,
                           slot);
    }
    for (size_t index = 0; index < packing.masks.size(); ++index)
      writeKeyRanges(index, rows);
  }
  writeTokenInputs(slotTokens);
  writeLabels(slotTokens);
  return std::move(packedBatch);
}

} // namespace meshwright::runtime
