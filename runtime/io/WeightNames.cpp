#include "runtime/io/WeightNames.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <format>
#include <ranges>

namespace meshwright::runtime {
namespace {

std::string canonicalizeName(std::string name) {
  constexpr std::string_view kCompilePrefix = "_orig_mod.",
                             kDdpPrefix = "module.";
  for (size_t start; (start = name.find(kCompilePrefix)) != std::string::npos;)
    name.erase(start, kCompilePrefix.size());
  while (name.starts_with(kDdpPrefix))
    name.erase(0, kDdpPrefix.size());
  // The original BERT files have TensorFlow's names.
  if (name.ends_with("LayerNorm.gamma"))
    return name.substr(0, name.rfind('.')) + ".weight";
  if (name.ends_with("LayerNorm.beta"))
    return name.substr(0, name.rfind('.')) + ".bias";
  return name;
}

/// Replaces the prefix `removed` with `added`.
struct PrefixChange {
  std::string removed, added;

  std::string applyTo(const std::string &name) const {
    return name.starts_with(removed) ? added + name.substr(removed.size())
                                     : name;
  }
  auto operator<=>(const PrefixChange &) const = default;
};

/// Returns the prefix change that matches the most names, or the identity if
/// there is a tie.
PrefixChange selectPrefixChange(const std::set<std::string> &fileNames,
                                const std::set<std::string> &modelNames) {
  std::map<PrefixChange, int64_t> matchCounts{{{}, 0}};
  for (const std::string &name : fileNames) {
    size_t length = name.find('.') + 1;
    if (modelNames.contains(name))
      ++matchCounts[{}];
    else if (modelNames.contains(name.substr(length)))
      ++matchCounts[{.removed = name.substr(0, length)}];
  }
  for (const std::string &name : modelNames) {
    size_t length = name.find('.') + 1;
    if (!fileNames.contains(name) && fileNames.contains(name.substr(length)))
      ++matchCounts[{.added = name.substr(0, length)}];
  }
  auto counts = matchCounts | std::views::values;
  auto best = std::ranges::max_element(counts);
  return std::ranges::count(counts, *best) == 1 ? best.base()->first
                                                : PrefixChange();
}

} // namespace

std::map<std::string, std::string>
matchWeightNames(const std::set<std::string> &fileNames,
                 const std::set<std::string> &modelNames) {
  std::map<std::string, std::string> modelNamesByCanonical;
  for (const std::string &name : modelNames)
    modelNamesByCanonical.try_emplace(canonicalizeName(name), name);
  PrefixChange change = selectPrefixChange(
      {std::from_range, fileNames | std::views::transform(canonicalizeName)},
      {std::from_range, modelNamesByCanonical | std::views::keys});

  std::map<std::string, std::string> newNames;
  std::set<std::string> usedNames = fileNames;
  for (const std::string &name : fileNames) {
    std::string newName = canonicalizeName(name);
    if (!modelNamesByCanonical.contains(newName))
      newName = change.applyTo(newName);
    if (modelNamesByCanonical.contains(newName))
      newName = modelNamesByCanonical.at(newName);
    bool isRenamed = !modelNames.empty() && !modelNames.contains(name) &&
                     usedNames.insert(newName).second;
    newNames[name] = isRenamed ? newName : name;
  }
  return newNames;
}

std::map<std::string, std::vector<std::string>>
groupExpertWeights(const std::set<std::string> &fileNames,
                   const std::set<std::string> &modelNames) {
  struct StackedWeight {
    std::string_view name;
    std::vector<std::string_view> parts;
  };
  // The second spelling of each weight is Mixtral's.
  const std::array<StackedWeight, 4> stackedWeights{
      {{"gate_up_proj", {"gate_proj", "up_proj"}},
       {"gate_up_proj", {"w1", "w3"}},
       {"down_proj", {"down_proj"}},
       {"down_proj", {"w2"}}}};
  constexpr std::string_view kMixtralScope = ".block_sparse_moe.";
  auto hasModelName = [&](auto predicate) {
    return std::ranges::any_of(modelNames, predicate);
  };
  bool stacksExperts = hasModelName(
      [](const std::string &name) { return name.ends_with(".gate_up_proj"); });
  bool renamesScope =
      stacksExperts && !hasModelName([&](const std::string &name) {
        return name.contains(kMixtralScope);
      });
  auto getModelName = [&](std::string name) {
    size_t start = renamesScope ? name.find(kMixtralScope) : std::string::npos;
    return start == std::string::npos
               ? name
               : name.replace(start, kMixtralScope.size(), ".mlp.");
  };

  std::map<std::string, std::vector<std::string>> groups;
  std::set<std::string> ungrouped = fileNames;
  for (const std::string &name : fileNames)
    for (const StackedWeight &stacked : stackedWeights) {
      std::string firstSuffix =
          std::format("0.{}.weight", stacked.parts.front());
      if (!stacksExperts || !name.ends_with(".experts." + firstSuffix))
        continue;
      std::string scope = name.substr(0, name.size() - firstSuffix.size());
      std::vector<std::string> &keys =
          groups[getModelName(scope) + std::string(stacked.name)];
      auto getNextKey = [&] {
        auto [expert, part] =
            std::div(std::ssize(keys), std::ssize(stacked.parts));
        return std::format("{}{}.{}.weight", scope, expert,
                           stacked.parts[part]);
      };
      while (ungrouped.erase(getNextKey()) > 0)
        keys.push_back(getNextKey());
    }
  for (const std::string &name : ungrouped)
    groups[getModelName(name)] = {name};
  return groups;
}

} // namespace meshwright::runtime
