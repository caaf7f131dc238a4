// Builds small programs directly, without the compiler, and provides helpers
// for the runtime's tests.

#ifndef MESHWRIGHT_TEST_UNIT_RUNTIME_PROGRAMS_H
#define MESHWRIGHT_TEST_UNIT_RUNTIME_PROGRAMS_H

#include "runtime/Train.h"
#include "runtime/io/Arrays.h"
#include "support/Format.h"

#include <functional>

namespace meshwright::test {

using namespace program;
using namespace runtime;

constexpr Seconds kTimeout{60};

/// Throws a `RunError` unless `condition`. Use it on rank threads and
/// processes, where Catch's macros are not safe.
void checkOnRank(bool condition, std::string_view description);

/// A byte range in the device arena.
struct Buffer {
  int64_t offset = 0, bytes = 0;

  Address getAddress() const { return {MemorySpace::Device, offset}; }
  Operand asInput() const {
    return {MemorySpace::Device, -1, {offset}, bytes, true, false};
  }
  Operand asOutput() const {
    return {MemorySpace::Device, -1, {offset}, bytes, false, true};
  }
  Operand asInputOutput() const {
    return {MemorySpace::Device, -1, {offset}, bytes, true, true};
  }
};

/// Builds a program whose ranks share one `RankProgram`, with a step counter
/// and a metrics buffer.
class ProgramBuilder {
public:
  ProgramBuilder(Device device, int rankCount);

  Buffer allocate(int64_t bytes);
  RankDependentInt
  createRankDependentInt(const std::function<int64_t(int)> &getValue);
  int32_t addGroup(std::vector<int32_t> ranks);
  int32_t addTensor(Tensor tensor);
  /// Adds a tensor that is replicated on all ranks and owned by rank 0.
  Buffer addReplicated(const Tensor &tensor);
  /// Adds a tensor that is sharded evenly along `factors[shardedFactor]`.
  Buffer addSharded(const Tensor &tensor, const std::vector<int64_t> &factors,
                    size_t shardedFactor);

  void addLaunch(Section section, Call call, std::vector<Operand> operands,
                 Stream stream = Stream::Compute,
                 const std::string &label = "launch");
  /// Adds a launch of `function` as a host kernel. In a CUDA program, its
  /// operands are copied to the host arena and back.
  void addHostKernel(Section section, HostKernelFunction function,
                     const std::vector<Operand> &operands,
                     std::vector<RankDependentInt> scalars = {},
                     int64_t blocks = 1);

  /// Validates and returns the program.
  Program buildProgram() const;

  RankProgram &getRankProgram() { return program.rankPrograms[0]; }

  Program program;
  Buffer metricsBuffer, stepCounter;
};

enum class InjectedBug : uint8_t {
  None,
  NoAllReduce,
  WrongScale,
  WrongLearningRate,
  WrongLoss,
  WrongInitialValue
};

/// Returns a linear regression: it fits "w" [3, 4] so that "x" [12, 3] times
/// "w" equals "target" [12, 4], by SGD with momentum, with the batch sharded
/// across the ranks.
Program createRegressionProgram(Device device, int rankCount,
                                InjectedBug bug = InjectedBug::None);
/// Returns the forward pass of the same model, with the output "y".
Program createRegressionEvaluator(int rankCount);
/// Writes `sampleCount` samples that the regression program can fit exactly.
void writeRegressionData(const Path &path, int64_t sampleCount);

template <typename T>
void writeBuffer(Executor &executor, Buffer buffer,
                 const std::vector<T> &values) {
  executor.getBackend().write(buffer.getAddress(),
                              std::as_bytes(std::span(values)));
}

template <typename T>
std::vector<T> readBuffer(Executor &executor, Buffer buffer) {
  std::vector<T> values(buffer.bytes / sizeof(T));
  executor.getBackend().read(buffer.getAddress(),
                             std::as_writable_bytes(std::span(values)));
  return values;
}

void writeFloats(Executor &executor, Buffer buffer, ElementType type,
                 const std::vector<float> &values);
std::vector<float> readFloats(Executor &executor, Buffer buffer,
                              ElementType type);

/// Returns multiples of 1/8 in [-1, 1], which are exact in every float type.
std::vector<float> generateRandomValues(int64_t count, uint64_t seed);

/// Creates a directory, and removes it on destruction.
struct TemporaryDirectory {
  TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory &) = delete;
  TemporaryDirectory &operator=(const TemporaryDirectory &) = delete;
  ~TemporaryDirectory();

  Path operator/(std::string_view name) const { return path / name; }

  Path path;
};

std::string readFileContent(const Path &path);

struct NamedArray {
  std::string name;
  ElementType type;
  std::vector<int64_t> shape;
  std::vector<float> values;
};
void writeArrays(const Path &path, const std::vector<NamedArray> &arrays);

} // namespace meshwright::test

#endif // MESHWRIGHT_TEST_UNIT_RUNTIME_PROGRAMS_H
