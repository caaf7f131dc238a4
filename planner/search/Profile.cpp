#include "planner/search/Profile.h"

#include "dialects/exec/Exec.h"
#include "planner/Lower.h"
#include "planner/cost/CommunicationCost.h"
#include "planner/cost/LaunchCost.h"
#include "planner/cost/MemoryOverhead.h"

#include "llvm/ADT/StringMap.h"

using namespace mlir;
using namespace meshwright::program;

namespace meshwright::planner {
namespace {

/// Describes the model op that a launch was lowered from.
struct LaunchOrigin {
  size_t section = 0;
  bool isGradientOp = false;
};
/// Indexed by fragment and then by launch.
using LaunchOrigins = std::vector<std::vector<LaunchOrigin>>;

/// Computes the `SectionCosts` of the first micro-batch of one `RankProgram`.
class RankProfiler {
public:
  RankProfiler(const Program &program, const RankProgram &rankProgram,
               const LaunchOrigins &origins, size_t sectionCount)
      : sectionCosts(sectionCount), program(program), rankProgram(rankProgram),
        origins(origins) {}

  void addLaunchTimes(const Cluster &cluster) {
    for (const Task &task : rankProgram.gradients) {
      const Fragment &fragment = rankProgram.fragments[task.fragmentIndex];
      if (task.microBatch > 0 || fragment.name == "prologue" ||
          fragment.name == "epilogue")
        continue;
      fragmentStarts[task.fragmentIndex] = sectionByPosition.size();
      for (auto [launch, origin] :
           llvm::zip(fragment.launches, origins[task.fragmentIndex])) {
        size_t position = sectionByPosition.size();
        if (origin.isGradientOp)
          backwardStart = std::min(backwardStart, position);
        addLaunchTime(launch, sectionCosts[origin.section],
                      position >= backwardStart, cluster);
        sectionByPosition.push_back(origin.section);
      }
    }
  }

  /// Must be called after `addLaunchTimes`, which numbers the launches.
  void addBufferSizes(ArrayRef<ArenaBuffer> buffers) {
    std::vector<double> scratchDeltas(sectionByPosition.size() + 1);
    for (const ArenaBuffer &buffer : buffers) {
      if (buffer.isPersistent || buffer.role || buffer.uses.empty() ||
          !fragmentStarts.contains(buffer.uses.front().fragment) ||
          !fragmentStarts.contains(buffer.uses.back().fragment))
        continue;
      size_t firstUse = getPosition(buffer.uses.front());
      size_t lastUse = getPosition(buffer.uses.back());
      auto bytes = static_cast<double>(buffer.bytes);
      if (firstUse < backwardStart && lastUse >= backwardStart) {
        sectionCosts[sectionByPosition[firstUse]].savedBytes += bytes;
      } else if (firstUse <= lastUse) {
        scratchDeltas[firstUse] += bytes;
        scratchDeltas[lastUse + 1] -= bytes;
      }
    }
    double liveBytes = 0;
    for (auto [section, delta] : llvm::zip(sectionByPosition, scratchDeltas)) {
      liveBytes += delta;
      sectionCosts[section].scratchBytes =
          std::max(sectionCosts[section].scratchBytes, liveBytes);
    }
  }

  std::vector<SectionCosts> sectionCosts;

private:
  size_t getPosition(LaunchIndex index) const {
    return fragmentStarts.at(index.fragment) + index.launch;
  }

  void addLaunchTime(const Launch &launch, SectionCosts &costs, bool isBackward,
                     const Cluster &cluster) const {
    // `Estimator` models bucket communication, which depends on the ZeRO stage.
    if (isBucketCommunication(launch))
      return;
    bool isOnCriticalPath = launch.stream != Stream::AuxiliaryCompute &&
                            launch.stream != Stream::SmallKernels;
    double launchLatency = isOnCriticalPath ? cluster.launchLatency : 0;
    costs.fixedSeconds += launchLatency;
    costs.fixedSeconds += estimateLaunchLatency(launch, cluster);
    double &seconds = !isBackward ? costs.forwardSeconds
                      : launch.stream == Stream::Communication
                          ? costs.communicationSeconds
                          : costs.backwardSeconds;
    seconds += estimateLaunchSeconds(launch, 0, rankProgram, program, cluster) +
               launchLatency;
  }

  static bool isBucketCommunication(const Launch &launch) {
    return (std::holds_alternative<Collective>(launch.call) ||
            std::holds_alternative<Exchange>(launch.call)) &&
           getChannelId(launch) < 0;
  }

