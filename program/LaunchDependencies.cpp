// Implements `findPredecessors`: derives the dependencies between launches from
// stream order and from conflicting memory accesses (read after write, write
// after read and write after write).

#include "program/LaunchList.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>

namespace meshwright::program {
namespace {

/// A set of launches, stored as the index of its last launch on each stream, or
/// -1 for none. Streams execute in order, so an entry implies all earlier
/// launches on its stream.
struct VectorClock : std::array<int32_t, kStreamCount> {
  VectorClock() { fill(-1); }

  void mergeWith(const VectorClock &other) {
    for (size_t stream = 0; stream < size(); ++stream)
      (*this)[stream] = std::max((*this)[stream], other[stream]);
  }
};

/// An interval map from addresses to the launches that last accessed them.
class MemoryAccessHistory {
public:
  /// Returns the launches that conflict with a new access to `memory`.
  VectorClock findConflicts(std::span<std::byte> memory, bool isWrite) {
    VectorClock conflicts;
    for (auto [segment, end] = splitAtBounds(memory); segment != end; ++segment)
      conflicts.mergeWith(isWrite ? segment->second.lastAccesses
                                  : segment->second.lastWrite);
    return conflicts;
  }

  /// Records an access to `memory` by the single launch in `launchClock`.
  void recordAccess(std::span<std::byte> memory, bool isWrite,
                    const VectorClock &launchClock) {
    auto [segment, end] = splitAtBounds(memory);
    if (isWrite) {
      // A write is ordered after all earlier accesses to `memory`, so one
      // segment replaces all of their segments.
      segment->second = {launchClock, launchClock};
      segments.erase(std::next(segment), end);
      return;
    }
    for (; segment != end; ++segment)
      segment->second.lastAccesses.mergeWith(launchClock);
  }

private:
  struct Segment {
    VectorClock lastWrite;
    /// `lastWrite` and all reads after it.
    VectorClock lastAccesses;
  };
  /// Keyed by start address. Each segment ends where the next one starts.
  using SegmentMap = std::map<uintptr_t, Segment>;

  /// Returns the segment that starts at `address`, splitting one if necessary.
  SegmentMap::iterator splitAtAddress(uintptr_t address) {
    auto next = segments.upper_bound(address);
    return segments.try_emplace(next, address, std::prev(next)->second);
  }

  /// Returns the range of segments that covers exactly `memory`.
  std::pair<SegmentMap::iterator, SegmentMap::iterator>
  splitAtBounds(std::span<std::byte> memory) {
    auto start = reinterpret_cast<uintptr_t>(memory.data());
    return {splitAtAddress(start), splitAtAddress(start + memory.size())};
  }

  SegmentMap segments{{0, {}}};
};

/// Calls `callback(memory, isWrite)` for each non-empty operand that `resolved`
/// reads or writes.
void forEachAccess(const ResolvedLaunch &resolved, auto &&callback) {
  for (size_t i = 0; i < resolved.operandAddresses.size(); ++i) {
    const Operand &operand = resolved.launch->operands[i];
    if (operand.byteCount > 0 && (operand.isRead || operand.isWritten))
      callback(resolved.getOperandMemory(i), operand.isWritten);
  }
}

} // namespace

std::vector<std::vector<int32_t>>
findPredecessors(std::span<const ResolvedLaunch> launches) {
  std::vector<std::vector<int32_t>> predecessors(launches.size());
  // The transitive dependencies of each launch.
  std::vector<VectorClock> ancestors(launches.size());
  MemoryAccessHistory history;
  VectorClock lastOnStream;
  for (int32_t index = 0; index < std::ssize(launches); ++index) {
    const ResolvedLaunch &launch = launches[index];
    VectorClock dependencies, launchClock;
    launchClock[launch.getStreamIndex()] = index;
    dependencies[launch.getStreamIndex()] =
        std::exchange(lastOnStream[launch.getStreamIndex()], index);
    forEachAccess(launch, [&](std::span<std::byte> memory, bool isWrite) {
      dependencies.mergeWith(history.findConflicts(memory, isWrite));
    });
    forEachAccess(launch, [&](std::span<std::byte> memory, bool isWrite) {
      history.recordAccess(memory, isWrite, launchClock);
    });

    // Transitive reduction: omit a dependency that is an ancestor of another.
    VectorClock &launchAncestors = ancestors[index];
    for (int32_t dependency : dependencies)
      if (dependency >= 0)
        launchAncestors.mergeWith(ancestors[dependency]);
    for (size_t stream = 0; stream < dependencies.size(); ++stream)
      if (dependencies[stream] > launchAncestors[stream])
        predecessors[index].push_back(dependencies[stream]);
    launchAncestors.mergeWith(dependencies);
  }
  return predecessors;
}

} // namespace meshwright::program
