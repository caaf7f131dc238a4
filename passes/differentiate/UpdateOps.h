// Creates the update op that the strategy selects for a parameter.

#ifndef MESHWRIGHT_PASSES_DIFFERENTIATE_UPDATEOPS_H
#define MESHWRIGHT_PASSES_DIFFERENTIATE_UPDATEOPS_H

#include "dialects/nn/Nn.h"
#include "passes/strategy/Strategy.h"

namespace meshwright {

/// Throws `SourceError` if the optimizer does not accept the parameter's shape.
void createUpdateOp(mlir::ImplicitLocOpBuilder &builder,
                    nn::ParameterOp parameter, mlir::Value gradient,
                    const Strategy::Optimizer &optimizer);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_DIFFERENTIATE_UPDATEOPS_H
