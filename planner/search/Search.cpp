// A best-first search. Each candidate starts with a lower bound on its step
// time, and the candidate with the best current estimate is refined by the next
// of three increasingly expensive actions: profiling the deduplicated model,
// profiling recomputation, and compiling and simulating the full model. Each
// compilation corrects the estimates of similar candidates.

#include "planner/search/Search.h"

#include "passes/Driver.h"
#include "planner/Lower.h"
#include "planner/cost/Arithmetic.h"
#include "planner/cost/MemoryOverhead.h"
#include "planner/cost/Simulate.h"
#include "planner/search/Estimate.h"
#include "planner/search/StrategyWriter.h"
#include "support/Format.h"

#include <climits>

namespace meshwright::planner {
namespace {

/// At effort 1, the search compiles about `kOpBudget` ops in total, but may
/// always compile `kMinPlanBudget` plans.
constexpr double kOpBudget = 3500, kMinPlanBudget = 5;
/// The model-independent cost of one compilation, in ops.
constexpr double kCompilationOverheadOps = 15;
/// The number of micro-batches whose simulation costs as much as a compilation.
constexpr int64_t kMicroBatchesPerCompilation = 32;
/// A candidate is refined if its estimate exceeds the best step time by less
/// than this fraction, which falls linearly as `kOpBudget` is used up.
constexpr double kInitialMargin = 0.5, kFinalMargin = 0.07;
/// The `getCandidateDistance` at which a time correction has no more effect.
constexpr double kMaxCorrectionDistance = 16;
/// Favors candidates that were never compiled, which may beat their estimates,
/// over compiling a candidate again with different recomputation.
constexpr double kRecompilationPenalty = 1.03;

/// The error of an estimate, as measured by compiling the candidate.
struct EstimateCorrection {
  /// The actual value divided by the estimate.
  double timeRatio = 1, arenaRatio = 1;
  /// The actual overhead minus `Profile::overheadBytes`.
  double extraOverheadBytes = 0;
  /// The distance between the compiled candidate and the corrected candidate.
  int distance = INT_MAX;
};

/// Returns a weighted count of the settings in which `a` and `b` differ.
int getCandidateDistance(const Candidate &a, const Candidate &b) {
  return 8 * ((a.stageCount > 1) != (b.stageCount > 1)) +
         4 * (a.getTensorParallelSize() != b.getTensorParallelSize()) +
         3 * (a.schedule != b.schedule) + 3 * (a.zeroStage != b.zeroStage) +
         3 * ((a.microBatchCount > 1) != (b.microBatchCount > 1)) +
         2 * (a.tensorParallelPlan != b.tensorParallelPlan) +
         2 * (a.stageCount != b.stageCount) + (a.chunkCount != b.chunkCount) +
         (a.getDataParallelSize() != b.getDataParallelSize()) +
         (a.microBatchCount != b.microBatchCount);
}

/// The profiles that all candidates with one `TensorParallelPlan` share. The
/// arrays are indexed by whether gradients accumulate over micro-batches.
struct ProfileCache {
  /// Keyed by the micro-batch size per rank.
  std::array<std::map<int64_t, Profile>, 2> profiles;
  /// Whether the compiler rejected the last profiling attempt.
  std::array<bool, 2> hasProfileFailed{};
  std::optional<RecomputeCandidates> recomputeCandidates;
  /// The micro-batch size per rank at which `recomputeCandidates` was measured.
  int64_t recomputeMicroBatchSize = 1;
};

/// In order of increasing cost and accuracy.
enum class SearchAction : uint8_t {
  Profile,
  FindRecomputeCandidates,
  Compile,
  None
};

struct CandidateState {
  Candidate candidate;
  Estimate lowerBound, estimate;
  EstimateCorrection correction;
  const Profile *profile = nullptr;
  SearchAction nextAction = SearchAction::Profile;
  bool isStale = true, hasFailed = false;
  /// The estimated step time and the bytes above the memory limit, after
  /// `correction`. Both are optimistic until `nextAction` is `Compile`.
  double stepSeconds = 0, excessBytes = 0;
  /// The recompute choices with which the candidate has been compiled.
  std::vector<std::vector<RecomputeChoice>> compiledVariants;
};

class PlanSearch {
public:
  PlanSearch(const CompileRequest &request, const Cluster &cluster)
      : request(request), cluster(cluster), context(createContext()),
        model(*context, request), searchSpace(model, request.strategy, cluster),
        strategyWriter(model, request.strategy, searchSpace.getFixedSettings()),
        estimator(model, cluster) {
    for (const Candidate &candidate : searchSpace.getCandidates())
      states.push_back({candidate, estimator.estimateLowerBound(candidate)});
    std::ranges::stable_sort(states, {}, [](const CandidateState &state) {
      return state.lowerBound.stepSeconds;
    });
    result.candidateCount = std::ssize(states);
  }

