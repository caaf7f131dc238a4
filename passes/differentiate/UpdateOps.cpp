#include "passes/differentiate/UpdateOps.h"

#include "passes/analysis/StepFunction.h"
#include "passes/import/UpdateFunctions.h"
#include "passes/strategy/SourceError.h"

#include <format>

using namespace mlir;
using namespace meshwright::dist;

namespace meshwright {

static nn::UpdateOp createOptimizerOp(ImplicitLocOpBuilder &builder,
                                      nn::ParameterOp parameter, Value gradient,
                                      const Hyperparameters &settings) {
  auto getAttr = [&](double value) { return builder.getF64FloatAttr(value); };
  auto getFlag = [&](bool isSet) {
    return isSet ? builder.getUnitAttr() : nullptr;
  };
  auto createOp = [&]<typename Op>(std::type_identity<Op>,
                                   auto... attributes) -> nn::UpdateOp {
    return Op::create(builder, parameter, gradient, getAttr(settings.lr),
                      getAttr(settings.weightDecay), attributes...,
                      settings.inputRow
                          ? builder.getI64IntegerAttr(*settings.inputRow)
                          : nullptr);
  };
  auto createAdam = [&](auto opType) {
    return createOp(opType, getAttr(settings.beta1), getAttr(settings.beta2),
                    getAttr(settings.eps), getFlag(settings.amsgrad));
  };
  switch (settings.type) {
  case OptimizerKind::Sgd:
    return createOp(std::type_identity<nn::SgdOp>(), getAttr(settings.momentum),
                    getAttr(settings.dampening),
                    builder.getBoolAttr(settings.nesterov));
  case OptimizerKind::Adam:
    return createAdam(std::type_identity<nn::AdamOp>());
  case OptimizerKind::AdamW:
    return createAdam(std::type_identity<nn::AdamWOp>());
  case OptimizerKind::RmsProp:
    return createOp(std::type_identity<nn::RmsPropOp>(),
                    getAttr(settings.alpha), getAttr(settings.eps),
                    getAttr(settings.momentum), getFlag(settings.centered));
  case OptimizerKind::Adagrad:
    return createOp(std::type_identity<nn::AdagradOp>(),
                    getAttr(settings.lrDecay), getAttr(settings.eps));
  case OptimizerKind::Adafactor:
    return createOp(std::type_identity<nn::AdafactorOp>(),
                    getAttr(settings.eps), getAttr(settings.beta2Decay),
                    getAttr(settings.eps2), getAttr(settings.clipThreshold));
  case OptimizerKind::Muon:
    if (parameter.getType().getRank() != 2)
      throw SourceError(
          formatSourceLocation(parameter.getLoc()),
          std::format(
              "Muon updates only matrices, but \"{}\" has the shape {}; "
              "give it another optimizer under optimizer.groups",
              parameter.getLabel().str(), getGlobalShape(parameter)));
    return createOp(
        std::type_identity<nn::MuonOp>(), getAttr(settings.momentum),
        builder.getBoolAttr(settings.nesterov), getAttr(settings.eps),
        builder.getDenseF64ArrayAttr(settings.nsCoefficients),
        builder.getI64IntegerAttr(settings.nsSteps),
        getFlag(settings.lrAdjustment == LrAdjustmentKind::MatchRmsAdamW));
  case OptimizerKind::Custom:
    return createOp(
        std::type_identity<nn::CustomUpdateOp>(),
        SymbolRefAttr::get(
            builder.getStringAttr(kUpdateFunctionsName),
            FlatSymbolRefAttr::get(builder.getStringAttr(settings.function))),
        getAttr(settings.momentum), getAttr(settings.dampening),
        getAttr(settings.beta1), getAttr(settings.beta2), getAttr(settings.eps),
        getAttr(settings.alpha), getAttr(settings.lrDecay));
  }
  std::unreachable();
}

void createUpdateOp(ImplicitLocOpBuilder &builder, nn::ParameterOp parameter,
                    Value gradient, const Strategy::Optimizer &optimizer) {
  nn::UpdateOp update =
      createOptimizerOp(builder, parameter, gradient,
                        optimizer.getHyperparameters(parameter.getLabel()));
  if (int64_t offset = optimizer.getUpdateOffset(parameter.getLabel()))
    update->setAttr(kUpdateOffsetAttrName, builder.getI64IntegerAttr(offset));
}

} // namespace meshwright
