// Converts between `Strategy` and `dist::StrategyAttr`.

#include "passes/strategy/Strategy.h"

#include "mlir/AsmParser/AsmParser.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/Diagnostics.h"

#include <format>

using namespace mlir;
using llvm::APFloat;

namespace meshwright {
namespace {

//===----------------------------------------------------------------------===//
// From the attribute
//===----------------------------------------------------------------------===//

/// `attribute` is an `OptimizerAttr` or a `ParameterGroupAttr`.
Hyperparameters importHyperparameters(auto attribute) {
  Hyperparameters settings{
      .type = attribute.getType(),
      .lr = attribute.getLr().convertToDouble(),
      .weightDecay = attribute.getWeightDecay().convertToDouble(),
      .momentum = attribute.getMomentum().convertToDouble(),
      .dampening = attribute.getDampening().convertToDouble(),
      .nesterov = attribute.getNesterov(),
      .beta1 = attribute.getBeta1().convertToDouble(),
      .beta2 = attribute.getBeta2().convertToDouble(),
      .eps = attribute.getEps().convertToDouble(),
      .alpha = attribute.getAlpha().convertToDouble(),
      .lrDecay = attribute.getLrDecay().convertToDouble(),
      .amsgrad = attribute.getAmsgrad(),
      .centered = attribute.getCentered(),
      .inputRow = attribute.getInputRow(),
      .function = attribute.getFunction().str()};
  if (dist::AdafactorAttr adafactor = attribute.getAdafactor()) {
    settings.beta2Decay = adafactor.getBeta2Decay().convertToDouble();
    settings.eps2 = adafactor.getEps2().convertToDouble();
    settings.clipThreshold = adafactor.getD().convertToDouble();
  }
  if (dist::MuonAttr muon = attribute.getMuon()) {
    settings.nsCoefficients = {muon.getA().convertToDouble(),
                               muon.getB().convertToDouble(),
                               muon.getC().convertToDouble()};
    settings.nsSteps = muon.getNsSteps();
    settings.lrAdjustment = muon.getAdjustLrFn();
  }
  return settings;
}

Strategy::Optimizer importOptimizer(dist::OptimizerAttr attribute,
                                    const std::string &file) {
  Strategy::Optimizer optimizer{importHyperparameters(attribute)};
  for (auto [index, group] : llvm::enumerate(attribute.getGroups()))
    optimizer.groups.push_back(
        {Glob(group.getMatch().str(),
              std::format("optimizer.groups[{}].match", index), file),
         importHyperparameters(group)});
  if (!attribute.getClipNorm().isZero())
    optimizer.clipNorm = attribute.getClipNorm().convertToDouble();
  if (dist::LrScheduleAttr schedule = attribute.getSchedule()) {
    optimizer.warmupSteps = schedule.getWarmupSteps();
    optimizer.decay = schedule.getDecay();
    optimizer.totalSteps = schedule.getTotalSteps();
    optimizer.finalRatio = schedule.getFinalRatio().convertToDouble();
  }
  if (DictionaryAttr offsets = attribute.getUpdateOffsets())
    for (NamedAttribute offset : offsets)
      optimizer.updateOffsets[offset.getName().str()] =
          cast<IntegerAttr>(offset.getValue()).getInt();
  return optimizer;
}

Strategy::PlaceRule importPlaceRule(dist::PlaceRuleAttr attribute, size_t index,
                                    const std::string &file) {
  Strategy::PlaceRule rule{Glob(attribute.getMatch().str(),
                                std::format("place[{}].match", index), file)};
  if (FlatSymbolRefAttr mesh = attribute.getMesh())
    rule.mesh = mesh.getValue();
  for (const dist::Placement &placement :
       dist::toPlacements(attribute.getPlacements()))
    rule.placements.push_back(dist::toString(placement));
  return rule;
}

std::vector<Glob> importGlobs(ArrayRef<StringAttr> patterns,
                              std::string_view key, const std::string &file) {
  std::vector<Glob> globs;
  for (auto [index, pattern] : llvm::enumerate(patterns))
    globs.emplace_back(pattern.str(), std::format("{}[{}]", key, index), file);
  return globs;
}

//===----------------------------------------------------------------------===//
// To the attribute
//===----------------------------------------------------------------------===//

/// Builds the attribute for each section of a strategy.
class StrategyExporter {
public:
  StrategyExporter(const Strategy &strategy, MLIRContext *context)
      : strategy(strategy), context(context) {}

  SmallVector<dist::MeshAttr> exportMeshes() const {
    return llvm::map_to_vector(
        strategy.meshes, [&](const Strategy::Mesh &mesh) {
          return dist::buildMeshAttr(context, mesh.name, mesh.axes, mesh.shape,
                                     mesh.ranks);
        });
  }