  SearchResult findBestPlan(double effort) {
    searchWithMemoryLimit(cluster.memoryBytes, effort);
    // Memory estimates are inexact, so if no plan fits, minimize memory
    // instead.
    if (bestPlan && !bestPlan->fitsInMemory(cluster)) {
      searchWithMemoryLimit(0, effort);
      if (bestPlan->fitsInMemory(cluster))
        searchWithMemoryLimit(cluster.memoryBytes, effort);
    }
    if (!bestPlan)
      std::rethrow_exception(firstError);
    result.bestPlan = *bestPlan;
    return result;
  }

private:
  void searchWithMemoryLimit(double limitBytes, double effort) {
    memoryLimitBytes = limitBytes;
    for (CandidateState &state : states) {
      state.isStale = true;
      state.nextAction = SearchAction::Profile;
    }
    double compiledPlanCount = 0, compiledOpCount = 0;
    while (CandidateState *state = selectNextCandidate()) {
      if (!isWithinBudget(*state, compiledPlanCount / kMinPlanBudget / effort,
                          compiledOpCount / kOpBudget / effort))
        break;
      if (state->nextAction == SearchAction::Compile) {
        ++compiledPlanCount;
        compiledOpCount +=
            kCompilationOverheadOps +
            toDouble(model.opCount * (kMicroBatchesPerCompilation +
                                      state->candidate.microBatchCount)) /
                kMicroBatchesPerCompilation;
      }
      try {
        if (state->nextAction == SearchAction::Compile)
          compileCandidate(*state);
        else
          profileCandidate(*state);
      } catch (const InputError &) {
        // The compiler rejects some candidates, such as micro-batching of a
        // model whose ops combine samples.
        state->hasFailed = true;
        state->nextAction = SearchAction::None;
        if (!firstError)
          firstError = std::current_exception();
      }
    }
  }

  /// Returns the unfinished candidate with the lowest `excessBytes` and then
  /// the lowest `stepSeconds`, or null if all are finished.
  CandidateState *selectNextCandidate() {
    CandidateState *selected = nullptr;
    for (CandidateState &state : states) {
      if (selected && selected->excessBytes == 0 &&
          state.lowerBound.stepSeconds >= selected->stepSeconds)
        break;
      if (state.isStale && state.nextAction != SearchAction::None)
        updateEstimate(state);
      if (state.nextAction != SearchAction::None &&
          (!selected ||
           std::pair(state.excessBytes, state.stepSeconds) <
               std::pair(selected->excessBytes, selected->stepSeconds)))
        selected = &state;
    }
    return selected;
  }

  /// `planBudgetUsed` and `opBudgetUsed` are fractions of the two budgets.
  /// Until a plan fits, a candidate that is estimated to fit gets three times
  /// the budget.
  bool isWithinBudget(const CandidateState &state, double planBudgetUsed,
                      double opBudgetUsed) const {
    if (!bestPlan)
      return true;
    double budgetUsed = std::min(planBudgetUsed, opBudgetUsed);
    if (!bestPlan->fitsInMemory(cluster))
      return budgetUsed < (state.excessBytes > 0 ? 1 : 3);
    double margin =
        std::lerp(kInitialMargin, kFinalMargin, std::min(opBudgetUsed, 1.0));
    return budgetUsed < 1 &&
           (state.excessBytes > 0 ||
            state.stepSeconds < (1 + margin) * bestPlan->stepSeconds);
  }

  /// Returns the number of samples that one rank has in one micro-batch.
  int64_t getLocalMicroBatchSize(const Candidate &candidate) const {
    return llvm::divideCeilSigned(
        llvm::divideCeilSigned(model.batchSize, candidate.microBatchCount),
        candidate.getDataParallelSize());
  }

