#include "test/unit/runtime/Programs.h"

#include "program/Validate.h"

#include <cmath>
#include <numeric>

namespace meshwright::test {

void checkOnRank(bool condition, std::string_view description) {
  if (!condition)
    throw RunError(std::format("check failed: {}", description));
}

ProgramBuilder::ProgramBuilder(Device device, int rankCount) {
  program.device = device;
  program.rankCount = rankCount;
  program.rankPrograms.emplace_back().ranks.resize(rankCount);
  std::iota(getRankProgram().ranks.begin(), getRankProgram().ranks.end(), 0);
  addGroup(getRankProgram().ranks);
  getRankProgram().fragments.resize(4);
  getRankProgram().initialize = {{0}};
  getRankProgram().refreshWeights = {{1}};
  getRankProgram().gradients = {{2}};
  getRankProgram().update = {{3}};
  metricsBuffer = allocate(kMetricsRingSize * sizeof(Report));
  stepCounter =
      addReplicated({kStepCounterName, Role::Counter, ElementType::I64});
  addLaunch(Section::Initialize, ZeroFill{}, {stepCounter.asOutput()});
}

Buffer ProgramBuilder::allocate(int64_t bytes) {
  Buffer buffer{getRankProgram().deviceArenaBytes, bytes};
  getRankProgram().deviceArenaBytes += (bytes + 255) / 256 * 256;
  return buffer;
}

RankDependentInt ProgramBuilder::createRankDependentInt(
    const std::function<int64_t(int)> &getValue) {
  RankValueTable &column = getRankProgram().valueTables.emplace_back();
  for (int rank = 0; rank < program.rankCount; ++rank)
    column.byRank.push_back(getValue(rank));
  return {0, static_cast<int32_t>(getRankProgram().valueTables.size() - 1)};
}

int32_t ProgramBuilder::addGroup(std::vector<int32_t> ranks) {
  program.processGroups.push_back(std::move(ranks));
  return static_cast<int32_t>(program.processGroups.size() - 1);
}

int32_t ProgramBuilder::addTensor(Tensor tensor) {
  program.tensors.push_back(std::move(tensor));
  return static_cast<int32_t>(program.tensors.size() - 1);
}

Buffer ProgramBuilder::addReplicated(const Tensor &tensor) {
  int64_t count = getElementCount(tensor.shape);
  Buffer buffer = allocate(getSizeInBytes(tensor));
  getRankProgram().shardBindings.push_back(
      {.tensorIndex = addTensor(tensor),
       .factors = {{count, count}},
       .end = {count},
       .offset = {buffer.offset},
       .replicaIndex = createRankDependentInt([](int rank) { return rank; })});
  return buffer;
}

Buffer ProgramBuilder::addSharded(const Tensor &tensor,
                                  const std::vector<int64_t> &factors,
                                  size_t shardedFactor) {
  Buffer buffer = allocate(getSizeInBytes(tensor) / program.rankCount);
  TensorShardBinding piece{
      .tensorIndex = addTensor(tensor),
      .end = {getElementCount(factors) / program.rankCount},
      .offset = {buffer.offset}};
  for (int64_t size : factors)
    piece.factors.push_back({size, size});
  int64_t extent = factors[shardedFactor] / program.rankCount;
  piece.factors[shardedFactor] = {
      factors[shardedFactor], extent,
      createRankDependentInt([&](int rank) { return rank * extent; })};
  getRankProgram().shardBindings.push_back(piece);
  return buffer;
}

void ProgramBuilder::addLaunch(Section section, Call call,
                               std::vector<Operand> operands, Stream stream,
                               const std::string &label) {
  if (std::holds_alternative<Collective>(call) ||
      std::holds_alternative<Exchange>(call))
    stream = Stream::Communication;
  getRankProgram().fragments[static_cast<size_t>(section)].launches.push_back(
      {std::move(call), std::move(operands), stream,
       static_cast<int32_t>(program.launchLabels.size())});
  program.launchLabels.push_back(label);
}

void ProgramBuilder::addHostKernel(Section section, HostKernelFunction function,
                                   const std::vector<Operand> &operands,
                                   std::vector<RankDependentInt> scalars,
                                   int64_t blocks) {
  // int3; movabs rax, function; jmp rax
  std::string jump = "\xcc\x48\xb8";
  jump.append(reinterpret_cast<const char *>(&function), sizeof function)
      .append("\xff\xe0");
  KernelCall kernel{static_cast<int32_t>(program.kernels.size()),
                    std::move(scalars)};
  program.kernels.push_back({"jump", Device::Cpu, jump, /*entry=*/1, blocks});
  if (program.device == Device::Cpu)
    return addLaunch(section, kernel, operands, Stream::Compute, "host kernel");

  getRankProgram().hostArenaBytes = getRankProgram().deviceArenaBytes;
  auto addCopy = [&](Operand source, MemorySpace space) {
    source.space = space;
    source.isRead = true;
    source.isWritten = false;
    Operand destination{space == MemorySpace::Host ? MemorySpace::Device
                                                   : MemorySpace::Host,
                        -1,
                        source.offset,
                        source.byteCount,
                        false,
                        true};
    addLaunch(section, Copy{}, {source, destination}, Stream::Copy, "copy");
  };
  std::vector<Operand> hostOperands = operands;
  for (Operand &operand : hostOperands) {
    operand.space = MemorySpace::Host;
    if (operand.isRead)
      addCopy(operand, MemorySpace::Device);
  }
  addLaunch(section, kernel, hostOperands, Stream::Host, "host kernel");
  for (const Operand &operand : operands)
    if (operand.isWritten)
      addCopy(operand, MemorySpace::Host);
}

Program ProgramBuilder::buildProgram() const {
  validateProgram(program, "test");
  return program;
}

namespace {

constexpr int64_t kBatchSize = 12, kInputSize = 3, kOutputSize = 4,
                  kWeightCount = kInputSize * kOutputSize;

float *asFloats(void *operand) { return static_cast<float *>(operand); }

void initializeWeights(void *const *operands, const int64_t *scalars,
                       int64_t first, int64_t last) {
  for (int64_t i = first; i < last; ++i)
    asFloats(operands[0])[i] = static_cast<float>(i + scalars[0]) / 16;
}

/// Operands: y, target, the gradient of y, loss. Scalars: the element count,
/// the gradient's divisor, the loss's divisor.
void computeSquaredError(void *const *operands, const int64_t *scalars, int64_t,
                         int64_t) {
  float sum = 0;
  for (int64_t i = 0; i < scalars[0]; ++i) {
    float error = asFloats(operands[0])[i] - asFloats(operands[1])[i];
    asFloats(operands[2])[i] = 2 * error / static_cast<float>(scalars[1]);
    sum += error * error;
  }
  *asFloats(operands[3]) = sum / static_cast<float>(scalars[2]);
}

/// Operands: weights, momentum, gradient. Scalar: 1 / learning rate.
void applyMomentumSgd(void *const *operands, const int64_t *scalars,
                      int64_t first, int64_t last) {
  for (int64_t i = first; i < last; ++i) {
    float &momentum = asFloats(operands[1])[i];
    momentum = momentum / 2 + asFloats(operands[2])[i];
    asFloats(operands[0])[i] -= momentum / static_cast<float>(scalars[0]);
  }
}

/// Operands: metrics, step, loss, gradient. Scalar: the gradient's element
/// count.
void writeMetrics(void *const *operands, const int64_t *scalars, int64_t,
                  int64_t) {
  float *gradient = asFloats(operands[3]);
  float norm = std::sqrt(
      std::inner_product(gradient, gradient + scalars[0], gradient, 0.F));
  int64_t step = (*static_cast<int64_t *>(operands[1]))++;
  static_cast<Report *>(operands[0])[step % kMetricsRingSize] = {
      *asFloats(operands[2]), norm, 1, 0};
}

struct ForwardPass {
  ForwardPass(ProgramBuilder &builder, InjectedBug bug)
      : localBatchSize(kBatchSize / builder.program.rankCount) {
    x = builder.addSharded(
        {"x", Role::Input, ElementType::F32, {kBatchSize, kInputSize}},
        {kBatchSize, kInputSize}, 0);
    Buffer target = builder.addSharded(
        {"target", Role::Input, ElementType::F32, {kBatchSize, kOutputSize}},
        {kBatchSize, kOutputSize}, 0);
    w = builder.addReplicated({"w",
                               Role::Weight,
                               ElementType::F32,
                               {kInputSize, kOutputSize},
                               "model.mlir:3:8"});
    Buffer y = builder.program.isEvaluation
                   ? builder.addSharded({"y",
                                         Role::Output,
                                         ElementType::F32,
                                         {kBatchSize, kOutputSize}},
                                        {kBatchSize, kOutputSize}, 0)
                   : builder.allocate(target.bytes);
    loss = builder.addReplicated({"loss", builder.program.isEvaluation
                                              ? Role::Output
                                              : Role::Statistic});
    dy = builder.allocate(y.bytes);
    builder.addHostKernel(
        Section::Initialize, initializeWeights, {w.asOutput()},
        {{bug == InjectedBug::WrongInitialValue}}, kWeightCount);
    builder.addLaunch(Section::Gradients,
                      Matmul{.m = localBatchSize,
                             .n = kOutputSize,
                             .k = kInputSize,
                             .a = {0, kInputSize},
                             .b = {0, kOutputSize},
                             .c = {0, kOutputSize}},
                      {x.asInput(), w.asInput(), y.asOutput()}, Stream::Compute,
                      "forward matmul");
    builder.addHostKernel(
        Section::Gradients, computeSquaredError,
        {y.asInput(), target.asInput(), dy.asOutput(), loss.asOutput()},
        {{localBatchSize * kOutputSize},
         {bug == InjectedBug::WrongScale ? localBatchSize : kBatchSize},
         {bug == InjectedBug::WrongLoss ? localBatchSize : kBatchSize}});
    if (builder.program.rankCount > 1)
      builder.addLaunch(Section::Gradients, Collective{},
                        {loss.asInput(), loss.asOutput()},
                        Stream::Communication, "sum of the loss");
  }

