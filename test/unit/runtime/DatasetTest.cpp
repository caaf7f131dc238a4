// Tests reading batches from data files.

#include "test/unit/runtime/Programs.h"

#include <catch2/catch.hpp>
#include <fstream>
#include <numeric>
#include <set>
#include <thread>

using namespace meshwright;
using namespace meshwright::test;
using Catch::Contains;

namespace {

using Integers = std::vector<int64_t>;

Program createProgram(std::vector<Tensor> inputs) {
  return {.tensors = std::move(inputs)};
}

Tensor createIndexInput(const std::string &name, Integers shape) {
  return {name, Role::Input, ElementType::I64, std::move(shape)};
}

NamedArray createIotaArray(const std::string &name, const Integers &shape) {
  std::vector<float> values(getElementCount(shape));
  std::iota(values.begin(), values.end(), 0);
  return {name, ElementType::I64, shape, values};
}

template <typename T = int64_t>
std::vector<T> readBatch(const Dataset &dataset, int32_t tensor,
                         const ShardRegion &region, int64_t step) {
  std::vector<T> values(region.getElementCount());
  dataset.readRegion(tensor, region, step,
                     std::as_writable_bytes(std::span(values)).data());
  return values;
}

ShardRegion getFullRegion(int64_t count) {
  return ShardRegion::createFlat(count, 0, count);
}

template <typename T>
std::string toRawBytes(const std::vector<T> &values) {
  return {reinterpret_cast<const char *>(values.data()),
          values.size() * sizeof(T)};
}

std::string createNpyFile(const std::string &dictionary,
                          const std::string &data) {
  return "\x93NUMPY" +
         toRawBytes<uint16_t>({1, static_cast<uint16_t>(dictionary.size())}) +
         dictionary + data;
}

} // namespace

TEST_CASE("batches are consecutive and wrap around after an epoch") {
  TemporaryDirectory directory;
  Path file = directory / "data.safetensors";
  writeArrays(file,
              {createIotaArray("ids", {5, 2}), createIotaArray("mask", {3}),
               createIotaArray("rate", {})});
  Program program = createProgram({createIndexInput("ids", {2, 2}),
                                   createIndexInput("mask", {3}),
                                   createIndexInput("rate", {})});
  Dataset dataset(program, {{file}});
  CHECK(readBatch(dataset, 0, getFullRegion(4), 1) == Integers{4, 5, 6, 7});
  CHECK(readBatch(dataset, 0, getFullRegion(4), 2) == Integers{8, 9, 0, 1});
  CHECK(readBatch(dataset, 0, {{{2, 0, 2}, {2, 1, 1}}, 0, 2}, 2) ==
        Integers{9, 1});
  CHECK(readBatch(dataset, 1, getFullRegion(3), 7) == Integers{0, 1, 2});
  CHECK(readBatch(dataset, 2, getFullRegion(1), 7) == Integers{0});
  CHECK(dataset.getStepsPerEpoch() == 3);
  CHECK(dataset.getBatchId(0) == dataset.getBatchId(5));
  CHECK(dataset.getBatchId(0) != dataset.getBatchId(1));
}

TEST_CASE(
    "shuffling reads each sample once per epoch, and keeps inputs aligned") {
  TemporaryDirectory directory;
  Path file = directory / "data.safetensors";
  writeArrays(
      file, {createIotaArray("ids", {36, 2}), createIotaArray("labels", {72})});
  Program program = createProgram(
      {createIndexInput("ids", {4, 2}), createIndexInput("labels", {8})});
  Dataset dataset(program, {{file}, /*shuffle=*/true});
  std::array<Integers, 2> epochs;
  for (int64_t step = 0; step < 18; ++step) {
    Integers batch = readBatch(dataset, 0, getFullRegion(8), step);
    REQUIRE(batch == readBatch(dataset, 1, getFullRegion(8), step));
    epochs[step / 9].insert(epochs[step / 9].end(), batch.begin(), batch.end());
  }
  CHECK(epochs[0] != epochs[1]);
  for (const Integers &epoch : epochs)
    CHECK(std::set(epoch.begin(), epoch.end()).size() == 72);
}