  SmallVector<dist::PlaceRuleAttr> exportPlaceRules() const {
    SmallVector<dist::PlaceRuleAttr> rules;
    for (auto [index, rule] : llvm::enumerate(strategy.placeRules)) {
      SmallVector<Attribute> placements;
      for (const std::string &text : rule.placements)
        placements.push_back(parsePlacement(text, index));
      rules.push_back(dist::PlaceRuleAttr::get(
          context, exportGlob(rule.match),
          rule.mesh.empty() ? nullptr
                            : FlatSymbolRefAttr::get(context, rule.mesh),
          ArrayAttr::get(context, placements)));
    }
    return rules;
  }

  SmallVector<StringAttr> exportGlobs(ArrayRef<Glob> globs) const {
    return llvm::map_to_vector(
        globs, [&](const Glob &glob) { return exportGlob(glob); });
  }

  dist::OptimizerAttr exportOptimizer() const {
    const Strategy::Optimizer &optimizer = strategy.optimizer;
    SmallVector<dist::ParameterGroupAttr> groups;
    for (const Strategy::ParameterGroup &group : optimizer.groups)
      groups.push_back(exportHyperparameters<dist::ParameterGroupAttr>(
          std::tuple(exportGlob(group.match)), group.hyperparameters));
    dist::LrScheduleAttr schedule;
    if (optimizer.warmupSteps > 0 || optimizer.decay != dist::DecayKind::None)
      schedule = dist::LrScheduleAttr::get(
          context, optimizer.warmupSteps, optimizer.decay, optimizer.totalSteps,
          APFloat(optimizer.finalRatio));
    Builder builder(context);
    SmallVector<NamedAttribute> offsets;
    for (const auto &[name, offset] : optimizer.updateOffsets)
      if (!name.empty())
        offsets.emplace_back(builder.getStringAttr(name),
                             builder.getI64IntegerAttr(offset));
    return exportHyperparameters<dist::OptimizerAttr>(
        std::tuple(), optimizer.hyperparameters,
        APFloat(optimizer.clipNorm.value_or(0)), ArrayRef(groups), schedule,
        offsets.empty() ? DictionaryAttr()
                        : builder.getDictionaryAttr(offsets));
  }

  dist::LossScaleAttr exportLossScale() const {
    return dist::LossScaleAttr::get(context, APFloat(strategy.initialLossScale),
                                    strategy.lossScaleGrowthInterval);
  }

  dist::Fp8Attr exportFp8() const {
    return dist::Fp8Attr::get(context, exportGlobs(strategy.fp8.exclude),
                              strategy.fp8.minWidth);
  }

  dist::GradientSyncAttr exportGradientSync() const {
    return dist::GradientSyncAttr::get(context, strategy.averageGradients,
                                       strategy.bucketBytes);
  }

  dist::ZeroAttr exportZero() const {
    const auto &[stage, axis, dim, offload] = strategy.zero;
    return dist::ZeroAttr::get(context, stage, axis, dim, offload);
  }

  dist::MemoryAttr exportMemory() const {
    const auto &[recomputeBytes, tileBytes, maskBytes, roundFrozenWeights] =
        strategy.memory;
    return dist::MemoryAttr::get(context, recomputeBytes, tileBytes, maskBytes,
                                 roundFrozenWeights);
  }

  dist::PipelineAttr exportPipeline() const {
    const auto &[schedule, stages, chunks, axis] = strategy.pipeline;
    return dist::PipelineAttr::get(context, schedule, stages, chunks, axis);
  }

private:
  StringAttr exportGlob(const Glob &glob) const {
    return StringAttr::get(context, glob.getText());
  }

  /// Builds an `Attr` whose parameters are the tuple `leading`, the fields of
  /// `settings` and `trailing`.
  template <typename Attr>
  Attr exportHyperparameters(auto leading, const Hyperparameters &settings,
                             auto... trailing) const {
    dist::AdafactorAttr adafactor;
    if (settings.type == dist::OptimizerKind::Adafactor)
      adafactor = dist::AdafactorAttr::get(
          context, APFloat(settings.beta2Decay), APFloat(settings.eps2),
          APFloat(settings.clipThreshold));
    dist::MuonAttr muon;
    if (auto [a, b, c] = settings.nsCoefficients;
        settings.type == dist::OptimizerKind::Muon)
      muon = dist::MuonAttr::get(context, APFloat(a), APFloat(b), APFloat(c),
                                 settings.nsSteps, settings.lrAdjustment);
    return std::apply(
        [&](auto... leadingValues) {
          return Attr::get(context, leadingValues..., settings.type,
                           APFloat(settings.lr), APFloat(settings.weightDecay),
                           APFloat(settings.momentum),
                           APFloat(settings.dampening), settings.nesterov,
                           APFloat(settings.beta1), APFloat(settings.beta2),
                           APFloat(settings.eps), APFloat(settings.alpha),
                           APFloat(settings.lrDecay), settings.amsgrad,
                           settings.centered, settings.inputRow, adafactor,
                           muon, StringRef(settings.function), trailing...);
        },
        leading);
  }

