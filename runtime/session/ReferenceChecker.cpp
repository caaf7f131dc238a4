#include "runtime/session/ReferenceChecker.h"

#include "support/Format.h"
#include "support/Parallel.h"

#include <cmath>

using namespace meshwright::program;

namespace meshwright::runtime {
namespace {

struct TypedBytes {
  ElementType type;
  Bytes bytes;
};

/// Compares `a` with the expected value `scale * b`.
L2Distance computeL2Distance(TypedBytes a, TypedBytes b, double scale = 1) {
  constexpr int64_t kBlockSize = 2048;
  std::array<float, kBlockSize> actualBlock, expectedBlock;
  int64_t count = std::ssize(a.bytes) / getElementByteWidth(a.type);
  double difference = 0, norm = 0;
  for (int64_t start = 0; start < count; start += kBlockSize) {
    int64_t length = std::min(kBlockSize, count - start);
    for (auto [view, floats] :
         {std::pair(a, actualBlock.data()), std::pair(b, expectedBlock.data())})
      convertElements(
          view.type, view.bytes.data() + start * getElementByteWidth(view.type),
          ElementType::F32, reinterpret_cast<std::byte *>(floats), length);
    for (int64_t i = 0; i < length; ++i) {
      double expected = scale * expectedBlock[i];
      difference += (actualBlock[i] - expected) * (actualBlock[i] - expected);
      norm += expected * expected;
    }
  }
  return {std::sqrt(difference), std::sqrt(norm)};
}

} // namespace

ReferenceChecker::ReferenceChecker(const Program &plan,
                                   const Program &reference, const Rank &rank,
                                   const VerifyOptions &options,
                                   double tolerance, ComparisonResult &result)
    : plan(plan), reference(reference), options(options), tolerance(tolerance),
      result(result), transport(options.timeout),
      referenceRank{transport, getAvailableCoreCount(), rank.indexOnHost},
      dataset(reference, options.data),
      loader(reference, {.path = options.load, .keepsUnusedWeights = false}),
      session(
          reference, referenceRank, loader,
          {{.poisonArenas = options.executor.poisonArenas, .autotune = false},
           &dataset}),
      executor(session.getExecutor()) {}

void ReferenceChecker::checkInitialState(GatheredTensors initial) {
  matchTensors();
  state = std::move(initial);
  for (const auto &[tensor, value] : state) {
    std::string valueName = "the initial value";
    checkConsistentShards(tensor, value, valueName);
    if (plan.tensors[tensor].role == Role::Weight &&
        value.bytes != gatherReferenceTensor(tensor))
      throwMismatch(tensor, valueName,
                    "differs from the single-device reference");
  }
}

void ReferenceChecker::checkStep(int64_t step, PlanStepResult planStep) {
  stepSuffix = std::format(" at step {}", step + 1);
  restoreState();
  // The plan may have no scale for a tensor that the reference saves in FP8.
  if (planStep.metrics.skipped == 0)
    session.requestCalibration();
  session.feedStep(step);
  session.computeGradients();
  std::map<int32_t, L2Distance> gradients =
      measureGradients(planStep.intermediates);
  // Only the update writes metrics. Run it once for them, and again below
  // with the plan's gradients and statistics.
  executor.run(Section::Update);
  Report referenceMetrics = executor.readMetrics(step, 1).front();
  if (referenceMetrics.skipped != planStep.metrics.skipped)
    throw MismatchError(std::format(
        "meshwright: error: only {} overflowed and skipped the update{}",
        referenceMetrics.skipped != 0 ? "the single-device reference"
                                      : "the plan",
        stepSuffix));
  if (referenceMetrics.skipped == 0)
    compareGradients(planStep, referenceMetrics, gradients);

  restoreState();
  for (const auto &[tensor, value] : planStep.intermediates)
    writeReferenceTensor(tensor, value.bytes);
  executor.run(Section::Update);
  for (const auto &[tensor, value] : planStep.updatedState)
    compareUpdate(tensor, value);
  state = std::move(planStep.updatedState);
}

void ReferenceChecker::matchTensors() {
  std::map<std::pair<Role, std::string_view>, int32_t> unmatched;
  for (int32_t i = 0; i < std::ssize(plan.tensors); ++i)
    unmatched[{plan.tensors[i].role, plan.tensors[i].name}] = i;
  for (int32_t i = 0; i < std::ssize(reference.tensors); ++i) {
    const Tensor &description = reference.tensors[i];
    auto found = unmatched.extract({description.role, description.name});
    if (!found || plan.tensors[found.mapped()].shape != description.shape)
      throw MismatchError(std::format(
          "meshwright: error: the plan has no {} \"{}\" of shape {}",
          getRoleName(description.role), description.name, description.shape));
    referenceIndices[found.mapped()] = i;
    haveEqualTypes =
        haveEqualTypes && plan.tensors[found.mapped()].type == description.type;
  }
  for (const auto &[key, tensor] : unmatched)
    if (key.first != Role::Statistic)
      throwMismatch(tensor, std::format("the {}", getRoleName(key.first)),
                    "does not exist in the single-device reference");
}

const Tensor &ReferenceChecker::getReferenceTensor(int32_t tensor) const {
  return reference.tensors[referenceIndices.at(tensor)];
}

std::vector<std::byte> ReferenceChecker::gatherReferenceTensor(int32_t tensor) {
  return session.getGatherer().gather(referenceIndices.at(tensor)).bytes;
}

void ReferenceChecker::writeReferenceTensor(int32_t tensor, Bytes globalData) {
  if (!referenceIndices.contains(tensor))
    return;
  ElementType planType = plan.tensors[tensor].type,
              referenceType = getReferenceTensor(tensor).type;
  if (planType == referenceType)
    return executor.writeTensor(referenceIndices.at(tensor), globalData);
  std::vector<std::byte> converted(getSizeInBytes(getReferenceTensor(tensor)));
  convertElements(planType, globalData.data(), referenceType, converted.data(),
                  getElementCount(getReferenceTensor(tensor).shape));
  executor.writeTensor(referenceIndices.at(tensor), converted);
}

void ReferenceChecker::restoreState() {
  for (const auto &[tensor, value] : state)
    writeReferenceTensor(tensor, value.bytes);
  executor.run(Section::RefreshWeights);
}

std::map<int32_t, L2Distance>
ReferenceChecker::measureGradients(const GatheredTensors &intermediates) {
  std::map<int32_t, L2Distance> distances;
  for (const auto &[tensor, value] : intermediates) {
    const Tensor &description = plan.tensors[tensor];
    if (description.role == Role::Gradient)
      distances[tensor] = computeL2Distance(
          {description.type, value.bytes},
          {getReferenceTensor(tensor).type, gatherReferenceTensor(tensor)},
          description.gradientScale / getReferenceTensor(tensor).gradientScale);
  }
  return distances;
}

double ReferenceChecker::getLossScale() const {
  std::optional<int32_t> scale =
      findTensor(plan, Role::Counter, kLossScaleName);
  return scale ? loadElement<float>(state.at(*scale).bytes.data()) : 1;
}

void ReferenceChecker::compareGradients(
    const PlanStepResult &planStep, Report referenceMetrics,
    const std::map<int32_t, L2Distance> &gradients) {
  compareScalar("the loss", planStep.metrics.loss, referenceMetrics.loss,
                options.floor);
  double norm = 0;
  for (const auto &[tensor, measured] : gradients)
    norm = std::hypot(norm, measured.norm);
  for (const auto &[tensor, measured] : gradients) {
    checkRelativeError(tensor, "the gradient", measured, options.floor * norm,
                       tolerance);
    checkConsistentShards(tensor, planStep.intermediates.at(tensor),
                          "the gradient");
  }
  for (const auto &[tensor, value] : planStep.intermediates)
    checkConsistentShards(tensor, value, "the value");
  compareScalar("the gradient norm", planStep.metrics.gradientNorm,
                norm / getLossScale(), 0);
}

void ReferenceChecker::compareUpdate(int32_t tensor,
                                     const GatheredTensor &value) {
  constexpr double kMinValueFraction = 0.05;
  const Tensor &description = plan.tensors[tensor];
  std::string valueName = "the update";
  std::vector<std::byte> referenceValue = gatherReferenceTensor(tensor);
  if (!isFloatType(description.type) && value.bytes != referenceValue)
    throwMismatch(tensor, valueName,
                  "differs from the single-device reference");
  TypedBytes view{getReferenceTensor(tensor).type, referenceValue};
  L2Distance measured =
      computeL2Distance({description.type, value.bytes}, view);
  double floor = kMinValueFraction * std::exchange(measured.norm, 0);
  if (measured.difference != 0)
    measured.norm =
        computeL2Distance({description.type, state.at(tensor).bytes}, view)
            .difference;
  checkRelativeError(tensor, valueName, measured, floor,
                     haveEqualTypes ? options.tolerance : tolerance);
  checkConsistentShards(tensor, value, valueName);
}

void ReferenceChecker::compareScalar(const std::string &valueName, double value,
                                     double referenceValue, double floor) {
  checkRelativeError(
      std::nullopt, valueName,
      {std::abs(value - referenceValue), std::abs(referenceValue)}, floor,
      tolerance, std::format(" ({:g}, expected {:g})", value, referenceValue));
}

void ReferenceChecker::checkRelativeError(std::optional<int32_t> tensor,
                                          const std::string &valueName,
                                          L2Distance measured, double floor,
                                          double maxError,
                                          const std::string &detail) {
  if (!std::isfinite(measured.difference))
    throwMismatch(tensor, valueName, "is not finite" + detail);
  if (measured.difference == 0)
    return;
  double error = measured.difference / std::fmax(measured.norm, floor);
  if (error > result.largestError) {
    result.largestError = error;
    result.largestErrorLocation = FixedString(describeValue(tensor, valueName));
  }
  if (error > maxError)
    throwMismatch(tensor, valueName,
                  std::format("differs from the single-device reference{}: "
                              "relative error {:g}, tolerance {:g}",
                              detail, error, maxError));
}

void ReferenceChecker::checkConsistentShards(
    int32_t tensor, const GatheredTensor &value,
    const std::string &valueName) const {
  if (!value.consistency)
    throwMismatch(tensor, valueName, value.consistency.error());
}

std::string
ReferenceChecker::describeValue(std::optional<int32_t> tensor,
                                const std::string &valueName) const {
  return std::format(
      "{}{}{}", valueName,
      tensor ? std::format(" of \"{}\"", plan.tensors[*tensor].name) : "",
      stepSuffix);
}

void ReferenceChecker::throwMismatch(std::optional<int32_t> tensor,
                                     const std::string &valueName,
                                     const std::string &problem) const {
  std::string source = tensor ? plan.tensors[*tensor].sourceLocation : "";
  throw MismatchError(std::format("{}: error: {} {}",
                                  source.empty() ? "meshwright" : source,
                                  describeValue(tensor, valueName), problem));
}

} // namespace meshwright::runtime