  /// Returns the cached profile with the nearest micro-batch size, if any, and
  /// sets `state.nextAction`. No new profile is needed if the sizes are close,
  /// or if the size-independent part of the profile's time is small.
  ScaledMeasurement<Profile> selectProfile(CandidateState &state,
                                           const ProfileCache &cache) const {
    constexpr double kMaxSizeRatio = 2, kMaxFixedFraction = 0.15;
    bool accumulatesGradients = state.candidate.microBatchCount > 1;
    ScaledMeasurement<Profile> nearest;
    auto getSizeRatio = [](double scale) { return std::max(scale, 1 / scale); };
    for (const auto &[microBatchSize, profile] :
         cache.profiles[accumulatesGradients])
      if (double scale = toDouble(getLocalMicroBatchSize(state.candidate)) /
                         toDouble(microBatchSize);
          !nearest.measurement ||
          getSizeRatio(scale) < getSizeRatio(nearest.scale))
        nearest = {&profile, scale};
    SectionCosts times = nearest.measurement
                             ? nearest.measurement->sumTimesOverLayers()
                             : SectionCosts();
    bool isAccurate =
        nearest.measurement &&
        (getSizeRatio(nearest.scale) <= kMaxSizeRatio ||
         times.fixedSeconds < times.getTotalSeconds() * kMaxFixedFraction *
                                  std::min(nearest.scale, 1.0));
    state.nextAction = isAccurate ? SearchAction::Compile
                       : cache.hasProfileFailed[accumulatesGradients]
                           ? SearchAction::None
                           : SearchAction::Profile;
    return nearest;
  }

  void updateEstimate(CandidateState &state) {
    const Candidate &candidate = state.candidate;
    const EstimateCorrection &correction = state.correction;
    const ProfileCache &cache = profileCaches[candidate.tensorParallelPlan];
    ScaledMeasurement<Profile> profile = selectProfile(state, cache);
    state.profile = profile.measurement;
    state.isStale = false;
    double overheadBytes = correction.extraOverheadBytes +
                           (state.profile ? state.profile->overheadBytes : 0);
    double maxArenaBytes =
        (memoryLimitBytes - overheadBytes) / correction.arenaRatio;
    if (state.profile) {
      ScaledMeasurement<RecomputeCandidates> recomputeCandidates{
          cache.recomputeCandidates ? &*cache.recomputeCandidates : nullptr,
          toDouble(getLocalMicroBatchSize(candidate)) /
              toDouble(cache.recomputeMicroBatchSize)};
      state.estimate = estimator.estimateFromProfile(
          candidate, profile, recomputeCandidates, maxArenaBytes);
    } else {
      state.estimate = state.lowerBound;
      state.estimate.stepSeconds +=
          lowerBoundGapSeconds.value_or(0) / toDouble(candidate.getRankCount());
    }
    double arenaBytes = state.estimate.arenaBytes;
    if (arenaBytes > maxArenaBytes && !cache.recomputeCandidates &&
        !searchSpace.getFixedSettings().recompute) {
      // Until recomputation is profiled, assume that it frees all activations.
      arenaBytes = state.estimate.stateBytes;
      if (state.nextAction == SearchAction::Compile)
        state.nextAction = SearchAction::FindRecomputeCandidates;
    }
    double correctionWeight =
        std::max(0.0, 1 - correction.distance / kMaxCorrectionDistance);
    state.stepSeconds =
        state.estimate.stepSeconds *
        std::pow(correction.timeRatio, correctionWeight) *
        (state.compiledVariants.empty() ? 1 : kRecompilationPenalty);
    state.excessBytes =
        std::max(0.0, (arenaBytes - maxArenaBytes) * correction.arenaRatio);
    if (state.hasFailed || llvm::is_contained(state.compiledVariants,
                                              state.estimate.recomputeChoices))
      state.nextAction = SearchAction::None;
  }

  /// Performs the actions `Profile` and `FindRecomputeCandidates`.
  void profileCandidate(CandidateState &state) {
    const Candidate &candidate = state.candidate;
    for (CandidateState &other : states)
      other.isStale |=
          other.candidate.tensorParallelPlan == candidate.tensorParallelPlan;
    ProfileCache &cache = profileCaches[candidate.tensorParallelPlan];
    auto profileWithRecompute = [&](const std::vector<std::string> &scopes) {
      ++result.profileCount;
      return profileModel(*context,
                          createRequest(strategyWriter.formatProfilingStrategy(
                              candidate, scopes)),
                          cluster);
    };
    bool accumulatesGradients = candidate.microBatchCount > 1;
    int64_t microBatchSize = getLocalMicroBatchSize(candidate);
    // The flag stays set if `profileWithRecompute` throws.
    cache.hasProfileFailed[accumulatesGradients] = true;
    std::map<int64_t, Profile> &profiles = cache.profiles[accumulatesGradients];
    if (!profiles.contains(microBatchSize))
      profiles.emplace(microBatchSize, profileWithRecompute({}));
    cache.hasProfileFailed[accumulatesGradients] = false;
    const Profile &profile = profiles.at(microBatchSize);
    if (!lowerBoundGapSeconds && candidate.getTensorParallelSize() == 1)
      recordLowerBoundGap(candidate, profile.sumTimesOverLayers());
    if (state.nextAction == SearchAction::FindRecomputeCandidates) {
      cache.recomputeCandidates = findRecomputeCandidates(
          profile, model.scopeNames, profileWithRecompute);
      cache.recomputeMicroBatchSize = microBatchSize;
    }
  }

