// nanoGPT and derived projects write tokens with no header. llm.c writes a
// header of 256 int32 values: a magic number that determines the token width, a
// version, and the token count.

#include "runtime/io/TokenFile.h"

#include "runtime/io/FileSignatures.h"
#include "support/Format.h"

#include <algorithm>
#include <ranges>

using namespace meshwright::program;

namespace meshwright::runtime {
namespace {

/// Returns whether the first elements of `bytes`, read as `Token`, are
/// plausible token IDs. If the real tokens are narrower, adjacent ones combine
/// into values far above `vocabularySize`.
template <typename Token>
bool hasTokenWidth(Bytes bytes, int64_t vocabularySize) {
  constexpr size_t kSampleCount = 1 << 16;
  if (bytes.size() % sizeof(Token) != 0)
    return false;
  Token maxToken = 0;
  for (size_t i = 0; i < std::min(kSampleCount, bytes.size() / sizeof(Token));
       ++i)
    maxToken = std::max(maxToken, loadElement<Token>(bytes.data(), i));
  // Data that has only zeros and ones is equally plausible as 16-bit tokens.
  return maxToken > 1 &&
         maxToken <= static_cast<uint64_t>((vocabularySize - 1) | UINT16_MAX);
}

std::string_view detectTokenType(Bytes bytes, int64_t vocabularySize) {
  if (hasTokenWidth<uint64_t>(bytes, vocabularySize))
    return "U64";
  return hasTokenWidth<uint32_t>(bytes, vocabularySize) ? "U32" : "U16";
}

} // namespace

std::vector<TokenInput> selectTokenInputs(const Program &program) {
  auto candidates =
      std::views::iota(0, static_cast<int32_t>(program.tensors.size())) |
      std::views::filter([&](int32_t index) {
        return program.tensors[index].role == Role::Input &&
               isIndexType(program.tensors[index].type);
      }) |
      std::ranges::to<std::vector>();
  auto extractBest = [&](auto getScore) {
    auto best = std::ranges::max_element(candidates, {}, [&](int32_t index) {
      return getScore(program.tensors[index]);
    });
    int32_t index = *best;
    candidates.erase(best);
    return index;
  };
  if (candidates.empty())
    return {};
  // Prefer an input that indexes an embedding over labels and attention masks.
  int32_t tokenInput = extractBest([](const Tensor &input) {
    return input.indexLimit && !input.ignoreIndex;
  });
  if (candidates.empty() || program.tensors[tokenInput].labelShift)
    return {{tokenInput, 0}};
  int32_t labelInput = extractBest(
      [](const Tensor &input) { return input.labelShift.has_value(); });
  return {{tokenInput, 0},
          {labelInput, 1 - program.tensors[labelInput].labelShift.value_or(0)}};
}

Array readTokenFile(const Path &path, int64_t vocabularySize) {
  constexpr size_t kHeaderBytes = 1024;
  constexpr int32_t kMagic16 = 20240520, kMagic32 = 20240801;
  Array array{.file = std::make_shared<const MappedFile>(path)};
  rejectUnsupportedFormat(*array.file);
  Bytes bytes = array.file->getBytes();
  int32_t magic =
      bytes.size() < kHeaderBytes ? 0 : loadElement<int32_t>(bytes.data());
  bool hasHeader = magic == kMagic16 || magic == kMagic32;
  array.bytes = bytes.subspan(hasHeader ? kHeaderBytes : 0);
  array.dtypeName = !hasHeader          ? detectTokenType(bytes, vocabularySize)
                    : magic == kMagic16 ? "U16"
                                        : "U32";
  array.type = StoredType::findByName(array.dtypeName);
  int64_t elementBytes = array.type->getByteWidth();
  int64_t tokenCount = hasHeader ? loadElement<int32_t>(bytes.data(), 2)
                                 : (std::ssize(bytes) + 1) / elementBytes;
  if (tokenCount * elementBytes != std::ssize(array.bytes))
    throwInputError(path.native(),
                    "the file is truncated or corrupt: it has {} bytes for {} "
                    "tokens of type {}",
                    array.bytes.size(), tokenCount, array.dtypeName);
  array.shape = {tokenCount};
  return array;
}

} // namespace meshwright::runtime
