// Executes a compiled program on one rank.

#ifndef MESHWRIGHT_RUNTIME_EXECUTOR_H
#define MESHWRIGHT_RUNTIME_EXECUTOR_H

#include "runtime/ScalarOutputs.h"
#include "runtime/core/Backend.h"
#include "runtime/session/HostState.h"

#include <functional>

namespace meshwright::runtime {

class Dataset;

/// All ranks must construct their executors together and run the same sections
/// in the same order, each on the thread that constructed its executor.
/// `program` and `rank` must outlive the executor.
class Executor {
public:
  Executor(const program::Program &program, const Rank &rank,
           const ExecutorOptions &options = {});

  const program::Program &getProgram() const { return *selectedProgram; }
  const program::RankProgram &getRankProgram() const {
    return *program::RankProgramView(getProgram(), rank.getIndex()).rankProgram;
  }
  Transport &getTransport() const { return rank.transport; }
  Backend &getBackend() { return *deviceBackend; }
  HostState &getHostState() { return hostState; }

  /// As in `Backend`. Needs `ExecutorOptions::switchesPrograms`.
  void selectProgram(const program::Program &program);
  void unloadProgram(const program::Program &program);

  /// Runs `section` and waits for it to finish.
  void run(Section section);
  /// Enqueues a step, and may return before it finishes. Call `readMetrics` at
  /// least every `kMetricsRingSize` steps.
  void enqueueStep() { deviceBackend->enqueue(Section::Step); }

  /// Uploads the batch of `step` for subsequent steps, unless it is already
  /// resident.
  void feed(const Dataset &dataset, int64_t step);
  /// Uploads a batch for subsequent steps. `writeShard` writes each input shard
  /// to the given buffer.
  void feed(const std::function<void(const Shard &, std::byte *)> &writeShard);

  // The methods below that access the arenas first wait for all enqueued work.

  /// Returns the value of the program's step counter.
  int64_t readStepCount();
  /// Returns the metrics of steps [first, first + count), counted from 0.
  std::vector<program::Report> readMetrics(int64_t first, int64_t count);
  /// Likewise for the scalar outputs.
  std::vector<ScalarOutputs> readScalarOutputs(int64_t first, int64_t count);

  const std::vector<Shard> &getShards(int32_t tensor) const {
    return (*shardTable)[tensor];
  }
  /// Returns the first element of a counter or a statistic, if the program has
  /// one called `name`.
  template <typename T>
  std::optional<T> readScalar(program::Role role, std::string_view name) {
    std::optional<int32_t> tensor = findTensor(getProgram(), role, name);
    if (!tensor || getShards(*tensor).empty())
      return std::nullopt;
    T value{};
    deviceBackend->read(getShards(*tensor).front().address,
                        asMutableBytes(value));
    return value;
  }
  /// Copies `shard` into `bytes`, which is resized to fit.
  void read(const Shard &shard, std::vector<std::byte> &bytes);
  void write(const Shard &shard, Bytes bytes);
  /// Writes this rank's shards of `tensor` from `globalData`, which holds the
  /// unsharded tensor. After writing weights, run the section that refreshes
  /// the compute weights.
  void writeTensor(int32_t tensor, Bytes globalData);

private:
  const program::Program *selectedProgram;
  const Rank &rank;
  std::map<const program::Program *, ShardTable> shardTables;
  /// The entry of `selectedProgram`.
  const ShardTable *shardTable;
  std::unique_ptr<Backend> deviceBackend;
  HostState hostState;
  /// The `Dataset::getBatchId` of the batch in the input buffers.
  std::optional<std::pair<uint64_t, int64_t>> residentBatchId;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_EXECUTOR_H
