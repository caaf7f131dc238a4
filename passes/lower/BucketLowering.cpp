#include "passes/lower/BucketLowering.h"

#include "passes/analysis/ParameterUse.h"
#include "passes/analysis/StepFunction.h"

using namespace mlir;

namespace meshwright {

FlatSymbolRefAttr UpdateRuleTable::getOrCreateRule(nn::UpdateOp update) {
  exec::Builder builder(update.getLoc(), target);
  Shape shape =
      update.isPerTensor() ? dist::getGlobalShape(update.getWeight()) : Shape();
  auto offset = update->getAttrOfType<IntegerAttr>(kUpdateOffsetAttrName);
  FlatSymbolRefAttr &name =
      rules[{update->getName(), update->getPropertiesAsAttribute(), offset,
             builder.getDenseI64ArrayAttr(shape)}];
  if (name)
    return name;
  SmallVector<nn::OptimizerState> states = update.getStates(shape);
  SmallVector<Attribute> stateNames, stateShapes;
  for (const nn::OptimizerState &state : states) {
    stateNames.push_back(builder.getStringAttr(state.name));
    stateShapes.push_back(builder.getDenseI64ArrayAttr(state.shape));
  }
  auto rule = exec::UpdateRuleOp::create(
      builder, update->getName().stripDialect(),
      builder.getArrayAttr(stateNames),
      update.isPerTensor() ? builder.getArrayAttr(stateShapes) : nullptr);
  name = FlatSymbolRefAttr::get(symbols.insert(rule));
  Block &body = rule.getRegion().emplaceBlock();
  builder.setInsertionPointToStart(&body);
  auto addArgument = [&](const Shape &argumentShape) {
    return exec::Array{
        &builder,
        body.addArgument(
            exec::Builder::getFlatType(argumentShape, builder.getF32Type()),
            update.getLoc()),
        argumentShape};
  };
  nn::UpdateInputs inputs{.weight = addArgument(shape),
                          .gradient = addArgument(shape),
                          .learningRateScale = addArgument({}),
                          .stepCount = addArgument({})};
  for (const nn::OptimizerState &state : states)
    inputs.optimizerState.push_back(addArgument(state.shape));
  if (offset)
    inputs.stepCount =
        maximum(inputs.stepCount - static_cast<double>(offset.getInt()), 1);
  nn::Arrays results = update.update(inputs);
  exec::YieldOp::create(
      builder, llvm::map_to_vector(results, std::mem_fn(&exec::Array::value)));
  return name;
}

BucketLowering::BucketLowering(exec::Builder &builder,
                               ArrayRef<nn::ParameterOp> parameters,
                               int64_t index, const Settings &settings,
                               const Fp8Scales &fp8Scales,
                               UpdateRuleTable &rules)
    : builder(builder), parameters(parameters) {
  SmallVector<Attribute> members;
  int64_t elementCount = 0;
  for (nn::ParameterOp parameter : parameters) {
    memberIndices[parameter] = members.size();
    int64_t memberSize = parameter.getType().getNumElements();
    members.push_back(builder.getAttr<exec::BucketMemberAttr>(
        parameter.getLabelAttr(), dist::getLayoutAttr(parameter), elementCount,
        memberSize, parameter.getLoc()));
    elementCount += static_cast<int64_t>(
        llvm::alignTo(memberSize, exec::BucketOp::kAlignment));
  }
  // --bucket has made the members agree in all of the following.
  nn::ParameterOp first = parameters.front();
  ParameterUse use = getParameterUse(first, settings);
  bucket = exec::BucketOp::create(
      builder, MemRefType::get(elementCount, dist::getScalarType(first)), index,
      builder.getArrayAttr(members), use.readsMasterType,
      use.readsHalfType
          ? TypeAttr::get(settings.getHalfType(builder.getContext()))
          : nullptr,
      /*rule=*/nullptr, ArrayRef<int32_t>(), APFloat(1.0),
      /*memberRules=*/nullptr, /*trainedElsewhere=*/false,
      /*fp8Buffers=*/ValueRange(), /*fp8Index=*/nullptr);
  if (use.fp8Slot) {
    exec::Fp8Slot slot = fp8Scales.getSlot(*use.fp8Slot);
    bucket.getFp8BuffersMutable().assign({slot.scales, slot.maxima});
    bucket.setFp8Index(slot.index);
  }
  if (auto isTrained = first->getAttrOfType<BoolAttr>(kTrainedAttrName))
    bucket.setTrainedElsewhere(isTrained.getValue());
  nn::UpdateOp update = findUpdate(first);
  if (!update)
    return;
  if (update.isPerTensor())
    bucket.setMemberRulesAttr(builder.getArrayAttr(llvm::map_to_vector(
        parameters, [&](nn::ParameterOp parameter) -> Attribute {
          return rules.getOrCreateRule(findUpdate(parameter));
        })));
  else
    bucket.setRuleAttr(rules.getOrCreateRule(update));
  bucket.setPartialAxes(dist::getLayout(update.getGradient()).getPartialAxes());
  if (auto scale = update->getAttrOfType<FloatAttr>(kGradientScaleAttrName))
    bucket.setGradientScaleAttr(scale);
}

void BucketLowering::acquireWeights() {
  if (heldWeights)
    return;
  int64_t elementCount = exec::getElementCount(bucket);
  exec::Fp8Slot slot = exec::Fp8Slot::fromWeightOp(bucket);
  std::optional<Type> halfType = slot ? slot.type : bucket.getHalfType();
  heldWeights = exec::ReadWeightsOp::create(
      builder,
      exec::Builder::getFlatType(elementCount, exec::getScalarType(bucket)),
      halfType ? exec::Builder::getFlatType(elementCount, *halfType) : nullptr,
      bucket);
}

exec::Array BucketLowering::getWeight(nn::ParameterOp parameter, Value value) {
  acquireWeights();
  exec::BucketMemberAttr member = bucket.getMember(getMemberIndex(parameter));
  exec::Fp8Slot slot = exec::Fp8Slot::fromWeightOp(bucket);
  Type type =
      slot && findFp8Slot(value) ? slot.type : dist::getScalarType(value);
  Value weights = heldWeights.getHalfWeights();
  if (!weights || exec::getScalarType(weights) != type)
    weights = heldWeights.getWeights();
  return convert(view(builder.wrapTensor(weights),
                      exec::StridedIndexMap::getDense(member.getSize(),
                                                      member.getOffset()),
                      parameter.getType().getShape()),
                 type);
}

} // namespace meshwright
