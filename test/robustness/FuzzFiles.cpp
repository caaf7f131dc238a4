// Fuzzes the runtime's readers. It writes its files to the current directory.

#include "program/Encoding.h"
#include "runtime/io/Dataset.h"
#include "runtime/io/Json.h"
#include "runtime/io/SavedTensors.h"
#include "support/Checksum.h"
#include "test/robustness/Fuzzer.h"

#include <fstream>

using namespace meshwright;
using namespace meshwright::runtime;

namespace {

Path writeFile(const char *name, std::string_view content) {
  std::ofstream(name, std::ios::binary) << content;
  return name;
}

void readWeights(const Path &path) {
  constexpr int64_t kMaxElementCount = 1 << 14;
  SavedTensors saved(path, {"model.ids"});
  std::vector<std::byte> bytes;
  for (const auto &[key, tensor] : saved.getTensors()) {
    int64_t count = getElementCount(tensor.shape);
    ShardRegion region =
        ShardRegion::createFlat(count, 0, std::min(count, kMaxElementCount));
    bytes.resize(region.getElementCount() * tensor.type.getByteWidth());
    saved.readRegion(tensor, region, std::nullopt, bytes.data());
  }
}

void readBatches(const std::string &source) {
  program::Program model;
  model.tensors.push_back({.name = "ids",
                           .role = program::Role::Input,
                           .type = ElementType::I64,
                           .shape = {2, 2},
                           .indexLimit = 1000});
  Dataset dataset(model, {.sources = {source}, .shuffle = true});
  std::array<std::byte, 4 * sizeof(int64_t)> batch{};
  for (int64_t step : {int64_t{0}, dataset.getStepsPerEpoch() - 1})
    dataset.readRegion(0, ShardRegion::createFlat(4, 0, 4), step, batch.data());
}

// A checksum mismatch would reject nearly every input before the parser runs,
// so `readProgram` and `readCheckpoint` recompute the checksum as
// docs/reference/formats.md defines it.

void readProgram(std::string_view input) {
  constexpr size_t kLengthOffset = 12, kChecksumOffset = 16, kBodyOffset = 24;
  std::string file(input);
  if (file.size() >= kBodyOffset) {
    auto length = static_cast<uint32_t>(file.size() - kBodyOffset);
    uint64_t bodyChecksum = computeChecksum(input.substr(kBodyOffset));
    std::memcpy(&file[kLengthOffset], &length, sizeof length);
    std::memcpy(&file[kChecksumOffset], &bodyChecksum, sizeof bodyChecksum);
  }
  program::decodeProgram(file, "program");
}

void readCheckpoint(std::string_view input) {
  Json index = Json::parse(input, nullptr, /*allow_exceptions=*/false);
  if (!index.contains("tensors"))
    return readWeights(writeFile(kIndexName, input));
  std::string lines;
  for (const Json &tensor : index["tensors"])
    lines += (lines.empty() ? "" : ",\n") + serializeJson(tensor);
  if (index.contains("metadata"))
    lines += serializeJson(index["metadata"]);
  index["checksum"] = std::format("{:x}", computeChecksum(lines));
  readWeights(writeFile(kIndexName, serializeJson(index)));
}

} // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  using Input = std::string_view;
  static const test::Readers readers{
      {"program", readProgram},
      {"checkpoint", readCheckpoint},
      {"weight-map",
       [](Input input) { readWeights(writeFile("map.json", input)); }},
      {"safetensors",
       [](Input input) {
         readWeights(writeFile("in.safetensors", input));
         readBatches("in.safetensors");
       }},
      {"npy",
       [](Input input) {
         readBatches("ids=" + writeFile("in.npy", input).native());
       }},
      {"npz", [](Input input) { readBatches(writeFile("in.npz", input)); }},
      {"tokens", [](Input input) { readBatches(writeFile("in.bin", input)); }}};
  return test::runReader(readers, data, size);
}
