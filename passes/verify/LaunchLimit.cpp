#include "passes/verify/LaunchLimit.h"

#include "dialects/exec/Exec.h"
#include "program/Validate.h"

#include <bit>
#include <format>

using namespace mlir;

namespace meshwright {

LogicalResult verifyLaunchCount(func::FuncOp function) {
  SmallVector<int64_t> countByFragment;
  for (auto fragment : function.getOps<exec::FragmentOp>())
    countByFragment.push_back(std::ssize(fragment.getLaunches()));
  exec::ScheduleOp schedule = *function.getOps<exec::ScheduleOp>().begin();
  int64_t launchCount = 0;
  for (exec::TaskAttr task : schedule.getTasks())
    launchCount += countByFragment[task.getFragment()];
  constexpr int64_t kLimit = program::kMaxLaunchesPerRank;
  if (launchCount <= kLimit)
    return success();
  return emitError(
      function.getLoc(),
      std::format("the plan has {} launches on one rank, which exceeds the "
                  "limit of 2^{} ({}); reduce micro_batches, or use more "
                  "pipeline stages",
                  launchCount, std::countr_zero(uint64_t{kLimit}), kLimit));
}

} // namespace meshwright
