#include "runtime/io/Dataset.h"

#include "runtime/io/Random.h"
#include "runtime/io/SampleFile.h"
#include "runtime/io/TokenFile.h"
#include "support/Format.h"

#include <numeric>

using namespace meshwright::program;

namespace meshwright::runtime {
namespace {

/// Optional arguments of Hugging Face models that change the result. If a data
/// file has one, the model must have been exported with it.
constexpr std::array kOptionalInputNames{"attention_mask",
                                         "decoder_attention_mask",
                                         "position_ids", "token_type_ids"};

/// A 0-d tensor counts as one row.
int64_t getRowCount(const std::vector<int64_t> &shape) {
  return shape.empty() ? 1 : shape[0];
}

std::span<const int64_t> getRowShape(const std::vector<int64_t> &shape) {
  return std::span(shape).subspan(shape.empty() ? 0 : 1);
}

int64_t getRowSize(const Tensor &input) {
  return std::max<int64_t>(1, getElementCount(getRowShape(input.shape)));
}

void fillElements(ElementType type, int64_t value, int64_t count,
                  std::byte *destination) {
  dispatchElementType(type, [&]<typename T>(T) {
    for (int64_t i = 0; i < count; ++i)
      storeElement(destination, i, static_cast<T>(value));
  });
}

uint64_t createInstanceId() {
  static std::atomic<uint64_t> nextId;
  return nextId++;
}

} // namespace

Dataset::Dataset(const Program &program, const DataOptions &options)
    : program(&program), shuffle(options.shuffle),
      instanceId(createInstanceId()) {
  for (int32_t i = 0; i < std::ssize(program.tensors); ++i)
    if (program.tensors[i].role == Role::Input)
      inputs.push_back(i);
  if (options.sources.empty())
    return;
  std::optional<std::string> unusedSource;
  for (const std::string &source : options.sources) {
    size_t sourceCount = sources.size();
    openSource(source);
    if (sources.size() == sourceCount)
      unusedSource = source;
  }
  for (int32_t input : inputs) {
    const Tensor &tensor = program.tensors[input];
    if (!sources.contains(input))
      throwInputError(options.sources.front(),
                      "there is no tensor for the input \"{}\", which is {}{}",
                      tensor.name, getTypeName(tensor.type), tensor.shape);
  }
  if (unusedSource)
    throwInputError(*unusedSource,
                    "no tensor in the file has the name of an input; rename "
                    "the tensors, or omit the file");
  countSamples();
}

void Dataset::openSource(const std::string &source) {
  std::string extension = getLowerCaseExtension(source);
  if (extension == ".bin")
    return addTokens(source);
  if (extension == ".jsonl")
    return addSamples(source);
  std::vector<std::string> names;
  for (int32_t input : inputs)
    names.push_back(program->tensors[input].name);
  if (extension != ".npy") {
    std::vector<std::string> requestedNames = names;
    requestedNames.append_range(kOptionalInputNames);
    ArrayMap arrays = extension == ".npz" ? readNpz(source, requestedNames)
                                          : readSafetensors(source);
    for (int32_t input : inputs)
      if (auto array = arrays.extract(program->tensors[input].name))
        addArray(input, std::move(array.mapped()));
    for (const char *name : kOptionalInputNames)
      if (arrays.contains(name) &&
          !std::ranges::contains(program->unusedInputs, name))
        throwInputError(source,
                        "the file has \"{}\", but the model has no such input; "
                        "export the model with it, or remove it from the file",
                        name);
    return;
  }
  size_t separator = source.find('=');
  std::optional<int32_t> input =
      findTensor(*program, Role::Input, source.substr(0, separator));
  if (separator == std::string::npos || !input)
    throwInputError(source,
                    "a .npy file needs an input name; pass it as INPUT=FILE, "
                    "where INPUT is one of {::}",
                    names);
  addArray(*input, readNpy(source.substr(separator + 1)));
}

void Dataset::addArray(int32_t tensor, Array array) {
  const Tensor &input = program->tensors[tensor];
  if (!array.type || !array.type->isConvertibleTo(input.type))
    throwInputError(array.getLocation(),
                    "\"{}\" has type {}, but the model's input has type {}",
                    input.name, array.dtypeName, getTypeName(input.type));
  if (array.shape.size() < input.shape.size() ||
      !std::ranges::equal(getRowShape(array.shape), getRowShape(input.shape)))
    throwInputError(array.getLocation(),
                    "\"{}\" has shape {}, but the model's input has shape {}; "
                    "only dimension 0 may differ",
                    input.name, array.shape, input.shape);
  int64_t rowCount = getRowCount(array.shape);
  addSource(tensor, {std::move(array), rowCount});
}

void Dataset::addTokens(const Path &path) {
  std::vector<TokenInput> tokenInputs = selectTokenInputs(*program);
  if (tokenInputs.empty())
    throwInputError(path.native(),
                    "the model has no integer input for the tokens; pass its "
                    "inputs in a safetensors or .npz file");
  const Tensor &first = program->tensors[tokenInputs.front().tensor];
  Array file =
      readTokenFile(path, std::max<int64_t>(1, first.indexLimit.value_or(1)));
  int64_t tokenCount = (file.shape[0] - tokenInputs.back().offset) /
                       getRowSize(first) * getRowSize(first);
  int64_t tokensPerBatch = getElementCount(first.shape);
  if (tokenCount < std::max<int64_t>(tokensPerBatch, 1))
    throwInputError(path.native(),
                    "the file has {} tokens, too few for a batch of {}; use a "
                    "larger file or a smaller batch",
                    file.shape[0], tokensPerBatch);
  for (auto [tensor, offset] : tokenInputs) {
    const Tensor &input = program->tensors[tensor];
    if (getElementCount(input.shape) != tokensPerBatch)
      throwInputError(path.native(),
                      "the label input \"{}\" has {} elements; expected {}, as "
                      "in the token input \"{}\"",
                      input.name, getElementCount(input.shape), tokensPerBatch,
                      first.name);
    Array array = file;
    array.bytes = file.bytes.subspan(offset * file.type->getByteWidth());
    addSource(tensor, {std::move(array), tokenCount / getRowSize(input)});
  }
}

void Dataset::addSamples(const Path &path) {
  std::vector<std::string> rejectedKeys;
  for (const char *name : kOptionalInputNames)
    if (!findTensor(*program, Role::Input, name) &&
        !std::ranges::contains(program->unusedInputs, name))
      rejectedKeys.emplace_back(name);
  for (auto &[tensor, array] : readSampleFile(path, *program, rejectedKeys))
    addSource(tensor, {.array = array.elements,
                       .rowCount = std::ssize(*array.rowOffsets) - 1,
                       .rowOffsets = array.rowOffsets});
}

void Dataset::addSource(int32_t tensor, Source source) {
  const Tensor &input = program->tensors[tensor];
  int64_t batchRows = getRowCount(input.shape);
  if (source.rowCount < batchRows)
    throwInputError(source.array.getLocation(),
                    "\"{}\" has {} samples, fewer than the batch of {}",
                    input.name, source.rowCount, batchRows);
  if (sources.contains(tensor))
    throwInputError(source.array.getLocation(),
                    "\"{}\" is also in {}; pass each input only once",
                    input.name, sources.at(tensor).array.getLocation());
  source.isConstant = source.rowCount == batchRows || batchRows == 0;
  sources.emplace(tensor, std::move(source));
}

void Dataset::countSamples() {
  auto firstBatched = std::ranges::find_if(
      sources, [](const auto &entry) { return !entry.second.isConstant; });
  if (firstBatched == sources.end()) {
    shuffle = false;
    return;
  }
  const Tensor &first = program->tensors[firstBatched->first];
  batchSize = 0;
  for (auto &[tensor, source] : sources) {
    const std::vector<int64_t> &shape = program->tensors[tensor].shape;
    // An input with the same batch dimension as `first` must have as many
    // samples, even if its file holds exactly one batch. Other inputs, such as
    // a mask, may be constant.
    if (!shape.empty() && shape[0] == getRowCount(first.shape))
      source.isConstant = false;
    if (!source.isConstant)
      batchSize = std::gcd(batchSize, getRowCount(shape));
  }
  auto getRowsPerSample = [&](const Tensor &input) {
    return getRowCount(input.shape) / batchSize;
  };
  sampleCount = firstBatched->second.rowCount / getRowsPerSample(first);
  leadingSampleSize = getElementCount(first.shape) / batchSize;
  for (const auto &[tensor, source] : sources) {
    const Tensor &input = program->tensors[tensor];
    if (!source.isConstant &&
        source.rowCount != sampleCount * getRowsPerSample(input))
      throwInputError(
          source.array.getLocation(),
          "\"{}\" has {} samples, which do not match the {} of \"{}\"",
          input.name, source.rowCount, firstBatched->second.rowCount,
          first.name);
  }
}

std::pair<uint64_t, int64_t> Dataset::getBatchId(int64_t step) const {
  return {instanceId,
          shuffle || padding ? step : getSampleAt(getSamplePosition(step))};
}

uint64_t Dataset::computeFingerprint() const {
  constexpr size_t kMaxBytesPerInput = 16 << 20;
  uint64_t fingerprint = shuffle;
  for (const auto &[tensor, source] : sources)
    fingerprint = splitMix64(fingerprint) ^
                  source.array.computeFingerprint(kMaxBytesPerInput);
  return fingerprint;
}

std::vector<Path> Dataset::listFiles() const {
  std::vector<Path> files;
  for (const auto &[tensor, source] : sources)
    files.push_back(source.array.file->getPath());
  return files;
}

std::optional<int64_t> Dataset::getPosition(int64_t step) const {
  if (leadingSampleSize == 0)
    return std::nullopt;
  return static_cast<int64_t>(getSamplePosition(step) * leadingSampleSize);
}

Dataset Dataset::createResumedCopy(int64_t step, int64_t position) const {
  Dataset copy = *this;
  if (leadingSampleSize == 0)
    return copy;
  copy.instanceId = createInstanceId();
  copy.firstStep = step;
  copy.firstSample =
      position / leadingSampleSize + (position % leadingSampleSize != 0);
  return copy;
}

Dataset Dataset::createPaddedCopy(Padding paddingOptions) const {
  Dataset copy = *this;
  copy.instanceId = createInstanceId();
  copy.padding = paddingOptions;
  return copy;
}

__int128_t Dataset::getSamplePosition(int64_t step) const {
  return static_cast<__int128_t>(step - firstStep) * batchSize + firstSample;
}

int64_t Dataset::getSampleAt(__int128_t position) const {
  auto sample = static_cast<int64_t>(position % sampleCount);
  auto epoch = static_cast<uint64_t>(position / sampleCount);
  return shuffle ? permuteIndex(sample, sampleCount,
                                splitMix64(splitMix64(program->seed) + epoch))
                 : sample;
}

void Dataset::readRegion(int32_t tensor, const ShardRegion &region,
                         int64_t step, std::byte *destination) const {
  const Tensor &input = program->tensors[tensor];
  if (sources.empty())
    return fillWithRandomData(input, program->seed, region, destination);
  const Source &source = sources.at(tensor);
  int64_t sampleSize =
      getElementCount(input.shape) / (source.isConstant ? 1 : batchSize);
  auto copyRun = [&](ContiguousRun run) {
    for (int64_t copiedCount = 0; copiedCount < run.count;) {
      auto [index, offset] =
          std::div(run.globalIndex + copiedCount, sampleSize);
      int64_t count = std::min(run.count - copiedCount, sampleSize - offset);
      std::byte *runDestination =
          destination +
          (run.localIndex + copiedCount) * getElementByteWidth(input.type);
      __int128_t position = getSamplePosition(step) + index;
      bool isPadding = padding && position >= sampleCount;
      int64_t sample = source.isConstant ? 0
                       : isPadding       ? padding->sample
                                         : getSampleAt(position);
      if (isPadding && padding->ignoresLabels && input.masksLoss)
        fillElements(input.type, *input.ignoreIndex, count, runDestination);
      else
        copyElements(tensor, sample * sampleSize + offset, count,
                     runDestination);
      copiedCount += count;
    }
  };
  // A `stat` for every input would dominate a step of a few microseconds.
  constexpr Seconds kFileCheckInterval{1e-3};
  source.array.file->guardRead([&] { region.forEachRun(copyRun); },
                               kFileCheckInterval);
}

void Dataset::convertRun(int32_t tensor, int64_t first, int64_t count,
                         int64_t sample, std::byte *destination) const {
  const Tensor &input = program->tensors[tensor];
  const Array &array = sources.at(tensor).array;
  if (!array.type->convertTo(array.bytes.data() +
                                 first * array.type->getByteWidth(),
                             input.type, destination, count))
    throwInputError(array.getLocation(),
                    "\"{}\" has a value in sample {} that does not fit in {}",
                    input.name, sample, getTypeName(input.type));
}

void Dataset::copyElements(int32_t tensor, int64_t first, int64_t count,
                           std::byte *destination) const {
  const Tensor &input = program->tensors[tensor];
  const Source &source = sources.at(tensor);
  const Array &array = source.array;
  int64_t rowSize = getRowSize(input);
  if (source.rowOffsets) {
    fillElements(input.type, input.ignoreIndex.value_or(0), count, destination);
    for (int64_t row = first / rowSize; row * rowSize < first + count; ++row) {
      int64_t offset = (*source.rowOffsets)[row], rowStart = row * rowSize,
              begin = std::max(first, rowStart),
              end = std::min(first + count,
                             rowStart + (*source.rowOffsets)[row + 1] - offset);
      if (begin < end)
        convertRun(tensor, offset + begin - rowStart, end - begin, row,
                   destination +
                       (begin - first) * getElementByteWidth(input.type));
    }
  } else {
    convertRun(tensor, first, count, first / rowSize, destination);
  }
  if (auto invalid = findInvalidIndex(input, destination, count))
    throwInputError(array.getLocation(),
                    "\"{}\" holds the index {} in sample {}, outside [0, {})",
                    input.name, invalid->value,
                    (first + invalid->position) / getRowSize(input),
                    *input.indexLimit);
}

std::optional<InvalidIndex> findInvalidIndex(const Tensor &input,
                                             const std::byte *elements,
                                             int64_t count) {
  if (!input.indexLimit || !isIndexType(input.type))
    return std::nullopt;
  return dispatchElementType(
      input.type, [&]<typename T>(T) -> std::optional<InvalidIndex> {
        if constexpr (std::is_integral_v<T>) {
          for (int64_t i = 0; i < count; ++i) {
            int64_t value = loadElement<T>(elements, i);
            if ((value < 0 || value >= *input.indexLimit) &&
                value != input.ignoreIndex)
              return InvalidIndex{i, value};
          }
        }
        return std::nullopt;
      });
}

} // namespace meshwright::runtime
