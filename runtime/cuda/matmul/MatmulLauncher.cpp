#include "runtime/cuda/matmul/MatmulLauncher.h"

namespace meshwright::runtime::cuda {

MatmulLauncher::MatmulLauncher(const program::Program &program,
                               std::span<const ResolvedLaunch> actions) {
  for (const ResolvedLaunch &action : actions) {
    if (!action.getCallAs<program::Matmul>())
      continue;
    if (!handle)
      check(cublasLtCreate(std::out_ptr(handle)), "creating its handle");
    std::string key = MatmulProblem::getCacheKey(action);
    auto found = plans.find(key);
    if (found == plans.end())
      found = plans
                  .emplace(key, MatmulPlan{{handle.get(), action,
                                            program.deterministic}})
                  .first;
    planByAction[&action] = &found->second;
  }
}

std::vector<TuningProblem> MatmulLauncher::getTuningProblems() {
  std::vector<TuningProblem> problems;
  for (auto &[key, plan] : plans)
    problems.push_back(
        {key,
         plan.problem.getCandidateCount(),
         {&plan.problem.getExample(), 1},
         [&problem = plan.problem](size_t candidate, LaunchContext context) {
           problem.launch(problem.getExample(), candidate, context);
         },
         plan.selectedIndex});
  return problems;
}

int64_t MatmulLauncher::getWorkspaceBytes(const ResolvedLaunch &action) const {
  const MatmulPlan &plan = *planByAction.at(&action);
  return plan.problem.getWorkspaceBytes(plan.selectedIndex);
}

void MatmulLauncher::launch(const ResolvedLaunch &action,
                            LaunchContext context) const {
  const MatmulPlan &plan = *planByAction.at(&action);
  plan.problem.launch(action, plan.selectedIndex, context);
}

} // namespace meshwright::runtime::cuda
