// Verifies the strategy attributes. The strategy reader checks the same ranges
// with errors that name the JSON key, so these checks apply to hand-written IR.

#include "dialects/dist/Dist.h"
#include "program/Hyperparameters.h"
#include "program/Validate.h"

#include "llvm/Support/GlobPattern.h"

#include <format>
#include <limits>
#include <utility>

using namespace mlir;
using llvm::APFloat;

namespace meshwright::dist {
namespace {

using ErrorEmitter = function_ref<InFlightDiagnostic()>;

/// Checks the parameters of one attribute, and reports the first invalid one.
class ParameterChecker {
public:
  explicit ParameterChecker(ErrorEmitter emitError) : emitError(emitError) {}

  ParameterChecker &checkInt(std::string_view name, int64_t value, int64_t min,
                             int64_t max = kMaxInt) {
    if (value < min || value > max)
      report(
          max == kMaxInt
              ? std::format("{} is {}; expected at least {}", name, value, min)
              : std::format("{} is {}; expected an integer from {} to {}", name,
                            value, min, max));
    return *this;
  }

  ParameterChecker &checkFloat(std::string_view name, const APFloat &value,
                               double max = 1e30) {
    if (double number = value.convertToDouble();
        !(number >= 0 && number <= max))
      report(std::format("{} is {}; expected a number from 0 to {}", name,
                         number, max));
    return *this;
  }

  ParameterChecker &checkGlobs(std::string_view name,
                               ArrayRef<StringAttr> globs) {
    for (StringAttr glob : globs)
      if (auto pattern = llvm::GlobPattern::create(glob, kMaxGlobAlternatives);
          !pattern)
        report(std::format("{} \"{}\" is not a valid glob pattern: {}", name,
                           glob.str(), llvm::toString(pattern.takeError())));
    return *this;
  }

  ParameterChecker &checkHyperparameters(
      const APFloat &lr, const APFloat &weightDecay, const APFloat &momentum,
      const APFloat &dampening, const APFloat &beta1, const APFloat &beta2,
      const APFloat &eps, const APFloat &alpha, const APFloat &lrDecay,
      std::optional<int64_t> inputRow) {
    return checkFloat("lr", lr)
        .checkFloat("weight_decay", weightDecay)
        .checkFloat("momentum", momentum)
        .checkFloat("dampening", dampening, 1)
        .checkFloat("beta1", beta1, 1)
        .checkFloat("beta2", beta2, 1)
        .checkFloat("eps", eps)
        .checkFloat("alpha", alpha, 1)
        .checkFloat("lr_decay", lrDecay)
        .checkInt("input_row", inputRow.value_or(0), 0,
                  program::kMaxHyperparameterRows - 1);
  }

  LogicalResult getResult() const { return success(isValid); }

private:
  static constexpr int64_t kMaxInt = std::numeric_limits<int64_t>::max();

  void report(const std::string &message) {
    if (std::exchange(isValid, false))
      emitError() << message;
  }

