#include "runtime/Verify.h"

#include "runtime/session/ReferenceChecker.h"

using namespace meshwright::program;

namespace meshwright::runtime {
namespace {

ComparisonResult verifyOnRank(const Program &plan, const Program &reference,
                              const Rank &rank, const Dataset &dataset,
                              const InitialStateLoader &loader,
                              const VerifyOptions &options, double tolerance) {
  RankSession session(plan, rank, loader,
                      {options.executor, &dataset, {options.steps}});
  auto gatherTensors = [&](auto hasSelectedRole) {
    GatheredTensors values;
    for (int32_t i = 0; i < std::ssize(plan.tensors); ++i)
      if (hasSelectedRole(plan.tensors[i].role))
        values[i] = session.getGatherer().gather(i);
    return values;
  };
  ComparisonResult result;
  std::optional<ReferenceChecker> checker;
  if (rank.getIndex() == 0)
    checker.emplace(plan, reference, rank, options, tolerance, result);
  auto runCheck = [&](auto check) {
    try {
      if (checker)
        check(*checker);
    } catch (const MismatchError &mismatch) {
      result.failure = FixedString(mismatch.what());
    }
    rank.transport.broadcast(asMutableBytes(result),
                             "comparing with one device");
    return result.failure.size == 0;
  };

  int64_t firstStep = session.getStepCount();
  session.feedStep(firstStep);
  session.calibrateScales();
  GatheredTensors initial = gatherTensors(isState);
  bool isMatching = runCheck([&](ReferenceChecker &checker) {
    checker.checkInitialState(std::move(initial));
  });
  for (int64_t step = firstStep; isMatching && step < firstStep + options.steps;
       ++step) {
    PlanStepResult planStep;
    session.feedStep(step);
    session.computeGradients();
    planStep.intermediates = gatherTensors([](Role role) {
      return role == Role::Gradient || role == Role::Statistic;
    });
    planStep.metrics = session.applyUpdate();
    planStep.updatedState = gatherTensors(isState);
    isMatching = runCheck([&](ReferenceChecker &checker) {
      checker.checkStep(step, std::move(planStep));
    });
  }
  return result;
}

} // namespace

VerifyResult verify(const Program &plan, const Program &reference,
                    const VerifyOptions &options) {
  double tolerance = findTensor(plan, Role::Counter, kFp8RangesName)
                         ? options.fp8Tolerance
                     : plan.reducedPrecision ? options.reducedTolerance
                                             : options.tolerance;
  Dataset dataset(plan, options.data);
  InitialStateLoader loader(
      plan, {.path = options.load, .keepsUnusedWeights = false});
  ProcessShared<ComparisonResult> result;
  runOnRanks(plan, options.timeout, [&](const Rank &rank) {
    ComparisonResult rankResult = verifyOnRank(plan, reference, rank, dataset,
                                               loader, options, tolerance);
    if (rank.returnsResult)
      *result = rankResult;
  });
  return {result->failure.str(), tolerance, result->largestError,
          result->largestErrorLocation.str()};
}

} // namespace meshwright::runtime