  Attribute parsePlacement(const std::string &text, size_t ruleIndex) const {
    ScopedDiagnosticHandler suppressErrors(context, [](Diagnostic &) {});
    // The parser would read any text after a '>' as a type.
    if (!text.contains('>'))
      if (Attribute placement =
              parseAttribute("#dist.placement<" + text + ">", context))
        return placement;
    strategy.throwError(std::format(
        "place[{}] has the placement \"{}\"; expected \"replicate\", "
        "\"shard(d)\" or \"partial(sum|max|min)\"",
        ruleIndex, text));
  }

  const Strategy &strategy;
  MLIRContext *context;
};

} // namespace

Strategy Strategy::fromAttribute(dist::StrategyAttr attribute) {
  Strategy strategy;
  if (!attribute)
    return strategy;
  const std::string &file = strategy.file = attribute.getFile();
  for (dist::MeshAttr meshAttr : attribute.getMeshes()) {
    const dist::Mesh &mesh = meshAttr.getValue();
    strategy.meshes.push_back({mesh.getName(), mesh.getAxisNames(),
                               Shape(mesh.getShape()), mesh.getRanks()});
  }
  for (auto [index, rule] : llvm::enumerate(attribute.getPlace()))
    strategy.placeRules.push_back(importPlaceRule(rule, index, file));
  strategy.frozen = importGlobs(attribute.getFrozen(), "frozen", file);
  strategy.constants = importGlobs(attribute.getConstants(), "constants", file);
  strategy.recompute = importGlobs(attribute.getRecompute(), "recompute", file);
  if (dist::OptimizerAttr optimizer = attribute.getOptimizer())
    strategy.optimizer = importOptimizer(optimizer, file);
  strategy.precision = attribute.getPrecision();
  if (dist::LossScaleAttr lossScale = attribute.getLossScale()) {
    strategy.initialLossScale = lossScale.getInitial().convertToDouble();
    strategy.lossScaleGrowthInterval = lossScale.getGrowthInterval();
  }
  if (dist::Fp8Attr fp8 = attribute.getFp8())
    strategy.fp8 = {importGlobs(fp8.getExclude(), "fp8.exclude", file),
                    fp8.getMinWidth()};
  if (dist::GradientSyncAttr sync = attribute.getGradientSync()) {
    strategy.averageGradients = sync.getAverage();
    strategy.bucketBytes = sync.getBucketBytes();
  }
  if (dist::ZeroAttr zero = attribute.getZero())
    strategy.zero = {zero.getStage(), zero.getAxis().str(), zero.getDim(),
                     zero.getOffload()};
  if (dist::MemoryAttr memory = attribute.getMemory())
    strategy.memory = {memory.getRecomputeBytes(), memory.getTileBytes(),
                       memory.getMaskBytes(), memory.getRoundFrozenWeights()};
  strategy.microBatches = attribute.getMicroBatches();
  if (dist::PipelineAttr pipeline = attribute.getPipeline())
    strategy.pipeline = {pipeline.getSchedule(), pipeline.getStages(),
                         pipeline.getChunks(), pipeline.getAxis().str()};
  strategy.gpuArchitecture = attribute.getGpuArchitecture();
  strategy.deterministic = attribute.getDeterministic();
  strategy.seed = attribute.getSeed();
  strategy.compactTokens = attribute.getCompactTokens();
  strategy.statisticsPerMicroBatch = attribute.getStatisticsPerMicroBatch();
  strategy.countExpertTokens = attribute.getCountExpertTokens();
  return strategy;
}

dist::StrategyAttr Strategy::toAttribute(MLIRContext *context) const {
  Strategy defaults;
  StrategyExporter exporter(*this, context), defaultExporter(defaults, context);
  // A section that has only default values is null, so it is not printed.
  auto exportSection = [&]<typename Attr>(Attr (StrategyExporter::*method)()
                                              const) {
    Attr section = (exporter.*method)();
    return section == (defaultExporter.*method)() ? Attr() : section;
  };
  return dist::StrategyAttr::get(
      context, file, exporter.exportMeshes(), exporter.exportPlaceRules(),
      exporter.exportGlobs(frozen), exporter.exportGlobs(constants),
      exporter.exportGlobs(recompute),
      exportSection(&StrategyExporter::exportOptimizer), precision,
      exportSection(&StrategyExporter::exportLossScale),
      exportSection(&StrategyExporter::exportFp8),
      exportSection(&StrategyExporter::exportGradientSync),
      exportSection(&StrategyExporter::exportZero),
      exportSection(&StrategyExporter::exportMemory), microBatches,
      exportSection(&StrategyExporter::exportPipeline), gpuArchitecture,
      deterministic, seed, compactTokens, statisticsPerMicroBatch,
      countExpertTokens);
}

} // namespace meshwright