  ErrorEmitter emitError;
  bool isValid = true;
};

} // namespace

LogicalResult PlaceRuleAttr::verify(ErrorEmitter emitError, StringAttr match,
                                    FlatSymbolRefAttr, ArrayAttr) {
  return ParameterChecker(emitError).checkGlobs("match", match).getResult();
}

// TableGen declares the verifiers, and passes an APFloat by value.
// NOLINTBEGIN(performance-unnecessary-value-param)
LogicalResult ParameterGroupAttr::verify(
    ErrorEmitter emitError, StringAttr match, OptimizerKind, APFloat lr,
    APFloat weightDecay, APFloat momentum, APFloat dampening, bool,
    APFloat beta1, APFloat beta2, APFloat eps, APFloat alpha, APFloat lrDecay,
    bool, bool, std::optional<int64_t> inputRow, AdafactorAttr, MuonAttr,
    StringRef) {
  return ParameterChecker(emitError)
      .checkGlobs("match", match)
      .checkHyperparameters(lr, weightDecay, momentum, dampening, beta1, beta2,
                            eps, alpha, lrDecay, inputRow)
      .getResult();
}

LogicalResult AdafactorAttr::verify(ErrorEmitter emitError, APFloat beta2Decay,
                                    APFloat eps2, APFloat d) {
  return ParameterChecker(emitError)
      .checkFloat("-beta2_decay", -beta2Decay)
      .checkFloat("eps2", eps2)
      .checkFloat("d", d)
      .getResult();
}

LogicalResult MuonAttr::verify(ErrorEmitter emitError, APFloat, APFloat,
                               APFloat, int64_t nsSteps, LrAdjustmentKind) {
  return ParameterChecker(emitError)
      .checkInt("ns_steps", nsSteps, 0, kMaxNewtonSchulzSteps)
      .getResult();
}

LogicalResult LrScheduleAttr::verify(ErrorEmitter emitError,
                                     int64_t warmupSteps, DecayKind decay,
                                     int64_t totalSteps, APFloat finalRatio) {
  if (decay != DecayKind::None && totalSteps <= warmupSteps)
    return emitError() << "total_steps is " << totalSteps
                       << "; expected more than warmup_steps (" << warmupSteps
                       << ") when decay is set";
  return ParameterChecker(emitError)
      .checkInt("warmup_steps", warmupSteps, 0)
      .checkFloat("final_ratio", finalRatio, 1)
      .getResult();
}

LogicalResult
OptimizerAttr::verify(ErrorEmitter emitError, OptimizerKind, APFloat lr,
                      APFloat weightDecay, APFloat momentum, APFloat dampening,
                      bool, APFloat beta1, APFloat beta2, APFloat eps,
                      APFloat alpha, APFloat lrDecay, bool, bool,
                      std::optional<int64_t> inputRow, AdafactorAttr, MuonAttr,
                      StringRef, APFloat clipNorm, ArrayRef<ParameterGroupAttr>,
                      LrScheduleAttr, DictionaryAttr updateOffsets) {
  if (updateOffsets)
    for (NamedAttribute offset : updateOffsets)
      if (auto count = dyn_cast<IntegerAttr>(offset.getValue());
          !count || !count.getType().isSignlessInteger(64) ||
          count.getInt() < 0)
        return emitError() << "update_offsets has " << offset.getValue()
                           << " for " << offset.getName()
                           << "; expected an i64 of at least 0";
  return ParameterChecker(emitError)
      .checkHyperparameters(lr, weightDecay, momentum, dampening, beta1, beta2,
                            eps, alpha, lrDecay, inputRow)
      .checkFloat("clip_norm", clipNorm)
      .getResult();
}

LogicalResult LossScaleAttr::verify(ErrorEmitter emitError, APFloat initial,
                                    int64_t growthInterval) {
  if (initial.isZero())
    return emitError() << "initial is 0; expected a positive loss scale";
  return ParameterChecker(emitError)
      .checkFloat("initial", initial)
      .checkInt("growth_interval", growthInterval, 1)
      .getResult();
}
// NOLINTEND(performance-unnecessary-value-param)

LogicalResult GradientSyncAttr::verify(ErrorEmitter emitError, bool,
                                       int64_t bucketBytes) {
  return ParameterChecker(emitError)
      .checkInt("bucket_bytes", bucketBytes, 1, kMaxStrategyInteger)
      .getResult();
}

LogicalResult ZeroAttr::verify(ErrorEmitter emitError, int64_t stage, StringRef,
                               std::optional<int64_t> dim, bool) {
  return ParameterChecker(emitError)
      .checkInt("stage", stage, dim ? 1 : 0, kMaxZeroStage)
      .checkInt("dim", dim.value_or(0), 0, kMaxZeroDim)
      .getResult();
}

LogicalResult Fp8Attr::verify(ErrorEmitter emitError,
                              ArrayRef<StringAttr> exclude, int64_t minWidth) {
  return ParameterChecker(emitError)
      .checkGlobs("exclude", exclude)
      .checkInt("min_width", minWidth, 0)
      .getResult();
}

LogicalResult MemoryAttr::verify(ErrorEmitter emitError, int64_t recomputeBytes,
                                 int64_t tileBytes, int64_t maskBytes, bool) {
  return ParameterChecker(emitError)
      .checkInt("recompute_bytes", recomputeBytes, 1)
      .checkInt("tile_bytes", tileBytes, 1)
      .checkInt("mask_bytes", maskBytes, 0)
      .getResult();
}

LogicalResult PipelineAttr::verify(ErrorEmitter emitError,
                                   ScheduleKind schedule, int64_t stages,
                                   int64_t chunks, StringRef) {
  int64_t requiredChunks = schedule == ScheduleKind::ZeroBubbleV ? 2 : 1;
  if (schedule != ScheduleKind::Interleaved && chunks != requiredChunks)
    return emitError() << "chunks is " << chunks << "; expected "
                       << requiredChunks << " for the schedule \""
                       << stringifyEnum(schedule) << "\"";
  return ParameterChecker(emitError)
      .checkInt("stages", stages, 1, kMaxPipelineStages)
      .checkInt("chunks", chunks, 1, kMaxPipelineChunks)
      .getResult();
}

LogicalResult StrategyAttr::verify(
    ErrorEmitter emitError, StringRef, ArrayRef<MeshAttr>,
    ArrayRef<PlaceRuleAttr>, ArrayRef<StringAttr> frozen,
    ArrayRef<StringAttr> constants, ArrayRef<StringAttr> recompute,
    OptimizerAttr, PrecisionKind, LossScaleAttr, Fp8Attr, GradientSyncAttr,
    ZeroAttr, MemoryAttr, int64_t microBatches, PipelineAttr,
    GpuArchitectureKind, bool, int64_t seed, bool, bool, bool) {
  return ParameterChecker(emitError)
      .checkGlobs("frozen", frozen)
      .checkGlobs("constants", constants)
      .checkGlobs("recompute", recompute)
      .checkInt("micro_batches", microBatches, 1, program::kMaxMicroBatches)
      .checkInt("seed", seed, 0)
      .getResult();
}

LogicalResult DistDialect::verifyOperationAttribute(Operation *op,
                                                    NamedAttribute attribute) {
  StringRef name = attribute.getName();
  Attribute value = attribute.getValue();
  if ((name == kStrategyAttrName && !isa<StrategyAttr>(value)) ||
      (name == kOptionsAttrName && !isa<CompileOptionsAttr>(value)))
    return emitError(op->getLoc())
           << name << " is " << value << "; expected #" << name << "<...>";
  return success();
}

} // namespace meshwright::dist