TEST_CASE("data that does not match the model's inputs is rejected") {
  TemporaryDirectory directory;
  Path file = directory / "data.safetensors";
  writeArrays(file,
              {createIotaArray("ids", {4, 2}), createIotaArray("few", {2})});
  auto openDataset = [&](std::vector<Tensor> inputs) {
    Dataset(createProgram(std::move(inputs)), {{file}});
  };
  CHECK_THROWS_WITH(openDataset({createIndexInput("idz", {2, 2})}),
                    Contains("no tensor for the input \"idz\""));
  CHECK_THROWS_WITH(openDataset({createIndexInput("ids", {2, 3})}),
                    Contains("has shape [4, 2]"));
  CHECK_THROWS_WITH(openDataset({createIndexInput("ids", {8, 2})}),
                    Contains("fewer than the batch of 8"));
  CHECK_THROWS_WITH(
      openDataset({{"ids", Role::Input, ElementType::F32, {2, 2}}}),
      Contains("has type I64"));
  CHECK_THROWS_WITH(openDataset({createIndexInput("ids", {2, 2}),
                                 createIndexInput("few", {2})}),
                    Contains("do not match"));

  Program program = createProgram({createIndexInput("ids", {2, 2})});
  program.tensors[0].indexLimit = 6;
  program.tensors[0].ignoreIndex = 6;
  Dataset dataset(program, {{file}});
  CHECK_NOTHROW(readBatch(dataset, 0, getFullRegion(4), 0));
  CHECK_THROWS_WITH(readBatch(dataset, 0, getFullRegion(4), 1),
                    Contains("index 7 in sample 3, outside [0, 6)"));
}

