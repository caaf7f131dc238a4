#include "runtime/session/CheckpointWriter.h"

#include "runtime/ranks/Agreement.h"
#include "support/Format.h"

#include <algorithm>
#include <fstream>
#include <ranges>
#include <unistd.h>

namespace meshwright::runtime {

constexpr std::string_view kSaveOperation = "saving a checkpoint";

CheckpointWriter::CheckpointWriter(Transport &transport, Path path,
                                   bool overwrite)
    : transport(transport), directory(std::move(path)), overwrite(overwrite) {
  runOnAllRanks(transport, kSaveOperation, [&] {
    if (transport.getRank() == 0)
      lock.emplace(directory);
  });
  if (transport.isInProcess())
    return;
  uint64_t token = lock ? lock->getToken() : 0;
  transport.broadcast(asMutableBytes(token), kSaveOperation);
  runOnAllRanks(transport, kSaveOperation, [&] {
    if (!lock && !CheckpointLock::isVisible(directory, token))
      throwInputError(directory.native(),
                      "rank {} does not see the same directory as rank 0; all "
                      "hosts must share it",
                      transport.getRank());
  });
}

CheckpointFiles CheckpointWriter::checkDirectory(const HostState &state) const {
  constexpr std::string_view kRemedy =
      "save to another directory, or pass --overwrite (overwrite=True) to "
      "replace it";
  const std::string &location = directory.native();
  CheckpointFiles files(directory);
  if (!files.hasIndex && !files.unrelatedFile.empty())
    throwInputError(location,
                    "the directory is not a checkpoint and holds \"{}\"; save "
                    "to a new directory",
                    files.unrelatedFile.native());
  if (overwrite && files.shardGeneration > 0)
    return files;
  if (!files.hasIndex) {
    if (files.shardGeneration > 0 && !files.hasUnfinishedSave)
      throwInputError(location,
                      "the directory holds the shards of a checkpoint, but no "
                      "{}; restore that, or {}",
                      kIndexName, kRemedy);
    return files;
  }
  uint64_t checksum = readIndex(directory).checksum;
  if (overwrite || std::ranges::contains(
                       state.savedCheckpoints | std::views::values, checksum))
    return files;
  if (checksum != state.loadedCheckpoint)
    throwInputError(location,
                    "the directory holds a checkpoint that this run did not "
                    "load; load it to resume, {}",
                    kRemedy);
  if (state.droppedTensor)
    throwInputError(location,
                    "the checkpoint has {}, which this model and strategy "
                    "lack; resume with the original ones, {}",
                    *state.droppedTensor, kRemedy);
  return files;
}

void CheckpointWriter::checkReplaceable(const HostState &state) const {
  runOnAllRanks(transport, kSaveOperation, [&] {
    if (lock)
      checkDirectory(state);
  });
}

/// Returns whether copies of `shards` on each of the `rankCount` ranks would
/// take at most a quarter of a host's memory, with up to 8 ranks per host.
static bool canCopyShards(std::span<const Shard> shards, int rankCount) {
  int64_t memoryBytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  if (int64_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit)
    memoryBytes = std::min(memoryBytes, limit);
  int64_t byteCount = 0;
  for (const Shard &shard : shards)
    byteCount += shard.bytes;
  return byteCount * std::min(rankCount, 8) <= memoryBytes / 4;
}

void CheckpointWriter::saveState(Executor &executor) {
  beginSave(executor, /*inBackground=*/false);
  finishSave(executor.getHostState());
}

void CheckpointWriter::beginSave(Executor &executor, bool inBackground) {
  const program::Program &program = executor.getProgram();
  HostState &state = executor.getHostState();
  SaveParameters parameters;
  bool isBaseIntact = false;
  runOnAllRanks(transport, kSaveOperation, [&] {
    if (!lock)
      return;
    CheckpointFiles files = checkDirectory(state);
    isBaseIntact = state.base.verifyFiles();
    parameters = {files.lastGeneration + 1, files.shardGeneration,
                  files.shardRank, files.hasIndex};
    if (!files.hasIndex && files.shardGeneration == 0)
      markUnfinishedSave(directory);
  });
  transport.broadcast(asMutableBytes(parameters), kSaveOperation);
  transport.broadcast(asMutableBytes(isBaseIntact), kSaveOperation);
  if (!isBaseIntact)
    state.base = {};

  int rank = transport.getRank();
  std::vector<Shard> shards = getSavedShards(program, state, rank);
  if (inBackground && canCopyShards(shards, transport.size())) {
    std::vector<std::vector<std::byte>> copies(shards.size());
    for (auto [shard, copy] : std::views::zip(shards, copies))
      executor.read(shard, copy);
    auto stateCopy = std::make_shared<const HostState>(state);
    pending = {
        &program, parameters, stateCopy,
        std::async(std::launch::async, [=, this, &program,
                                        copies = std::move(copies)] mutable {
          auto contents = std::move(copies);
          size_t index = 0;
          return writeShardFile(
              program, *stateCopy, rank,
              [&](const Shard &) { return Bytes(contents[index++]); },
              directory, parameters);
        })};
    return;
  }
  std::packaged_task<std::vector<uint64_t>()> write([&] {
    std::vector<std::byte> bytes;
    return writeShardFile(
        program, state, rank,
        [&](const Shard &shard) {
          executor.read(shard, bytes);
          return Bytes(bytes);
        },
        directory, parameters);
  });
  pending = {&program, parameters,
             inBackground ? std::make_shared<const HostState>(state) : nullptr,
             write.get_future()};
  write();
}

void CheckpointWriter::finishSave(HostState &state) {
  PendingSave save = std::exchange(pending, std::nullopt).value();
  const SaveParameters &parameters = save.parameters;
  std::vector<uint64_t> checksums;
  try {
    runOnAllRanks(transport, kSaveOperation,
                  [&] { checksums = save.checksums.get(); });
  } catch (const SaveError &) {
    if (lock)
      removeGeneration(directory, parameters.generation);
    throw;
  }

  auto checksumsByRank = transport.gatherLists(checksums, kSaveOperation);
  uint64_t indexChecksum = 0;
  runOnAllRanks(transport, kSaveOperation, [&] {
    if (!lock)
      return;
    indexChecksum = writeIndex(
        directory,
        buildCheckpointIndex(*save.program, save.state ? *save.state : state,
                             parameters.generation, checksumsByRank));
    removeStaleFiles(directory, parameters.generation);
  });
  transport.broadcast(asMutableBytes(indexChecksum), kSaveOperation);
  state.savedCheckpoints[std::filesystem::weakly_canonical(directory)] =
      indexChecksum;
}

} // namespace meshwright::runtime
