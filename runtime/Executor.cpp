#include "runtime/Executor.h"

#include "runtime/io/Dataset.h"
#include "support/Format.h"

using namespace meshwright::program;

namespace meshwright::runtime {

SharedLibrary loadCudaModule() {
  SharedLibrary driver(
      "libcuda.so.1",
      "there is no GPU with an NVIDIA driver here; use --device cpu");
  return SharedLibrary::loadModule(
      "cuda", "cannot load the CUDA back end, which needs CUDA 13, cuBLASLt, "
              "NCCL and cuDNN both to build and to run");
}

static std::unique_ptr<Backend> createBackend(const Program &program,
                                              const Rank &rank,
                                              const ExecutorOptions &options) {
  if (program.device == Device::Cpu)
    return createCpuBackend(program, rank, options);
  return std::unique_ptr<Backend>(
      loadCudaModule().findSymbol<decltype(meshwrightMakeCudaBackend)>(
          "meshwrightMakeCudaBackend")(program, rank, options));
}

Executor::Executor(const Program &program, const Rank &rank,
                   const ExecutorOptions &options)
    : selectedProgram(&program), rank(rank),
      shardTables{{&program, getRankShards(program, rank.getIndex())}},
      shardTable(&shardTables.at(&program)),
      deviceBackend(createBackend(program, rank, options)) {}

void Executor::selectProgram(const Program &program) {
  deviceBackend->selectProgram(program);
  auto [entry, isNew] = shardTables.try_emplace(&program);
  if (isNew)
    entry->second = getRankShards(program, rank.getIndex());
  selectedProgram = &program;
  shardTable = &entry->second;
  residentBatchId.reset();
}

void Executor::unloadProgram(const Program &program) {
  deviceBackend->unloadProgram(program);
  shardTables.erase(&program);
}

void Executor::run(Section section) {
  deviceBackend->enqueue(section);
  deviceBackend->wait();
}

void Executor::feed(const Dataset &dataset, int64_t step) {
  if (residentBatchId == dataset.getBatchId(step))
    return;
  feed([&](const Shard &shard, std::byte *buffer) {
    dataset.readRegion(shard.tensor, shard.region, step, buffer);
  });
  residentBatchId = dataset.getBatchId(step);
}

void Executor::feed(
    const std::function<void(const Shard &, std::byte *)> &writeShard) {
  residentBatchId.reset();
  deviceBackend->beginInputs();
  for (size_t tensor = 0; tensor < shardTable->size(); ++tensor)
    if (getProgram().tensors[tensor].role == Role::Input)
      for (const Shard &shard : (*shardTable)[tensor])
        writeShard(shard, deviceBackend->getInputBuffer(shard.address));
  deviceBackend->endInputs();
}

int64_t Executor::readStepCount() {
  auto steps = readScalar<int64_t>(Role::Counter, kStepCounterName);
  if (!steps)
    throw RunError(std::format(
        "the program has no counter \"{}\"; recompile it", kStepCounterName));
  return *steps;
}

std::vector<Report> Executor::readMetrics(int64_t first, int64_t count) {
  std::array<Report, kMetricsRingSize> ring{};
  deviceBackend->read({MemorySpace::Device, getRankProgram().metricsOffset},
                      std::as_writable_bytes(std::span(ring)));
  std::vector<Report> result(count);
  for (int64_t i = 0; i < count; ++i)
    result[i] = ring[(first + i) % kMetricsRingSize];
  return result;
}

std::vector<ScalarOutputs> Executor::readScalarOutputs(int64_t first,
                                                       int64_t count) {
  std::vector<ScalarOutputs> result(count);
  const std::vector<std::string> &names = getProgram().scalarOutputNames;
  auto tensor = findTensor(getProgram(), Role::Statistic, kScalarOutputsName);
  if (!tensor)
    return result;
  std::vector<float> ring(kMetricsRingSize * names.size());
  const Shard &shard = getShards(*tensor).at(0);
  MutableBytes bytes = std::as_writable_bytes(std::span(ring));
  deviceBackend->read(shard.address,
                      bytes.first(std::min<size_t>(bytes.size(), shard.bytes)));
  for (int64_t i = 0; i < count; ++i)
    for (size_t output = 0; output < names.size(); ++output)
      result[i].emplace_back(
          names[output],
          ring[(first + i) % kMetricsRingSize * names.size() + output]);
  return result;
}

void Executor::read(const Shard &shard, std::vector<std::byte> &bytes) {
  bytes.resize(shard.bytes);
  deviceBackend->read(shard.address, bytes);
}

void Executor::write(const Shard &shard, Bytes bytes) {
  if (getProgram().tensors[shard.tensor].role == Role::Input)
    residentBatchId.reset();
  deviceBackend->write(shard.address, bytes.first(shard.bytes));
}

void Executor::writeTensor(int32_t tensor, Bytes globalData) {
  if (getProgram().tensors[tensor].role == Role::Weight)
    hostState.base.removeWeight(getProgram().tensors[tensor].name);
  int64_t elementBytes = getElementByteWidth(getProgram().tensors[tensor].type);
  std::vector<std::byte> localData;
  for (const Shard &shard : (*shardTable)[tensor]) {
    if (ContiguousRun run = shard.region.getRunAt(0);
        run.count == shard.region.getElementCount()) {
      write(shard, globalData.subspan(run.globalIndex * elementBytes));
      continue;
    }
    localData.resize(shard.bytes);
    extractRegion(shard.region, elementBytes, globalData.data(),
                  localData.data());
    write(shard, localData);
  }
}

} // namespace meshwright::runtime
