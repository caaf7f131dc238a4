// Instantiates the generated op definitions, and registers the nn dialect.

#include "dialects/nn/Nn.h"
#include "dialects/nn/ops/Elementwise.h"

#include "mlir/IR/TypeUtilities.h"

#include "dialects/nn/NnDialect.cpp.inc"
#define GET_OP_CLASSES
#include "dialects/nn/NnOps.cpp.inc"

void meshwright::nn::NnDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "dialects/nn/NnOps.cpp.inc"
      >();
  GradientOp::registerGradientOps(this);
}
