#include "runtime/session/ShardFiles.h"

#include "runtime/io/Arrays.h"
#include "runtime/io/CheckpointDirectory.h"
#include "runtime/io/UpdateOffsets.h"
#include "support/Checksum.h"
#include "support/Format.h"

#include <set>

using namespace meshwright::program;

namespace meshwright::runtime {
namespace {

/// The entries of a rank's shard file, in order: the shards that it owns,
/// followed on rank 0 by the unused weights.
struct ShardFileLayout {
  ShardFileLayout(const Program &program, const HostState &state, int rank) {
    auto addEntry = [&](Role role, const std::string &name, size_t index,
                        StoredType type, int64_t count) {
      entries.push_back(
          {std::format("{}/{}/{}", getRoleName(role), name, index),
           type,
           {count}});
    };
    for (std::vector<Shard> &tensorShards : getRankShards(program, rank)) {
      for (size_t i = 0; i < tensorShards.size(); ++i) {
        Shard &shard = tensorShards[i];
        const Tensor &tensor = program.tensors[shard.tensor];
        if (!isState(tensor.role) || !shard.isOwner ||
            (tensor.role == Role::Weight && state.base.contains(tensor.name)))
          continue;
        addEntry(tensor.role, tensor.name, i, tensor.type,
                 shard.region.getElementCount());
        shards.push_back(std::move(shard));
      }
    }
    if (rank == 0)
      for (const auto &[name, weight] : state.unusedWeights)
        addEntry(Role::Weight, name, 0, weight.type,
                 getElementCount(weight.shape));
  }

  std::vector<Shard> shards;
  std::vector<SafetensorsWriter::Entry> entries;
};

bool areFinite(Bytes floats) {
  constexpr uint32_t kExponentMask = 0x7f800000;
  bool isFinite = true;
  for (size_t i = 0; i < floats.size() / sizeof(float); ++i)
    isFinite &= (loadElement<uint32_t>(floats.data(), i) & kExponentMask) !=
                kExponentMask;
  return isFinite;
}

} // namespace

std::vector<Shard> getSavedShards(const Program &program,
                                  const HostState &state, int rank) {
  return ShardFileLayout(program, state, rank).shards;
}

std::vector<uint64_t> writeShardFile(const Program &program,
                                     const HostState &state, int rank,
                                     const ShardReader &readShard,
                                     const Path &directory,
                                     SaveParameters parameters) {
  ShardFileLayout layout(program, state, rank);
  std::vector<uint64_t> checksums;
  if (layout.entries.empty())
    return checksums;
  SafetensorsWriter file(
      directory / getShardFileName(parameters.generation, rank), layout.entries,
      directory /
          getShardFileName(parameters.oldGeneration, parameters.oldRank));
  auto appendEntry = [&](Bytes bytes) {
    file.write(checksums.size(), 0, bytes);
    checksums.push_back(computeChecksum(bytes));
  };
  std::set<std::string_view> trainedWeights;
  for (const Tensor &tensor : program.tensors)
    if (tensor.role == Role::Gradient)
      trainedWeights.insert(tensor.name);
  for (const Shard &shard : layout.shards) {
    Bytes bytes = readShard(shard);
    // Finite gradients can still overflow a weight.
    const std::string &name = program.tensors[shard.tensor].name;
    if (parameters.replacesCheckpoint && trainedWeights.contains(name) &&
        program.tensors[shard.tensor].role == Role::Weight && !areFinite(bytes))
      throw SaveError(std::format("the weight \"{}\" is not finite, so the "
                                  "checkpoint in \"{}\" was not replaced",
                                  name, directory.native()));
    appendEntry(bytes);
  }
  if (rank == 0)
    for (const auto &[name, weight] : state.unusedWeights)
      appendEntry(weight.bytes);
  file.commit();
  return checksums;
}

CheckpointIndex buildCheckpointIndex(
    const Program &program, const HostState &state, int64_t generation,
    const std::vector<std::vector<uint64_t>> &checksumsByRank) {
  CheckpointIndex index{.metadata = {.aliases = state.aliases,
                                     .dataPosition = state.dataPosition}};
  for (const Tensor &tensor : program.tensors)
    index.tensors.push_back(
        {tensor.name, tensor.role, tensor.type, tensor.shape});
  for (int rank = 0; rank < program.rankCount; ++rank) {
    ShardFileLayout layout(program, state, rank);
    size_t entry = 0;
    auto createNextShard = [&](const ShardRegion &region) {
      size_t i = entry++;
      return IndexedShard{getShardFileName(generation, rank),
                          layout.entries[i].name, region,
                          checksumsByRank[rank][i]};
    };
    for (const Shard &shard : layout.shards)
      index.tensors[shard.tensor].shards.push_back(
          createNextShard(shard.region));
    if (rank != 0)
      continue;
    for (const auto &[name, weight] : state.unusedWeights) {
      int64_t count = getElementCount(weight.shape);
      IndexedShard shard =
          createNextShard(ShardRegion::createFlat(count, 0, count));
      index.tensors.push_back({name, Role::Weight, weight.type, weight.shape,
                               std::vector(count > 0, shard)});
      index.metadata.unusedWeights.insert(name);
    }
  }
  for (const Tensor &tensor : program.tensors) {
    if (tensor.isConstant)
      index.metadata.constants.insert(tensor.name);
    if (tensor.updateOffset > 0)
      index.metadata.updateOffsets[getWeightName(tensor.name)] =
          tensor.updateOffset;
  }
  state.base.addToIndex(index);
  std::erase_if(index.tensors, [](const IndexedTensor &tensor) {
    return !isState(tensor.role);
  });
  return index;
}

} // namespace meshwright::runtime
