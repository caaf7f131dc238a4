// Builds the "experts" entry of the report.

#include "dialects/exec/Exec.h"
#include "passes/analysis/StepFunction.h"
#include "planner/explain/Report.h"

using namespace mlir;

namespace meshwright::planner {

/// Returns the shape of the largest shard, which is always the first.
static Shape getMaxLocalShape(Value value) {
  const dist::Mesh &mesh = dist::getDeviceMesh(value);
  return dist::getLayout(value).getLocalShape(
      mesh.getCoordinate(mesh.getRanks().front()));
}

static Json describeLayer(nn::ExpertsOp op) {
  Shape up = getMaxLocalShape(op.getUp());
  int64_t expertCount = dist::getGlobalShape(op.getUp()).front(),
          maxRowCount = llvm::product_of(getMaxLocalShape(op.getScores())),
          byteWidth = exec::getByteWidth(dist::getScalarType(op.getResult()));
  const dist::Layout &layout = dist::getLayout(op.getResult());
  int64_t rankCount = 1;
  for (dist::Axis axis : layout.getPartialAxes())
    rankCount *= layout.mesh->getAxisSize(axis);
  // An all-gather of the tokens and a reduce-scatter of the results, or an
  // all-reduce, in each of the two passes.
  int64_t trafficBytes = 4 * layout.getMaxShardElementCount() * byteWidth /
                         rankCount * (rankCount - 1);
  return {{"name", getScopeName(op.getLoc()).str()},
          {"experts", expertCount},
          {"local_experts", up[0]},
          {"mean_rows", maxRowCount * up[0] / expertCount},
          {"max_rows", maxRowCount},
          {"saved_bytes", maxRowCount * up[1] * byteWidth},
          {"traffic_bytes", trafficBytes}};
}

Json describeExperts(ModuleOp module) {
  Json rows = Json::array();
  for (auto op : getStepBody(module)->getOps<nn::ExpertsOp>())
    rows.push_back(describeLayer(op));
  return rows;
}

} // namespace meshwright::planner
