#include "planner/search/Recompute.h"

#include <map>

namespace meshwright::planner {

/// Compares the sections of group `groupIndex` in `recomputed` with those in
/// `baseline`, and subtracts the effects of `appliedCandidates`.
static RecomputeCandidate
createRecomputeCandidate(size_t groupIndex, const std::string &childScope,
                         const Profile &baseline, const Profile &recomputed,
                         ArrayRef<RecomputeCandidate> appliedCandidates) {
  const LayerStructure::Group &group = baseline.structure.groups[groupIndex];
  RecomputeCandidate candidate{groupIndex, childScope};
  for (size_t offset : llvm::seq(group.getSectionCount())) {
    const SectionCosts &before =
        baseline.sectionCosts[group.firstSection + offset];
    const SectionCosts &after =
        recomputed.sectionCosts[group.firstSection + offset];
    double addedSeconds = after.getTotalSeconds() - before.getTotalSeconds();
    double freedBytes = before.savedBytes - after.savedBytes;
    for (const RecomputeCandidate &applied : appliedCandidates) {
      addedSeconds -= applied.addedSeconds[offset];
      freedBytes -= applied.freedBytes[offset];
    }
    candidate.addedSeconds.push_back(addedSeconds);
    candidate.freedBytes.push_back(freedBytes);
  }
  return candidate;
}

static RecomputeCandidates
sortRecomputeCandidates(std::vector<RecomputeCandidates> candidatesByGroup) {
  std::vector<std::pair<double, RecomputeCandidate>> keyedCandidates;
  for (RecomputeCandidates &candidates : candidatesByGroup) {
    // An entire layer is last in its group. Giving it the group's maximum key
    // keeps it behind its child scopes.
    double maxKey = 0;
    for (RecomputeCandidate &candidate : candidates) {
      double key = candidate.getSecondsPerByteFreed();
      maxKey = std::max(maxKey, key);
      if (candidate.childScope.empty())
        key = maxKey;
      keyedCandidates.emplace_back(key, std::move(candidate));
    }
  }
  llvm::stable_sort(keyedCandidates, llvm::less_first());
  RecomputeCandidates sorted;
  llvm::append_range(sorted, llvm::make_second_range(keyedCandidates));
  return sorted;
}

RecomputeCandidates findRecomputeCandidates(
    const Profile &baseline, ArrayRef<std::string> scopeNames,
    llvm::function_ref<Profile(const std::vector<std::string> &)>
        profileWithRecompute) {
  constexpr size_t kMaxChildScopeCount = 8;
  ArrayRef<LayerStructure::Group> groups = baseline.structure.groups;
  std::vector<RecomputeCandidates> candidatesByGroup(groups.size());
  // Groups are independent, so one profile evaluates one scope of each group:
  // child scope `childIndex` or, if that is unset, the entire layer.
  auto addCandidates = [&](std::optional<size_t> childIndex) {
    std::map<size_t, std::string> childScopeByGroup;
    std::vector<std::string> scopes;
    for (auto [groupIndex, group] : llvm::enumerate(groups)) {
      if (childIndex && *childIndex >= group.childScopes.size())
        continue;
      std::string childScope = childIndex ? group.childScopes[*childIndex] : "";
      std::string scope = group.layers.front() + childScope;
      if (llvm::is_contained(scopeNames, scope)) {
        childScopeByGroup[groupIndex] = childScope;
        scopes.push_back(scope);
      }
    }
    if (scopes.empty())
      return;
    Profile recomputed = profileWithRecompute(scopes);
    for (const auto &[groupIndex, childScope] : childScopeByGroup) {
      RecomputeCandidates &candidates = candidatesByGroup[groupIndex];
      RecomputeCandidate candidate = createRecomputeCandidate(
          groupIndex, childScope, baseline, recomputed,
          childIndex ? ArrayRef<RecomputeCandidate>() : ArrayRef(candidates));
      if (llvm::sum_of(candidate.freedBytes) > 0)
        candidates.push_back(std::move(candidate));
    }
  };
  for (size_t childIndex : llvm::seq(kMaxChildScopeCount))
    addCandidates(childIndex);
  addCandidates(std::nullopt);
  return sortRecomputeCandidates(std::move(candidatesByGroup));
}

std::vector<std::string>
getRecomputedScopes(ArrayRef<RecomputeChoice> choices,
                    const RecomputeCandidates &candidates,
                    const LayerStructure &structure) {
  std::vector<std::string> layerNames;
  for (const LayerStructure::Group &group : structure.groups)
    llvm::append_range(layerNames, group.layers);
  std::map<size_t, std::vector<std::string>> scopesByLayer;
  for (auto [layer, candidate] : choices) {
    const std::string &childScope = candidates[candidate].childScope;
    // An entire layer subsumes its child scopes.
    if (childScope.empty())
      scopesByLayer[layer].clear();
    scopesByLayer[layer].push_back(layerNames[layer] + childScope);
  }
  std::vector<std::string> scopes;
  for (const auto &[layer, layerScopes] : scopesByLayer)
    llvm::append_range(scopes, layerScopes);
  return scopes;
}

} // namespace meshwright::planner
