#include "passes/strategy/Strategy.h"

#include "passes/strategy/JsonReader.h"
#include "passes/strategy/SourceError.h"
#include "program/Hyperparameters.h"
#include "program/Validate.h"

#include <format>

namespace meshwright {

static constexpr int64_t kMaxInteger = dist::kMaxStrategyInteger;
static constexpr double kMinPositiveNumber = 1e-30, kMaxNumber = 1e30;

const Hyperparameters &
Strategy::Optimizer::getHyperparameters(llvm::StringRef parameterName) const {
  for (const ParameterGroup &group : llvm::reverse(groups))
    if (group.match.matches(parameterName))
      return group.hyperparameters;
  return hyperparameters;
}

static Glob readGlob(const JsonReader &json) {
  return Glob(json.getString(), json.getPath(), json.getFile().str());
}

/// Reads the spelling of an enumerator from 0 to `maxValue`, if `json` is
/// present.
template <typename Enum>
static void readEnum(const JsonReader &json, Enum &result, unsigned maxValue) {
  std::vector<std::string> names;
  for (unsigned value = 0; value <= maxValue; ++value)
    names.emplace_back(dist::stringifyEnum(static_cast<Enum>(value)));
  json.read(result, names);
}

static void readMesh(JsonReader &json, Strategy::Mesh &mesh) {
  json.getRequiredMember("axes").visitElements(
      [&](JsonReader &axis) { mesh.axes.push_back(axis.getString()); });
  json.getRequiredMember("shape").visitElements([&](JsonReader &size) {
    size.read(mesh.shape.emplace_back(), 1, dist::kMaxRanks);
  });
  json["ranks"].visitElements([&](JsonReader &rank) {
    rank.read(mesh.ranks.emplace_back(), 0, dist::kMaxRanks - 1);
  });
  if (auto verified = dist::Mesh::verify(mesh.axes, mesh.shape, mesh.ranks);
      !verified)
    json.throwError(verified.error());
}

static Strategy::PlaceRule readPlaceRule(JsonReader &json) {
  Strategy::PlaceRule rule{readGlob(json.getRequiredMember("match"))};
  json["mesh"].read(rule.mesh);
  json.getRequiredMember("placements")
      .visitElements([&](JsonReader &placement) {
        rule.placements.push_back(placement.getString());
      });
  return rule;
}

/// Returns PyTorch's defaults for `type`, except that `lr` is always 0.001.
static Hyperparameters getDefaultHyperparameters(dist::OptimizerKind type) {
  if (type == dist::OptimizerKind::Adafactor)
    return {.type = type, .eps = std::numeric_limits<float>::epsilon()};
  if (type == dist::OptimizerKind::Muon)
    return {.type = type,
            .weightDecay = 0.1,
            .momentum = 0.95,
            .nesterov = true,
            .eps = 1e-7};
  return {.type = type,
          .weightDecay = type == dist::OptimizerKind::AdamW ? 0.01 : 0,
          .eps = type == dist::OptimizerKind::Adagrad ? 1e-10 : 1e-8};
}

static void readSgd(JsonReader &json, Hyperparameters &settings) {
  json["momentum"].read(settings.momentum, 0, kMaxNumber);
  json["dampening"].read(settings.dampening, 0, 1);
  json["nesterov"].read(settings.nesterov);
  if (settings.nesterov && (settings.momentum == 0 || settings.dampening != 0))
    json["nesterov"].throwError(
        std::format("needs a momentum above 0 and a dampening of 0, but "
                    "momentum is {} and dampening is {}",
                    settings.momentum, settings.dampening));
}

static void readBetas(JsonReader &json, Hyperparameters &settings) {
  if (JsonReader list = json["betas"]) {
    SmallVector<double> betas;
    list.visitElements(
        [&](JsonReader &beta) { beta.read(betas.emplace_back(), 0, 1); });
    if (betas.size() != 2 || llvm::is_contained(betas, 1.0))
      list.throwError(
          std::format("must be two numbers below 1, not {}", betas));
    settings.beta1 = betas[0];
    settings.beta2 = betas[1];
  }
}

static void readAdafactor(JsonReader &json, Hyperparameters &settings) {
  json["beta2_decay"].read(settings.beta2Decay, -kMaxNumber, 0);
  json["eps"].read(settings.eps, 0, kMaxNumber);
  json["eps2"].read(settings.eps2, 0, kMaxNumber);
  json["d"].read(settings.clipThreshold, 1, kMaxNumber);
}

static void readMuon(JsonReader &json, Hyperparameters &settings) {
  json["momentum"].read(settings.momentum, 0, 1);
  json["nesterov"].read(settings.nesterov);
  json["eps"].read(settings.eps, 0, kMaxNumber);
  json["ns_steps"].read(settings.nsSteps, 0, dist::kMaxNewtonSchulzSteps);
  readEnum(json["adjust_lr_fn"], settings.lrAdjustment,
           dist::getMaxEnumValForLrAdjustmentKind());
  if (JsonReader list = json["ns_coefficients"]) {
    SmallVector<double> coefficients;
    list.visitElements([&](JsonReader &element) {
      element.read(coefficients.emplace_back(), -kMaxNumber, kMaxNumber);
    });
    if (coefficients.size() != settings.nsCoefficients.size())
      list.throwError(
          std::format("must be three numbers, not {}", coefficients));
    llvm::copy(coefficients, settings.nsCoefficients.begin());
  }
}

static void readCustom(JsonReader &json, Hyperparameters &settings) {
  (settings.function.empty() ? json.getRequiredMember("function")
                             : json["function"])
      .read(settings.function);
  json["momentum"].read(settings.momentum, 0, kMaxNumber);
  json["dampening"].read(settings.dampening, 0, 1);
  json["eps"].read(settings.eps, 0, kMaxNumber);
  json["alpha"].read(settings.alpha, 0, 1);
  json["lr_decay"].read(settings.lrDecay, 0, kMaxNumber);
  readBetas(json, settings);
}

/// Overrides `settings` with the keys of `json`. A different "type" first
/// resets them to that optimizer's defaults.
static void readHyperparameters(JsonReader &json, Hyperparameters &settings) {
  dist::OptimizerKind type = settings.type;
  readEnum(json["type"], type, dist::getMaxEnumValForOptimizerKind());
  if (type != settings.type)
    settings = getDefaultHyperparameters(type);
  json["lr"].read(settings.lr, 0, kMaxNumber);
  json["weight_decay"].read(settings.weightDecay, 0, kMaxNumber);
  if (JsonReader row = json["input_row"])
    row.read(settings.inputRow.emplace(), 0,
             program::kMaxHyperparameterRows - 1);
  switch (type) {
  case dist::OptimizerKind::Sgd:
    return readSgd(json, settings);
  case dist::OptimizerKind::Adam:
  case dist::OptimizerKind::AdamW:
    json["eps"].read(settings.eps, 0, kMaxNumber);
    json["amsgrad"].read(settings.amsgrad);
    return readBetas(json, settings);
  case dist::OptimizerKind::RmsProp:
    json["alpha"].read(settings.alpha, 0, 1);
    json["eps"].read(settings.eps, 0, kMaxNumber);
    json["momentum"].read(settings.momentum, 0, kMaxNumber);
    return json["centered"].read(settings.centered);
  case dist::OptimizerKind::Adagrad:
    json["lr_decay"].read(settings.lrDecay, 0, kMaxNumber);
    return json["eps"].read(settings.eps, 0, kMaxNumber);
  case dist::OptimizerKind::Adafactor:
    return readAdafactor(json, settings);
  case dist::OptimizerKind::Muon:
    return readMuon(json, settings);
  case dist::OptimizerKind::Custom:
    return readCustom(json, settings);
  }
}

int64_t Hyperparameters::getStateCount() const {
  switch (type) {
  case dist::OptimizerKind::Sgd:
    return momentum != 0;
  case dist::OptimizerKind::Adam:
  case dist::OptimizerKind::AdamW:
    return 2 + amsgrad;
  case dist::OptimizerKind::RmsProp:
    return 1 + centered + (momentum != 0);
  case dist::OptimizerKind::Adagrad:
  case dist::OptimizerKind::Muon:
    return 1;
  case dist::OptimizerKind::Adafactor:
    return 0;
  case dist::OptimizerKind::Custom:
    return 2;
  }
  std::unreachable();
}

bool Strategy::isConstant(llvm::StringRef parameterName) const {
  return llvm::any_of(constants, [&](const Glob &pattern) {
    return pattern.matches(parameterName);
  });
}

int64_t Strategy::Optimizer::getInputRowCount() const {
  int64_t lastRow = hyperparameters.inputRow.value_or(-1);
  for (const ParameterGroup &group : groups)
    lastRow = std::max(lastRow, group.hyperparameters.inputRow.value_or(-1));
  return lastRow + 1;
}

int64_t
Strategy::Optimizer::getUpdateOffset(llvm::StringRef parameterName) const {
  auto found = updateOffsets.find(parameterName.str());
  return found == updateOffsets.end() ? 0 : found->second;
}

static void readOptimizer(JsonReader &json, Strategy::Optimizer &optimizer) {
  readHyperparameters(json, optimizer.hyperparameters);
  if (JsonReader clip = json["clip_norm"])
    clip.read(optimizer.clipNorm.emplace(), kMinPositiveNumber, kMaxNumber);
  json["groups"].visitElements([&](JsonReader &element) {
    element.visitObject([&](JsonReader &group) {
      optimizer.groups.push_back({readGlob(group.getRequiredMember("match")),
                                  optimizer.hyperparameters});
      readHyperparameters(group, optimizer.groups.back().hyperparameters);
    });
  });
  json["update_offsets"].visitObject([&](JsonReader &offsets) {
    for (const std::string &name : offsets.getKeys())
      offsets[name].read(optimizer.updateOffsets[name], 0, kMaxInteger);
  });
  json["schedule"].visitObject([&](JsonReader &schedule) {
    schedule["warmup_steps"].read(optimizer.warmupSteps, 0, kMaxInteger);
    readEnum(schedule["decay"], optimizer.decay,
             dist::getMaxEnumValForDecayKind());
    if (optimizer.decay == Strategy::Optimizer::Decay::None)
      return;
    schedule.getRequiredMember("total_steps")
        .read(optimizer.totalSteps, optimizer.warmupSteps + 1, kMaxInteger);
    schedule["final_ratio"].read(optimizer.finalRatio, 0, 1);
  });
}

static void readZero(JsonReader &json, Strategy::Zero &zero) {
  json["stage"].read(zero.stage, 0, dist::kMaxZeroStage);
  json["axis"].read(zero.axis);
  json["offload"].read(zero.offload);
  if (JsonReader dim = json["dim"]) {
    dim.read(zero.dim.emplace(), 0, dist::kMaxZeroDim);
    if (zero.stage == 0)
      dim.throwError("needs a zero.stage of 1 or more, but zero.stage is 0");
  }
}

static void readPipeline(JsonReader &json, Strategy::Pipeline &pipeline) {
  readEnum(json["schedule"], pipeline.schedule,
           dist::getMaxEnumValForScheduleKind());
  json["stages"].read(pipeline.stages, 1, dist::kMaxPipelineStages);
  json["axis"].read(pipeline.axis);
  if (pipeline.schedule == dist::ScheduleKind::Interleaved ||
      pipeline.schedule == dist::ScheduleKind::ZeroBubbleV)
    pipeline.chunks = 2;
  if (JsonReader chunks = json["chunks"]) {
    if (pipeline.schedule != dist::ScheduleKind::Interleaved)
      chunks.throwError(std::format(
          "needs the schedule \"interleaved\", but pipeline.schedule is \"{}\"",
          dist::stringifyEnum(pipeline.schedule).str()));
    chunks.read(pipeline.chunks, 1, dist::kMaxPipelineChunks);
  }
}

static void readStrategy(JsonReader &json, Strategy &strategy) {
  json["meshes"].visitObject([&](JsonReader &meshes) {
    for (const std::string &name : meshes.getKeys())
      meshes[name].visitObject([&](JsonReader &mesh) {
        readMesh(mesh, strategy.meshes.emplace_back(Strategy::Mesh{name}));
      });
  });
  json["place"].visitElements([&](JsonReader &element) {
    element.visitObject([&](JsonReader &rule) {
      strategy.placeRules.push_back(readPlaceRule(rule));
    });
  });
  json["constants"].visitElements([&](JsonReader &element) {
    strategy.constants.push_back(readGlob(element));
  });
  json["frozen"].visitElements([&](JsonReader &element) {
    strategy.frozen.push_back(readGlob(element));
  });
  json["recompute"].visitElements([&](JsonReader &element) {
    strategy.recompute.push_back(readGlob(element));
  });
  json["optimizer"].visitObject(
      [&](JsonReader &section) { readOptimizer(section, strategy.optimizer); });
  readEnum(json["precision"], strategy.precision,
           dist::getMaxEnumValForPrecisionKind());
  auto requirePrecision = [&](JsonReader &section,
                              Strategy::Precision expected) {
    if (strategy.precision != expected)
      section.throwError(
          std::format("needs the precision \"{}\", but precision is \"{}\"",
                      dist::stringifyEnum(expected).str(),
                      dist::stringifyEnum(strategy.precision).str()));
  };
  json["loss_scale"].visitObject([&](JsonReader &scale) {
    requirePrecision(scale, Strategy::Precision::F16);
    scale["initial"].read(strategy.initialLossScale, kMinPositiveNumber,
                          kMaxNumber);
    scale["growth_interval"].read(strategy.lossScaleGrowthInterval, 1,
                                  kMaxInteger);
  });
  json["fp8"].visitObject([&](JsonReader &fp8) {
    requirePrecision(fp8, Strategy::Precision::FP8);
    fp8["exclude"].visitElements([&](JsonReader &element) {
      strategy.fp8.exclude.push_back(readGlob(element));
    });
    fp8["min_width"].read(strategy.fp8.minWidth, 0, kMaxInteger);
  });
  json["gradient_sync"].visitObject([&](JsonReader &sync) {
    sync["average"].read(strategy.averageGradients);
    sync["bucket_bytes"].read(strategy.bucketBytes, 1, kMaxInteger);
  });
  json["zero"].visitObject(
      [&](JsonReader &section) { readZero(section, strategy.zero); });
  json["memory"].visitObject([&](JsonReader &memory) {
    memory["recompute_bytes"].read(strategy.memory.recomputeBytes, 1,
                                   kMaxInteger);
    memory["tile_bytes"].read(strategy.memory.tileBytes, 1, kMaxInteger);
    memory["mask_bytes"].read(strategy.memory.maskBytes, 0, kMaxInteger);
    memory["round_frozen_weights"].read(strategy.memory.roundFrozenWeights);
  });
  json["micro_batches"].read(strategy.microBatches, 1,
                             program::kMaxMicroBatches);
  json["pipeline"].visitObject(
      [&](JsonReader &section) { readPipeline(section, strategy.pipeline); });
  readEnum(json["gpu_architecture"], strategy.gpuArchitecture,
           dist::getMaxEnumValForGpuArchitectureKind());
  json["deterministic"].read(strategy.deterministic);
  json["compact_tokens"].read(strategy.compactTokens);
  json["statistics_per_micro_batch"].read(strategy.statisticsPerMicroBatch);
  json["count_expert_tokens"].read(strategy.countExpertTokens);
  json["seed"].read(strategy.seed, 0, kMaxInteger);
}

Strategy Strategy::parse(const Source &source) {
  Strategy strategy;
  strategy.file = source.name;
  JsonReader::readFile(source,
                       [&](JsonReader &json) { readStrategy(json, strategy); });
  return strategy;
}

void Strategy::removeParallelism() {
  meshes.clear();
  placeRules.clear();
  recompute.clear();
  averageGradients = false;
  zero = {};
  // The micro-batches are then part of the definition of the loss.
  if (!statisticsPerMicroBatch)
    microBatches = 1;
  pipeline = {};
}

void Strategy::throwError(const llvm::Twine &message) const {
  throw SourceError(file, message.str());
}

} // namespace meshwright