TEST_CASE("corrupt safetensors files are rejected") {
  TemporaryDirectory directory;
  Path file = directory / "data.safetensors";
  auto formatEntry = [](const char *shape, const char *offsets) {
    return std::format("{}{}{}{}}}}}", R"({"a":{"dtype":"I32","shape":)", shape,
                       R"(,"data_offsets":)", offsets);
  };
  std::string header =
      GENERATE_COPY(std::string("[]"), std::string(R"({"a":1})"),
                    std::string(100'000, '['), formatEntry("[2]", "[0,8]"),
                    formatEntry("[2]", "[0,4]"), formatEntry("[-1]", "[0,4]"),
                    formatEntry("[1.5]", "[0,4]"), formatEntry("[1]", "[4,0]"),
                    formatEntry("[4294967296,4294967296]", "[0,0]"));
  replaceFile(file, toRawBytes<uint64_t>({header.size()}) + header + "1234");
  CHECK_THROWS_AS(readSafetensors(file), InputError);
  replaceFile(file, toRawBytes<uint64_t>({UINT64_MAX - 3}) + header);
  CHECK_THROWS_WITH(readSafetensors(file), Contains("not a safetensors file"));
}

TEST_CASE("an input can come from a .npy file") {
  TemporaryDirectory directory;
  Path file = directory / "a=b.npy";
  Program program = createProgram({createIndexInput("ids", {2})});
  auto openDataset = [&](const char *dictionary, const Integers &data) {
    replaceFile(file, createNpyFile(dictionary, toRawBytes(data)));
    return Dataset(program, {{"ids=" + file.native()}});
  };
  const char *validHeader =
      "{'descr': '<i8', 'fortran_order': False, 'shape': (3,), }  \n";
  CHECK(readBatch(openDataset(validHeader, {5, 6, 7}), 0, getFullRegion(2),
                  1) == Integers{7, 5});
  CHECK_THROWS_WITH(openDataset(validHeader, {5, 6}), Contains("truncated"));
  CHECK_THROWS_WITH(
      openDataset("{'descr': '<f8', 'fortran_order': False, 'shape': (2,), }",
                  {1, 2}),
      Contains("has type F64"));
  CHECK_THROWS_WITH(openDataset("{'descr': '<i8', 'shape': (x", {1}),
                    Contains("header is malformed"));
  CHECK_THROWS_WITH(Dataset(program, {{"x.npy"}}),
                    Contains("INPUT is one of [ids]"));
}

TEST_CASE("a token file provides tokens and next-token labels") {
  auto createHeader = [](int32_t magic, int32_t version) {
    std::vector<int32_t> fields{magic, version, 7};
    fields.resize(256);
    return toRawBytes(fields);
  };
  std::string tokens16 = toRawBytes<uint16_t>({10, 11, 12, 13, 14, 15, 60000});
  std::string content =
      GENERATE_COPY(std::string(tokens16), createHeader(20240520, 1) + tokens16,
                    createHeader(20240801, 7) +
                        toRawBytes<uint32_t>({10, 11, 12, 13, 14, 15, 60000}));
  TemporaryDirectory directory;
  Path file = directory / "train.bin";
  replaceFile(file, content);
  Program program = createProgram(
      {createIndexInput("ids", {2, 2}), createIndexInput("labels", {4})});
  Dataset dataset(program, {{file}});
  CHECK(readBatch(dataset, 0, getFullRegion(4), 1) == Integers{14, 15, 10, 11});
  CHECK(readBatch(dataset, 1, getFullRegion(4), 1) ==
        Integers{15, 60000, 11, 12});
}

TEST_CASE(
    "random data is normal or uniform, and independent of the shard region") {
  constexpr int64_t kCount = 20'000;
  Program program =
      createProgram({{"x", Role::Input, ElementType::F32, {kCount}},
                     createIndexInput("ids", {kCount})});
  program.tensors[1].indexLimit = 5;
  Dataset dataset(program);
  std::vector<float> x = readBatch<float>(dataset, 0, getFullRegion(kCount), 0);
  CHECK(std::reduce(x.begin(), x.end()) / kCount == Approx(0).margin(0.03));
  CHECK(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / kCount ==
        Approx(1).margin(0.04));
  CHECK(readBatch<float>(dataset, 0, {{{2, 0, 2}, {kCount / 2, 9, 1}}, 0, 2},
                         3) == std::vector{x[9], x[kCount / 2 + 9]});
  Integers ids = readBatch(dataset, 1, getFullRegion(kCount), 0);
  CHECK(std::set(ids.begin(), ids.end()) == std::set<int64_t>{0, 1, 2, 3, 4});
}

TEST_CASE("a token file is not shifted for a model that shifts its labels") {
  TemporaryDirectory directory;
  Path file = directory / "train.bin";
  replaceFile(file, toRawBytes<uint16_t>({10, 11, 12, 13, 14, 15, 16, 17}));
  Program program = createProgram(
      {createIndexInput("labels", {2, 2}), createIndexInput("ids", {2, 2})});
  program.tensors[0].indexLimit = program.tensors[1].indexLimit = 100;
  program.tensors[0].ignoreIndex = -100;
  program.tensors[0].labelShift = 1;
  Dataset dataset(program, {{file}});
  CHECK(readBatch(dataset, 0, getFullRegion(4), 1) == Integers{14, 15, 16, 17});
  CHECK(readBatch(dataset, 1, getFullRegion(4), 1) == Integers{14, 15, 16, 17});
}

TEST_CASE("a data position continues at the next sample of any batch shape") {
  TemporaryDirectory directory;
  Path file = directory / "train.bin";
  std::vector<uint16_t> tokens(64);
  std::ranges::iota(tokens, 0);
  replaceFile(file, toRawBytes(tokens));
  Program before = createProgram({createIndexInput("ids", {3, 2})});
  Program after = createProgram({createIndexInput("ids", {1, 4})});
  std::optional<int64_t> position = Dataset(before, {{file}}).getPosition(3);
  REQUIRE(position == 18);
  Dataset resumed = Dataset(after, {{file}}).createResumedCopy(3, *position);
  CHECK(readBatch(resumed, 0, getFullRegion(4), 3) == Integers{20, 21, 22, 23});
  CHECK(resumed.getPosition(4) == 24);
}

TEST_CASE("reading a data file that was rewritten in place throws") {
  TemporaryDirectory directory;
  Path file = directory / "data.safetensors";
  writeArrays(file, {createIotaArray("ids", {8})});
  Program program = createProgram({createIndexInput("ids", {2})});
  Dataset dataset(program, {{file}});
  CHECK(readBatch(dataset, 0, getFullRegion(2), 0) == Integers{0, 1});
  // Exceeds the check interval and the granularity of modification times.
  std::this_thread::sleep_for(Seconds(0.02));
  std::fstream(file, std::ios::in | std::ios::out).seekp(-1, std::ios::end)
      << 'x' << std::flush;
  for (int64_t step : {1, 2})
    CHECK_THROWS_WITH(readBatch(dataset, 0, getFullRegion(2), step),
                      Contains("was modified"));
}

TEST_CASE("reading a truncated data file throws instead of raising SIGBUS") {
  TemporaryDirectory directory;
  Path file = directory / "data.safetensors";
  writeArrays(file, {createIotaArray("ids", {1 << 16})});
  Program program = createProgram({createIndexInput("ids", {1 << 12})});
  Dataset dataset(program, {{file}});
  std::filesystem::resize_file(file, 0);
  CHECK_THROWS_WITH(readBatch(dataset, 0, getFullRegion(1 << 12), 9),
                    Contains("data.safetensors") && Contains("was modified"));
}
