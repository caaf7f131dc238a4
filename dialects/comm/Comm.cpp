#include "dialects/comm/Comm.h"

#include "mlir/IR/Builders.h"

using namespace mlir;
using namespace meshwright;

#include "dialects/comm/CommDialect.cpp.inc"
#define GET_OP_CLASSES
#include "dialects/comm/CommOps.cpp.inc"

void comm::CommDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "dialects/comm/CommOps.cpp.inc"
      >();
}

dist::Axes comm::getMeshAxes(Operation *collective) {
  const dist::Mesh &mesh = dist::getDeviceMesh(collective->getResult(0));
  dist::Axes axes;
  for (StringRef name : collective->getAttrOfType<ArrayAttr>("axes")
                            .getAsValueRange<StringAttr>())
    if (std::optional<dist::Axis> axis = mesh.findAxis(name))
      axes.push_back(*axis);
  return axes;
}
