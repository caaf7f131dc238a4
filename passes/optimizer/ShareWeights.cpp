#include "passes/optimizer/ShareWeights.h"

#include "passes/Passes.h"
#include "passes/analysis/ParameterUse.h"
#include "passes/analysis/StepFunction.h"
#include "passes/strategy/Settings.h"

#include "mlir/AsmParser/AsmParser.h"

using namespace mlir;

namespace meshwright {
#define GEN_PASS_DEF_SHAREWEIGHTSPASS
#include "passes/Passes.h.inc"

namespace {

constexpr StringLiteral kLabelKey = "label", kTypeKey = "type";

/// Returns a list with a dictionary for each parameter, as text.
std::string describeWeights(Block &step, const Settings &settings) {
  Builder builder(step.getParentOp());
  SmallVector<Attribute> entries;
  for (auto parameter : step.getOps<nn::ParameterOp>()) {
    if (settings.isConstant(parameter.getLabel()))
      continue;
    ParameterUse use = getParameterUse(parameter, settings);
    // An evaluation does not share an FP8 copy, and rounds the master weights.
    if (use.fp8Slot)
      use = {.readsMasterType = true};
    entries.push_back(builder.getDictionaryAttr(
        {{kLabelKey, parameter.getLabelAttr()},
         {kTypeKey, TypeAttr::get(parameter.getType())},
         {kBucketAttrName, parameter->getAttr(kBucketAttrName)},
         {kTrainedAttrName, builder.getBoolAttr(bool(findUpdate(parameter)))},
         {kReadsMasterTypeAttrName, builder.getBoolAttr(use.readsMasterType)},
         {kReadsHalfTypeAttrName, builder.getBoolAttr(use.readsHalfType)}}));
  }
  std::string text;
  llvm::raw_string_ostream(text) << builder.getArrayAttr(entries);
  return text;
}

/// A parameter of the training program.
struct SharedWeight {
  StringAttr label;
  /// With the evaluation's mesh, which has no micro-batches.
  RankedTensorType type;
  IntegerAttr bucket;
  BoolAttr isTrained, readsMasterType, readsHalfType;
};

/// Returns nullopt if `entry` is malformed, or if `module` lacks its mesh.
std::optional<SharedWeight> readWeight(ModuleOp module, Attribute entry) {
  auto fields = dyn_cast<DictionaryAttr>(entry);
  auto typeAttr = fields ? fields.getAs<TypeAttr>(kTypeKey) : nullptr;
  auto type =
      typeAttr ? dyn_cast<RankedTensorType>(typeAttr.getValue()) : nullptr;
  auto layoutAttr =
      type ? dyn_cast_if_present<dist::LayoutAttr>(type.getEncoding())
           : nullptr;
  if (!layoutAttr)
    return std::nullopt;
  SharedWeight weight{fields.getAs<StringAttr>(kLabelKey),
                      {},
                      fields.getAs<IntegerAttr>(kBucketAttrName),
                      fields.getAs<BoolAttr>(kTrainedAttrName),
                      fields.getAs<BoolAttr>(kReadsMasterTypeAttrName),
                      fields.getAs<BoolAttr>(kReadsHalfTypeAttrName)};
  dist::Layout layout = layoutAttr.getValue();
  auto meshOp = module.lookupSymbol<dist::MeshOp>(layout.mesh->getName());
  if (!weight.label || !weight.bucket || !weight.isTrained ||
      !weight.readsMasterType || !weight.readsHalfType || !meshOp)
    return std::nullopt;
  const dist::Mesh &mesh = meshOp.getMesh().getValue();
  if (mesh.getShape() != layout.mesh->getShape() ||
      mesh.getRanks() != layout.mesh->getRanks())
    return std::nullopt;
  layout.mesh = &mesh;
  weight.type = cast<RankedTensorType>(
      dist::getTensorType(layout, type.getElementType()));
  return weight;
}

/// Gives `step` the parameters and buckets that `description` lists. Changes
/// nothing and fails if it needs a weight that is not stored in that form.
LogicalResult adoptWeights(ModuleOp module, Block &step, StringRef description,
                           const Settings &settings) {
  OpBuilder builder = OpBuilder::atBlockBegin(&step);
  ScopedDiagnosticHandler suppressErrors(module.getContext(),
                                         [](Diagnostic &) {});
  auto entries = dyn_cast_if_present<ArrayAttr>(
      parseAttribute(description, module.getContext()));
  if (!entries)
    return failure();
  llvm::MapVector<StringAttr, SharedWeight> weights;
  int64_t bucketCount = 0;
  for (Attribute entry : entries) {
    std::optional<SharedWeight> weight = readWeight(module, entry);
    if (!weight)
      return failure();
    weights[weight->label] = *weight;
    bucketCount = std::max(bucketCount, weight->bucket.getInt() + 1);
  }

  llvm::DenseMap<StringAttr, nn::ParameterOp> parameters;
  SmallVector<nn::ParameterOp> constants;
  for (auto parameter : step.getOps<nn::ParameterOp>()) {
    if (settings.isConstant(parameter.getLabel())) {
      constants.push_back(parameter);
      continue;
    }
    parameters[parameter.getLabelAttr()] = parameter;
    SharedWeight weight = weights.lookup(parameter.getLabelAttr());
    if (!parameter->use_empty() &&
        (weight.type != parameter.getType() ||
         (getParameterUse(parameter, settings).readsMasterType &&
          !weight.readsMasterType.getValue())))
      return failure();
  }

  for (nn::ParameterOp constant : constants)
    constant->setAttr(
        kBucketAttrName,
        builder.getI32IntegerAttr(static_cast<int32_t>(
            bucketCount +
            constant->getAttrOfType<IntegerAttr>(kBucketAttrName).getInt())));
  // The order of the parameters decides their offsets in a bucket.
  for (const auto &[label, weight] : weights) {
    nn::ParameterOp old = parameters.lookup(label);
    auto parameter = nn::ParameterOp::create(
        builder, old ? old.getLoc() : module.getLoc(), weight.type,
        ValueRange(),
        {{"label", label},
         {"init", builder.getStringAttr("zeros")},
         {"init_arguments", builder.getDenseF64ArrayAttr({})},
         {"frozen", builder.getUnitAttr()},
         {kBucketAttrName, weight.bucket},
         {kTrainedAttrName, weight.isTrained},
         {kReadsMasterTypeAttrName, weight.readsMasterType},
         {kReadsHalfTypeAttrName, weight.readsHalfType}});
    if (old)
      old->replaceAllUsesWith(parameter);
  }
  for (nn::ParameterOp old : llvm::make_second_range(parameters))
    old.erase();
  return success();
}

struct ShareWeightsPass : impl::ShareWeightsPassBase<ShareWeightsPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    Block *step = getStepBody(module);
    if (!step)
      return signalPassFailure();
    Settings settings = Settings::fromModule(module);
    auto description = module->getAttrOfType<StringAttr>(kWeightLayoutAttrName);
    auto reservedBytes =
        module->getAttrOfType<DenseI64ArrayAttr>(kReservedBytesAttrName);
    if (settings.evaluate && description && reservedBytes &&
        reservedBytes.size() == countRanks(module) &&
        succeeded(adoptWeights(module, *step, description, settings)))
      return;
    module->removeAttr(kReservedBytesAttrName);
    module->removeAttr(kWeightLayoutAttrName);
    if (!settings.evaluate)
      module->setAttr(
          kWeightLayoutAttrName,
          StringAttr::get(&getContext(), describeWeights(*step, settings)));
  }
};

} // namespace

void requestSharedWeights(ModuleOp module,
                          const program::Program &trainingProgram) {
  std::vector<int64_t> reservedBytes(trainingProgram.rankCount);
  for (const program::RankProgram &rankProgram : trainingProgram.rankPrograms)
    for (int32_t rank : rankProgram.ranks)
      reservedBytes[rank] = rankProgram.deviceStateBytes;
  Builder builder(module);
  module->setAttr(kWeightLayoutAttrName,
                  builder.getStringAttr(trainingProgram.weightLayout));
  module->setAttr(kReservedBytesAttrName,
                  builder.getDenseI64ArrayAttr(reservedBytes));
}

} // namespace meshwright