  /// Sets `lowerBoundGapSeconds` from the profiled `times` of `candidate`,
  /// which has no tensor parallelism.
  void recordLowerBoundGap(const Candidate &candidate,
                           const SectionCosts &times) {
    double fullBatchSeconds = (times.getTotalSeconds() - times.fixedSeconds) *
                              toDouble(model.batchSize) /
                              toDouble(getLocalMicroBatchSize(candidate));
    lowerBoundGapSeconds =
        std::max(0.0, fullBatchSeconds -
                          candidate.tensorParallelPlan->lowerBoundSeconds);
    for (CandidateState &state : states)
      state.isStale = true;
  }

  CompileRequest createRequest(std::string strategy) const {
    CompileRequest modifiedRequest = request;
    modifiedRequest.strategy.text = std::move(strategy);
    return modifiedRequest;
  }

  void compileCandidate(CandidateState &state) {
    const ProfileCache &cache =
        profileCaches[state.candidate.tensorParallelPlan];
    std::vector<std::string> recomputedScopes;
    if (cache.recomputeCandidates)
      recomputedScopes = getRecomputedScopes(state.estimate.recomputeChoices,
                                             *cache.recomputeCandidates,
                                             state.profile->structure);
    state.compiledVariants.push_back(state.estimate.recomputeChoices);
    Plan plan = evaluateStrategy(
        strategyWriter.formatStrategy(state.candidate, recomputedScopes));
    ++result.compilationCount;
    if (!bestPlan || getSortKey(plan) < getSortKey(*bestPlan))
      bestPlan = plan;
    propagateCorrection(state.candidate,
                        {plan.stepSeconds / state.estimate.stepSeconds,
                         toDouble(plan.arenaBytes) / state.estimate.arenaBytes,
                         toDouble(plan.totalBytes - plan.arenaBytes) -
                             state.profile->overheadBytes});
  }

  Plan evaluateStrategy(std::string strategy) {
    program::Program program =
        lowerModel(*context, createRequest(strategy)).program;
    if (program.rankCount > cluster.getGpuCount())
      throwInputError(request.strategy.name,
                      "the plan has {} ranks, but the cluster has {} GPUs; use "
                      "smaller meshes or a larger --gpus",
                      program.rankCount, cluster.getGpuCount());
    Plan plan{std::move(strategy), program.rankCount};
    for (const program::RankProgram &rankProgram : program.rankPrograms) {
      plan.arenaBytes = std::max(plan.arenaBytes, rankProgram.deviceArenaBytes);
      plan.totalBytes =
          std::max(plan.totalBytes,
                   rankProgram.deviceArenaBytes +
                       estimateOverheadBytes(rankProgram, program, cluster));
    }
    plan.stepSeconds = simulateStep(program, cluster).stepSeconds;
    return plan;
  }

  std::pair<int64_t, double> getSortKey(const Plan &plan) const {
    return {plan.fitsInMemory(cluster) ? 0 : plan.totalBytes, plan.stepSeconds};
  }

  /// Gives `correction` to each candidate whose nearest compiled candidate is
  /// now `compiledCandidate`.
  void propagateCorrection(const Candidate &compiledCandidate,
                           EstimateCorrection correction) {
    for (CandidateState &state : states) {
      correction.distance =
          getCandidateDistance(state.candidate, compiledCandidate);
      if (correction.distance > state.correction.distance)
        continue;
      state.correction = correction;
      state.isStale = true;
    }
  }

  const CompileRequest &request;
  const Cluster &cluster;
  std::unique_ptr<mlir::MLIRContext> context;
  Model model;
  SearchSpace searchSpace;
  StrategyWriter strategyWriter;
  Estimator estimator;
  /// Sorted by `lowerBound.stepSeconds`.
  std::vector<CandidateState> states;
  std::map<const TensorParallelPlan *, ProfileCache> profileCaches;
  /// The memory per GPU that the current round of the search targets.
  double memoryLimitBytes = 0;
  /// The single-GPU time for the full batch that the lower bounds omit. An
  /// unprofiled candidate is assumed to divide it evenly among its ranks.
  std::optional<double> lowerBoundGapSeconds;
  std::optional<Plan> bestPlan;
  std::exception_ptr firstError;
  SearchResult result;
};

} // namespace

SearchResult searchPlans(const CompileRequest &request, const Cluster &cluster,
                         double effort) {
  return PlanSearch(request, cluster).findBestPlan(effort);
}

} // namespace meshwright::planner
