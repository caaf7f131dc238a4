#include "passes/analysis/ParameterUse.h"

#include "passes/precision/Fp8.h"

using namespace mlir;

namespace meshwright {

ParameterUse getParameterUse(nn::ParameterOp parameter,
                             const Settings &settings) {
  // A constant is rewritten at every program switch, so it has no compute copy.
  Type halfType = settings.isConstant(parameter.getLabel())
                      ? nullptr
                      : settings.getHalfType(parameter.getContext());
  auto isSet = [&](StringRef name) {
    auto flag = parameter->getAttrOfType<BoolAttr>(name);
    return flag && flag.getValue();
  };
  if (parameter->hasAttr(kTrainedAttrName))
    return {isSet(kReadsMasterTypeAttrName),
            halfType && isSet(kReadsHalfTypeAttrName)};
  // With offload, the device quantizes a half-precision copy at each use.
  bool mayStoreFp8 = settings.usesFp8() && !settings.zero.offload;
  if (std::optional<int64_t> slot =
          mayStoreFp8 ? findFp8Slot(parameter) : std::nullopt)
    return {.readsHalfType = true, .fp8Slot = slot};
  ParameterUse use;
  SmallVector<std::optional<int64_t>> castSlots;
  for (Operation *user : parameter->getUsers())
    if (isa<nn::CastOp>(user) &&
        dist::getScalarType(user->getResult(0)) == halfType)
      castSlots.push_back(findFp8Slot(user->getResult(0)));
    else if (!isa<nn::UpdateOp>(user))
      use.readsMasterType = true;
  use.readsHalfType = !castSlots.empty();
  // ZeRO gathers a weight in one type only.
  if (mayStoreFp8 && settings.zero.stage == 0 && use.readsHalfType &&
      llvm::all_equal(castSlots))
    use.fp8Slot = castSlots.front();
  return use;
}

nn::UpdateOp findUpdate(nn::ParameterOp parameter) {
  for (Operation *user : parameter->getUsers())
    if (auto update = dyn_cast<nn::UpdateOp>(user))
      return update;
  return nullptr;
}

} // namespace meshwright