  int64_t localBatchSize;
  Buffer x, w, dy, loss;
};

} // namespace

Program createRegressionProgram(Device device, int rankCount, InjectedBug bug) {
  ProgramBuilder builder(device, rankCount);
  ForwardPass model(builder, bug);
  Buffer momentum = builder.addReplicated({"momentum/w",
                                           Role::OptimizerState,
                                           ElementType::F32,
                                           {kInputSize, kOutputSize}});
  Buffer gradient = builder.addReplicated({"w",
                                           Role::Gradient,
                                           ElementType::F32,
                                           {kInputSize, kOutputSize},
                                           "model.mlir:3:8"});
  builder.addLaunch(Section::Initialize, ZeroFill{}, {momentum.asOutput()});
  builder.addLaunch(
      Section::Gradients,
      Matmul{.m = kInputSize,
             .n = kOutputSize,
             .k = model.localBatchSize,
             .a = {0, 1, kInputSize},
             .b = {0, kOutputSize},
             .c = {0, kOutputSize}},
      {model.x.asInput(), model.dy.asInput(), gradient.asOutput()},
      Stream::AuxiliaryCompute, "backward matmul");
  if (rankCount > 1 && bug != InjectedBug::NoAllReduce)
    builder.addLaunch(Section::Gradients, Collective{},
                      {gradient.asInput(), gradient.asOutput()},
                      Stream::Communication, "sum of the gradient");
  builder.addHostKernel(
      Section::Update, applyMomentumSgd,
      {model.w.asInputOutput(), momentum.asInputOutput(), gradient.asInput()},
      {{bug == InjectedBug::WrongLearningRate ? 5 : 4}}, kWeightCount);
  builder.addHostKernel(Section::Update, writeMetrics,
                        {builder.metricsBuffer.asInputOutput(),
                         builder.stepCounter.asInputOutput(),
                         model.loss.asInput(), gradient.asInput()},
                        {{kWeightCount}});
  return builder.buildProgram();
}

Program createRegressionEvaluator(int rankCount) {
  ProgramBuilder builder(Device::Cpu, rankCount);
  builder.program.isEvaluation = true;
  ForwardPass model(builder, InjectedBug::None);
  builder.addHostKernel(Section::Update, writeMetrics,
                        {builder.metricsBuffer.asInputOutput(),
                         builder.stepCounter.asInputOutput(),
                         model.loss.asInput(), model.loss.asInput()},
                        {{0}});
  return builder.buildProgram();
}

void writeRegressionData(const Path &path, int64_t sampleCount) {
  std::vector<float> x = generateRandomValues(sampleCount * kInputSize, 1),
                     w = generateRandomValues(kWeightCount, 2);
  std::vector<float> target(sampleCount * kOutputSize);
  for (int64_t i = 0; i < sampleCount * kOutputSize; ++i)
    for (int64_t k = 0; k < kInputSize; ++k)
      target[i] += x[i / kOutputSize * kInputSize + k] *
                   w[k * kOutputSize + i % kOutputSize];
  writeArrays(
      path, {{"x", ElementType::F32, {sampleCount, kInputSize}, x},
             {"target", ElementType::F32, {sampleCount, kOutputSize}, target}});
}

static std::vector<std::byte>
convertFromFloats(const std::vector<float> &values, ElementType type) {
  std::vector<std::byte> bytes(values.size() * getElementByteWidth(type));
  convertElements(ElementType::F32, std::as_bytes(std::span(values)).data(),
                  type, bytes.data(), std::ssize(values));
  return bytes;
}

void writeFloats(Executor &executor, Buffer buffer, ElementType type,
                 const std::vector<float> &values) {
  writeBuffer(executor, buffer, convertFromFloats(values, type));
}

std::vector<float> readFloats(Executor &executor, Buffer buffer,
                              ElementType type) {
  std::vector<float> values(buffer.bytes / getElementByteWidth(type));
  convertElements(
      type, readBuffer<std::byte>(executor, buffer).data(), ElementType::F32,
      std::as_writable_bytes(std::span(values)).data(), std::ssize(values));
  return values;
}

std::vector<float> generateRandomValues(int64_t count, uint64_t seed) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i)
    values[i] =
        static_cast<float>(splitMix64(splitMix64(seed) + i) % 17) / 8 - 1;
  return values;
}

TemporaryDirectory::TemporaryDirectory() {
  std::string name =
      std::filesystem::temp_directory_path() / "meshwright tést XXXXXX";
  checkOnRank(mkdtemp(name.data()) != nullptr, "mkdtemp");
  path = name;
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

std::string readFileContent(const Path &path) {
  return std::string(MappedFile(path).getCharacters());
}

void writeArrays(const Path &path, const std::vector<NamedArray> &arrays) {
  std::vector<SafetensorsWriter::Entry> entries;
  for (const NamedArray &array : arrays)
    entries.push_back({array.name, array.type, array.shape});
  SafetensorsWriter file(path, entries);
  for (size_t i = 0; i < arrays.size(); ++i)
    file.write(i, 0, convertFromFloats(arrays[i].values, arrays[i].type));
  file.commit();
}

} // namespace meshwright::test
