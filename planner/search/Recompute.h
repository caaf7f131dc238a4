// Ranks the scopes that activation checkpointing could recompute, by the time
// that each adds per byte that it frees.

#ifndef MESHWRIGHT_PLANNER_SEARCH_RECOMPUTE_H
#define MESHWRIGHT_PLANNER_SEARCH_RECOMPUTE_H

#include "planner/search/Profile.h"

namespace meshwright::planner {

/// One scope of a layer group, and the effect of recomputing it in one layer.
struct RecomputeCandidate {
  size_t group = 0;
  /// An element of `LayerStructure::Group::childScopes`, or empty for the
  /// entire layer.
  std::string childScope;
  /// For each section of the group. For an entire layer, these are increments
  /// over recomputing all of the group's child-scope candidates.
  std::vector<double> addedSeconds, freedBytes;

  double getSecondsPerByteFreed() const {
    return llvm::sum_of(addedSeconds) / llvm::sum_of(freedBytes);
  }
};

/// Sorted by `getSecondsPerByteFreed`, except that an entire layer always
/// follows its child scopes.
using RecomputeCandidates = std::vector<RecomputeCandidate>;

/// The decision to apply one `RecomputeCandidate` to one layer.
struct RecomputeChoice {
  /// An index into the concatenated layers of all groups.
  size_t layer = 0;
  /// An index into `RecomputeCandidates`.
  size_t candidate = 0;

  bool operator==(const RecomputeChoice &) const = default;
};

/// Returns the candidates among `scopeNames` that free any memory. `baseline`
/// is the profile without recomputation; `profileWithRecompute` returns the
/// profile when the given scopes are recomputed.
RecomputeCandidates findRecomputeCandidates(
    const Profile &baseline, ArrayRef<std::string> scopeNames,
    llvm::function_ref<Profile(const std::vector<std::string> &)>
        profileWithRecompute);

/// Returns the names of the scopes that `choices` recomputes, in layer order.
std::vector<std::string>
getRecomputedScopes(ArrayRef<RecomputeChoice> choices,
                    const RecomputeCandidates &candidates,
                    const LayerStructure &structure);

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_SEARCH_RECOMPUTE_H
