// Uploads the next batch while the current step runs.

#ifndef MESHWRIGHT_RUNTIME_CUDA_INPUTQUEUE_H
#define MESHWRIGHT_RUNTIME_CUDA_INPUTQUEUE_H

#include "runtime/core/Backend.h"
#include "runtime/core/Shard.h"
#include "runtime/cuda/Driver.h"

namespace meshwright::runtime::cuda {

/// The running step still reads the inputs in the arena, so a batch is copied
/// from pinned memory to a staging buffer on the GPU, and from there to the
/// arena between two steps. Both buffers are double-buffered.
class InputQueue {
public:
  InputQueue(const program::Program &program, int rank,
             ArenaBaseAddresses arenas);

  /// Returns `CUDA_SUCCESS` once `getStagingBuffer` may be written.
  CUresult queryStagingBuffer() const {
    return cuEventQuery(slots[currentSlot].uploaded.get());
  }
  std::byte *getStagingBuffer(Address address) const;
  /// Uploads the batch. Later launches on `stepStream` read it.
  void submit(CUstream stepStream);

  int64_t getDeviceBytes() const {
    return slots[0].deviceStaging.size() * std::ssize(slots);
  }

private:
  /// Input shards that are adjacent or overlap in an arena, and are copied
  /// together.
  struct Region {
    std::byte *start, *end;
    int64_t offsetInSlot = 0;
  };
  struct StagingSlot {
    Memory hostStaging, deviceStaging;
    OwnedEvent uploaded = makeEvent(), consumed = makeEvent();
  };

  std::byte *getArenaPointer(Address address) const {
    return arenas[static_cast<size_t>(address.space)] + address.offset;
  }

  ArenaBaseAddresses arenas;
  std::vector<Region> regions;
  OwnedStream uploadStream = makeStream();
  std::array<StagingSlot, 2> slots;
  size_t currentSlot = 0;
};

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_INPUTQUEUE_H
