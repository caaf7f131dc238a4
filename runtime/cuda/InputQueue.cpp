#include "runtime/cuda/InputQueue.h"

using namespace meshwright::program;

namespace meshwright::runtime::cuda {

InputQueue::InputQueue(const Program &program, int rank,
                       ArenaBaseAddresses arenas)
    : arenas(arenas) {
  std::vector<Region> shards;
  for (const std::vector<Shard> &tensorShards : getRankShards(program, rank))
    for (const Shard &shard : tensorShards)
      if (program.tensors[shard.tensor].role == Role::Input)
        shards.push_back({getArenaPointer(shard.address),
                          getArenaPointer(shard.address) + shard.bytes});
  std::ranges::sort(shards, {}, &Region::start);
  for (const Region &shard : shards) {
    if (regions.empty() || shard.start > regions.back().end)
      regions.push_back(shard);
    regions.back().end = std::max(regions.back().end, shard.end);
  }

  constexpr int64_t kAlignment = 256;
  int64_t bytes = 0;
  for (Region &region : regions) {
    region.offsetInSlot = bytes;
    bytes +=
        (region.end - region.start + kAlignment - 1) / kAlignment * kAlignment;
  }
  for (StagingSlot &slot : slots) {
    slot.hostStaging = Memory(MemorySpace::Host, bytes, "inputs");
    slot.deviceStaging = Memory(MemorySpace::Device, bytes, "inputs");
  }
}

std::byte *InputQueue::getStagingBuffer(Address address) const {
  std::byte *target = getArenaPointer(address);
  const Region &region =
      *std::prev(std::ranges::upper_bound(regions, target, {}, &Region::start));
  return slots[currentSlot].hostStaging.data() + region.offsetInSlot +
         (target - region.start);
}

void InputQueue::submit(CUstream stepStream) {
  constexpr std::string_view kOperation = "uploading a batch";
  StagingSlot &slot =
      slots[std::exchange(currentSlot, (currentSlot + 1) % slots.size())];
  check(cuStreamWaitEvent(uploadStream.get(), slot.consumed.get(), 0),
        kOperation);
  copyAsync(slot.deviceStaging.data(), slot.hostStaging.data(),
            slot.deviceStaging.size(), uploadStream.get());
  check(cuEventRecord(slot.uploaded.get(), uploadStream.get()), kOperation);
  check(cuStreamWaitEvent(stepStream, slot.uploaded.get(), 0), kOperation);
  for (const Region &region : regions)
    copyAsync(region.start, slot.deviceStaging.data() + region.offsetInSlot,
              region.end - region.start, stepStream);
  check(cuEventRecord(slot.consumed.get(), stepStream), kOperation);
}

} // namespace meshwright::runtime::cuda