  const Program &program;
  const RankProgram &rankProgram;
  const LaunchOrigins &origins;
  /// A position is an index into the concatenated launches of the micro-batch.
  std::vector<size_t> sectionByPosition;
  /// The position of each fragment's first launch, by fragment index.
  std::map<int32_t, size_t> fragmentStarts;
  /// The position of the first launch of the backward pass.
  size_t backwardStart = SIZE_MAX;
};

/// Tracks the section of each op through the passes by the op's location.
class ModelProfiler {
public:
  Profile createProfile(MLIRContext &context, const CompileRequest &request,
                        const Cluster &cluster) {
    LoweredProgram lowered = lowerModel(
        context, request,
        {{"annotate", [&](ModuleOp module) { recordSections(module); }},
         {"complete", [&](ModuleOp module) { countParameters(module); }},
         {"plan-memory",
          [&](ModuleOp module) { recordLaunchOrigins(module); }}});
    for (auto [rankProgram, origins, buffers] :
         llvm::zip(lowered.program.rankPrograms, originsByRankProgram,
                   lowered.buffers)) {
      RankProfiler rankProfiler(lowered.program, rankProgram, origins,
                                profile.sectionCosts.size());
      rankProfiler.addLaunchTimes(cluster);
      rankProfiler.addBufferSizes(buffers);
      profile.overheadBytes = std::max(
          profile.overheadBytes, static_cast<double>(estimateOverheadBytes(
                                     rankProgram, lowered.program, cluster)));
      for (auto [maxCosts, rankCosts] :
           llvm::zip(profile.sectionCosts, rankProfiler.sectionCosts))
        for (auto member :
             {&SectionCosts::forwardSeconds, &SectionCosts::backwardSeconds,
              &SectionCosts::communicationSeconds, &SectionCosts::fixedSeconds,
              &SectionCosts::savedBytes, &SectionCosts::scratchBytes})
          maxCosts.*member = std::max(maxCosts.*member, rankCosts.*member);
    }
    // Reading the weights, and writing or accumulating their gradients, takes
    // the same time for any micro-batch size.
    double accessCount = lowered.program.microBatchCount > 1 ? 4 : 2;
    for (SectionCosts &costs : profile.sectionCosts)
      costs.fixedSeconds = std::min(
          costs.getTotalSeconds(),
          costs.fixedSeconds + 4 * accessCount * costs.trainableElementCount /
                                   cluster.memoryBandwidth);
    return std::move(profile);
  }

private:
  /// Deduplicates the layers of `module`, and records each op's section.
  void recordSections(ModuleOp module) {
    Block &step = *getStepBody(module, /*completed=*/false);
    DeduplicatedLayers layers = deduplicateLayers(step);
    for (Operation &op : step) {
      sectionByLocation.try_emplace(op.getLoc(), layers.sectionByOp.at(&op));
      if (auto parameter = dyn_cast<nn::ParameterOp>(op))
        sectionByParameter[parameter.getLabel()] = layers.sectionByOp.at(&op);
    }
    profile.sectionCosts.resize(layers.sections.size());
    profile.structure = static_cast<LayerStructure &&>(layers);
  }

  void countParameters(ModuleOp module) {
    for (auto parameter : getStepBody(module)->getOps<nn::ParameterOp>()) {
      auto elementCount = static_cast<double>(
          dist::getLayout(parameter).getMaxShardElementCount());
      SectionCosts &costs =
          profile.sectionCosts[sectionByParameter.lookup(parameter.getLabel())];
      (parameter.getFrozen() ? costs.frozenElementCount
                             : costs.trainableElementCount) += elementCount;
      costs.maxParameterElementCount =
          std::max(costs.maxParameterElementCount, elementCount);
    }
  }

  /// The location of a launch is a `NameLoc` with the name and the location of
  /// its model op. A launch with another location inherits the previous
  /// section.
  void recordLaunchOrigins(ModuleOp module) {
    for (auto function : module.getOps<func::FuncOp>()) {
      LaunchOrigins &origins = originsByRankProgram.emplace_back();
      size_t section = 0;
      for (auto fragment : function.getOps<exec::FragmentOp>()) {
        origins.emplace_back();
        for (exec::LaunchOp launch : fragment.getLaunches()) {
          auto location = dyn_cast<NameLoc>(launch.getLoc());
          if (location)
            section =
                sectionByLocation.lookup_or(location.getChildLoc(), section);
          origins.back().push_back(
              {section,
               location && location.getName().getValue().ends_with("_grad")});
        }
      }
    }
  }

  Profile profile;
  llvm::DenseMap<Location, size_t> sectionByLocation;
  llvm::StringMap<size_t> sectionByParameter;
  std::vector<LaunchOrigins> originsByRankProgram;
};

} // namespace

SectionCosts Profile::sumTimesOverLayers() const {
  SectionCosts sum;
  for (auto [section, costs] : llvm::zip(structure.sections, sectionCosts)) {
    auto layerCount =
        static_cast<double>(structure.groups[section.group].layers.size());
    for (auto member :
         {&SectionCosts::forwardSeconds, &SectionCosts::backwardSeconds,
          &SectionCosts::communicationSeconds, &SectionCosts::fixedSeconds})
      sum.*member += layerCount * costs.*member;
  }
  return sum;
}

Profile profileModel(MLIRContext &context, const CompileRequest &request,
                     const Cluster &cluster) {
  return ModelProfiler().createProfile(context, request, cluster);
}

} // namespace meshwright::planner
