// Resolves a program for one rank: expands its tasks into a flat list of
// launches with concrete addresses, and finds the dependencies between them.

#ifndef MESHWRIGHT_PROGRAM_LAUNCHLIST_H
#define MESHWRIGHT_PROGRAM_LAUNCHLIST_H

#include "program/Program.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <variant>
#include <vector>

namespace meshwright::program {

/// A range of launches that the runtime executes as a unit. The first four are
/// the task lists of `RankProgram`. `Step` is `Gradients` followed by `Update`,
/// and lets their launches overlap.
enum class Section : uint8_t {
  Initialize,
  RefreshWeights,
  Gradients,
  Update,
  Step
};
constexpr size_t kSectionCount = 5;

/// The `RankProgram` that a rank executes, and the rank's index in
/// `RankProgram::ranks`.
struct RankProgramView {
  /// Throws a `RunError` if `program` does not have `rank`.
  RankProgramView(const Program &program, int rank);

  /// Returns `value` as evaluated on this rank for `microBatch`.
  int64_t resolveValue(RankDependentInt value, size_t microBatch) const {
    return rankProgram->resolveValue(value, rankIndex, microBatch);
  }

  const RankProgram *rankProgram = nullptr;
  size_t rankIndex = 0;
};

/// A launch whose operand addresses and `RankDependentInt`s have been evaluated
/// for one rank and one task.
struct ResolvedLaunch {
  const Launch *launch;
  /// The address of each of `launch->operands`.
  std::vector<void *> operandAddresses;
  /// The values of `getIntegerArguments(launch->call)`.
  std::vector<int64_t> integerArguments;

  /// Returns the launch's call if it is a `CallType`, else null.
  template <typename CallType>
  const CallType *getCallAs() const {
    return std::get_if<CallType>(&launch->call);
  }
  int64_t getOperandByteCount(size_t operandIndex) const {
    return launch->operands[operandIndex].byteCount;
  }
  std::span<std::byte> getOperandMemory(size_t operandIndex) const {
    return {static_cast<std::byte *>(operandAddresses[operandIndex]),
            static_cast<size_t>(getOperandByteCount(operandIndex))};
  }
  size_t getStreamIndex() const { return static_cast<size_t>(launch->stream); }
};

/// The base address of each of a rank's arenas, indexed by `MemorySpace`.
using ArenaBaseAddresses = std::array<std::byte *, 2>;

/// The resolved launches of all sections of one rank, in program order.
class LaunchList {
public:
  /// `program` must have passed `validateProgram`, and must outlive the list.
  /// Throws an `InputError` if a collective or exchange is invalid on `rank`.
  LaunchList(const Program &program, int rank, ArenaBaseAddresses arenas);

  std::span<const ResolvedLaunch> getAllLaunches() const { return launches; }
  std::span<const ResolvedLaunch> getSectionLaunches(Section section) const;
  /// Returns the index of `launch`, which must be an element of this list.
  size_t getIndex(const ResolvedLaunch &launch) const {
    return &launch - launches.data();
  }

private:
  std::vector<ResolvedLaunch> launches;
  /// The index in `launches` at which each section before `Step` starts,
  /// followed by `launches.size()`.
  std::vector<size_t> sectionOffsets{0};
};

/// Returns, for each of `launches`, the indices of the earlier launches that it
/// must wait for under the ordering rule of `Stream`. Dependencies that others
/// imply transitively are omitted.
std::vector<std::vector<int32_t>>
findPredecessors(std::span<const ResolvedLaunch> launches);

} // namespace meshwright::program

#endif // MESHWRIGHT_PROGRAM_LAUNCHLIST_H
