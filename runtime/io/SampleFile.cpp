#include "runtime/io/SampleFile.h"

#include "runtime/io/FileSignatures.h"
#include "runtime/io/Json.h"
#include "runtime/io/TokenFile.h"

#include <ranges>

using namespace meshwright::program;

namespace meshwright::runtime {
namespace {

constexpr std::string_view kMaskName = "attention_mask";

/// Returns whether `input` is the mask, or the labels of a causal model.
bool hasElementPerToken(const Tensor &input) {
  return input.name == kMaskName || input.labelShift == 1;
}

struct Column {
  std::vector<int64_t> elements, rowOffsets{0};
};

class SampleParser {
public:
  SampleParser(const Program &program,
               std::span<const std::string> rejectedKeys)
      : program(program), rejectedKeys(rejectedKeys) {
    for (const Tensor &tensor : program.tensors)
      allowsPadding |= tensor.role == Role::Input && hasElementPerToken(tensor);
    for (TokenInput input : selectTokenInputs(program) | std::views::take(1))
      tokenName = program.tensors[input.tensor].name;
  }

  void addSample(const Json &sample, const std::string &location) {
    if (!sample.is_object())
      throwInputError(location, "the line is a JSON {}; expected an object",
                      sample.type_name());
    for (const std::string &key : rejectedKeys)
      if (sample.contains(key))
        throwInputError(
            location,
            "the sample has \"{}\", but the model has no such input; "
            "export the model with it, or remove it from the file",
            key);
    for (auto [index, input] : std::views::enumerate(program.tensors)) {
      if (input.role != Role::Input)
        continue;
      std::optional<Json> row = findRow(sample, input);
      bool isInFile = columns.contains(static_cast<int32_t>(index));
      if (sampleCount > 0 && row.has_value() != isInFile)
        throwInputError(location, "the sample {} \"{}\", unlike the first one",
                        row ? "has" : "lacks", input.name);
      if (!row)
        continue;
      appendRow(*row, input, columns[static_cast<int32_t>(index)], location);
      auto tokens = sample.find(tokenName);
      if (hasElementPerToken(input) && tokens != sample.end() &&
          row->size() != tokens->size())
        throwInputError(location, R"("{}" has {} elements, but "{}" has {})",
                        input.name, row->size(), tokenName, tokens->size());
    }
    ++sampleCount;
  }

  std::map<int32_t, Column> columns;

private:
  /// The mask defaults to ones, and a causal model's labels to its tokens.
  std::optional<Json> findRow(const Json &sample, const Tensor &input) const {
    auto tokens = sample.find(tokenName);
    if (sample.contains(input.name))
      return sample.at(input.name);
    if (tokens != sample.end() && input.name == kMaskName)
      return Json(Json::array_t(tokens->size(), 1));
    if (tokens != sample.end() && input.labelShift == 1)
      return *tokens;
    return std::nullopt;
  }

  void appendRow(const Json &row, const Tensor &input, Column &column,
                 const std::string &location) const {
    size_t rank = row.is_array() ? 2 : 1;
    if (input.shape.size() != rank || isFloatType(input.type))
      throwInputError(
          location,
          "\"{}\" is a JSON {}, but the model's input is {}{}; expected an "
          "integer for [batch], or a list for [batch, length]",
          input.name, row.type_name(), getTypeName(input.type), input.shape);
    if (auto length = static_cast<int64_t>(row.size());
        rank == 2 && (length > input.shape[1] ||
                      (length < input.shape[1] && !allowsPadding)))
      throwInputError(
          location, "\"{}\" has {} elements, but the model has {}; {}",
          input.name, length, input.shape[1],
          length > input.shape[1]
              ? "truncate the sample, or export a longer model"
              : "to pad it, export the model with an attention_mask");
    // Iterating over a JSON number yields that number.
    for (const Json &element : row) {
      if (!element.is_number_integer() || element > INT64_MAX)
        throwInputError(location,
                        "\"{}\" has a JSON {} that is not a 64-bit integer",
                        input.name, element.type_name());
      column.elements.push_back(element.get<int64_t>());
    }
    column.rowOffsets.push_back(std::ssize(column.elements));
  }

  const Program &program;
  std::span<const std::string> rejectedKeys;
  std::string tokenName;
  bool allowsPadding = false;
  int64_t sampleCount = 0;
};

} // namespace

std::map<int32_t, RaggedArray>
readSampleFile(const Path &path, const Program &program,
               std::span<const std::string> rejectedKeys) {
  auto file = std::make_shared<const MappedFile>(path);
  SampleParser parser(program, rejectedKeys);
  for (auto [index, range] : getTextContent(*file) | std::views::split('\n') |
                                 std::views::enumerate) {
    std::string_view line(range);
    std::string location = std::format("{}:{}", path.native(), index + 1);
    if (line.find_first_not_of(" \t\r") != std::string_view::npos)
      parseJson(line, location, "the sample", [&](const Json &sample) {
        parser.addSample(sample, location);
      });
  }
  std::map<int32_t, RaggedArray> arrays;
  for (auto &[tensor, column] : parser.columns) {
    std::vector<int64_t> elements = std::move(column.elements);
    Bytes bytes = std::as_bytes(std::span(elements));
    auto buffer = std::make_shared<const MemoryMapping>(
        MemoryMapping::allocate(bytes.size() + 1));
    std::ranges::copy(bytes, buffer->data());
    arrays[tensor] = {{file,
                       buffer,
                       ElementType::I64,
                       "I64",
                       {std::ssize(elements)},
                       Bytes(buffer->data(), bytes.size())},
                      std::make_shared<const std::vector<int64_t>>(
                          std::move(column.rowOffsets))};
  }
  return arrays;
}

} // namespace meshwright::runtime
