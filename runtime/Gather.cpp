#include "runtime/Gather.h"

#include "runtime/core/Elements.h"
#include "support/Checksum.h"
#include "support/Format.h"

namespace meshwright::runtime {

constexpr std::string_view kGatherOperation = "gathering a tensor";

Gatherer::Gatherer(Executor &executor) : executor(executor) {
  if (executor.getTransport().getRank() == 0)
    for (int rank = 0; rank < executor.getProgram().rankCount; ++rank)
      shardsByRank.push_back(getRankShards(executor.getProgram(), rank));
}

uint64_t Gatherer::computeShardChecksum(const Shard &shard) {
  executor.read(shard, buffer);
  return computeChecksum(buffer);
}

void Gatherer::sendShards(int32_t tensor) {
  for (const Shard &shard : executor.getShards(tensor)) {
    if (shard.isOwner) {
      executor.read(shard, buffer);
      executor.getTransport().send(0, buffer, kGatherOperation);
    } else {
      executor.getTransport().send(0, asBytes(computeShardChecksum(shard)),
                                   kGatherOperation);
    }
  }
}

void Gatherer::receiveShard(int rank, const Shard &shard,
                            std::byte *destination) {
  MutableBytes bytes(destination, shard.bytes);
  if (rank == 0)
    executor.getBackend().read(shard.address, bytes);
  else
    executor.getTransport().receive(rank, bytes, kGatherOperation);
}

GatheredTensor Gatherer::gather(int32_t tensor) {
  if (executor.getTransport().getRank() != 0) {
    sendShards(tensor);
    return {};
  }
  const program::Tensor &description = executor.getProgram().tensors[tensor];
  int64_t elementBytes = getElementByteWidth(description.type), ownedBytes = 0;
  GatheredTensor gathered{std::vector<std::byte>(getSizeInBytes(description)),
                          {}};
  struct Replica {
    int rank;
    const Shard *shard;
    uint64_t checksum;
  };
  std::vector<Replica> replicas;
  for (int rank = 0; rank < std::ssize(shardsByRank); ++rank) {
    for (const Shard &shard : shardsByRank[rank][tensor]) {
      if (!shard.isOwner) {
        uint64_t replicaChecksum = rank == 0 ? computeShardChecksum(shard) : 0;
        if (rank != 0)
          executor.getTransport().receive(rank, asMutableBytes(replicaChecksum),
                                          kGatherOperation);
        replicas.push_back({rank, &shard, replicaChecksum});
        continue;
      }
      ownedBytes += shard.bytes;
      if (ContiguousRun run = shard.region.getRunAt(0);
          run.count == shard.region.getElementCount()) {
        receiveShard(rank, shard,
                     gathered.bytes.data() + run.globalIndex * elementBytes);
        continue;
      }
      buffer.resize(shard.bytes);
      receiveShard(rank, shard, buffer.data());
      insertRegion(shard.region, elementBytes, buffer.data(),
                   gathered.bytes.data());
    }
  }

  if (ownedBytes < std::ssize(gathered.bytes))
    gathered.consistency = std::unexpected("has elements that no rank owns");
  for (auto replica = replicas.begin();
       replica != replicas.end() && gathered.consistency; ++replica) {
    auto isIdentical = [&](const Replica &other) {
      return other.checksum == replica->checksum &&
             other.shard->region == replica->shard->region;
    };
    if (std::any_of(replicas.begin(), replica, isIdentical))
      continue;
    buffer.resize(replica->shard->bytes);
    extractRegion(replica->shard->region, elementBytes, gathered.bytes.data(),
                  buffer.data());
    if (computeChecksum(buffer) != replica->checksum)
      gathered.consistency = std::unexpected(std::format(
          "differs bitwise between rank {} and the rank that owns the shard",
          replica->rank));
  }
  return gathered;
}

std::vector<std::byte> Gatherer::gatherGlobalTensor(int32_t tensor) {
  GatheredTensor gathered = gather(tensor);
  if (!gathered.consistency)
    throw RunError(std::format("\"{}\" {}",
                               executor.getProgram().tensors[tensor].name,
                               gathered.consistency.error()));
  return std::move(gathered.bytes);
}

} // namespace meshwright::runtime
