// Compares each step of a parallel plan with the single-device program.

#ifndef MESHWRIGHT_RUNTIME_SESSION_REFERENCECHECKER_H
#define MESHWRIGHT_RUNTIME_SESSION_REFERENCECHECKER_H

#include "runtime/Verify.h"
#include "runtime/session/RankSession.h"

#include <map>
#include <stdexcept>

namespace meshwright::runtime {

/// Unsharded tensors, by their index in the plan's `Program::tensors`.
using GatheredTensors = std::map<int32_t, GatheredTensor>;

/// Thrown at the first difference, to end the comparison.
struct MismatchError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The L2 norms of `actual - expected` and of `expected`.
struct L2Distance {
  double difference = 0, norm = 0;
};

/// Trivially copyable, so that it can be sent between processes.
struct ComparisonResult {
  FixedString failure, largestErrorLocation;
  double largestError = 0;
};

/// The results of one step of the plan.
struct PlanStepResult {
  /// The gradients and statistics, between the backward pass and the update.
  GatheredTensors intermediates;
  GatheredTensors updatedState;
  program::Report metrics{};
};

/// Runs on rank 0: repeats each step of the plan on the single-device reference
/// program, starting from the plan's state. Throws `MismatchError`.
class ReferenceChecker {
public:
  ReferenceChecker(const program::Program &plan,
                   const program::Program &reference, const Rank &rank,
                   const VerifyOptions &options, double tolerance,
                   ComparisonResult &result);
  void checkInitialState(GatheredTensors initial);
  void checkStep(int64_t step, PlanStepResult planStep);

private:
  void matchTensors();
  const program::Tensor &getReferenceTensor(int32_t tensor) const;
  std::vector<std::byte> gatherReferenceTensor(int32_t tensor);
  void writeReferenceTensor(int32_t tensor, Bytes globalData);
  void restoreState();
  std::map<int32_t, L2Distance>
  measureGradients(const GatheredTensors &intermediates);
  double getLossScale() const;
  void compareGradients(const PlanStepResult &planStep,
                        program::Report referenceMetrics,
                        const std::map<int32_t, L2Distance> &gradients);

  /// An update is tiny relative to its weight, so the error is measured
  /// relative to the update, with a floor of a few ULPs of the weight.
  void compareUpdate(int32_t tensor, const GatheredTensor &value);
  void compareScalar(const std::string &valueName, double value,
                     double referenceValue, double floor);
  void checkRelativeError(std::optional<int32_t> tensor,
                          const std::string &valueName, L2Distance measured,
                          double floor, double maxError,
                          const std::string &detail = "");
  void checkConsistentShards(int32_t tensor, const GatheredTensor &value,
                             const std::string &valueName) const;
  std::string describeValue(std::optional<int32_t> tensor,
                            const std::string &valueName) const;
  [[noreturn]] void throwMismatch(std::optional<int32_t> tensor,
                                  const std::string &valueName,
                                  const std::string &problem) const;

  const program::Program &plan, &reference;
  const VerifyOptions &options;
  double tolerance;
  ComparisonResult &result;
  SingleRankTransport transport;
  Rank referenceRank;
  Dataset dataset;
  InitialStateLoader loader;
  RankSession session;
  Executor &executor;
  /// Maps the plan's tensor indices to the reference's.
  std::map<int32_t, int32_t> referenceIndices;
  /// Whether all element types match, so that both updates start from identical
  /// gradients.
  bool haveEqualTypes = true;
  /// The plan's state before the current step.
  GatheredTensors state;
  std::string stepSuffix;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_SESSION_REFERENCECHECKER_H
