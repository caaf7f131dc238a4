#include "passes/import/Metadata.h"

#include "passes/analysis/StepFunction.h"
#include "passes/import/StepResults.h"
#include "program/Encoding.h"

using namespace mlir;

namespace meshwright {

static constexpr llvm::StringLiteral kExternalParametersAttrName =
    "nn.external";
static constexpr llvm::StringLiteral kAssignedParametersAttrName =
    "nn.assigned";
static constexpr llvm::StringLiteral kWarningsAttrName = "nn.warnings";
static constexpr llvm::StringLiteral kTokenPackingAttrName = "nn.token_packing";

/// Returns the elements of the array or dictionary `name`, if `module` has it.
template <typename Container>
static auto getElements(ModuleOp module, StringRef name) {
  auto container = module->getAttrOfType<Container>(name);
  return container ? container.getValue() : decltype(container.getValue())();
}

void clearMetadata(ModuleOp module) {
  for (StringRef name :
       {kAliasesAttrName, kIndexChecksAttrName, kLabelShiftsAttrName,
        kLossMaskAttrName, kScalarOutputsAttrName, kExternalParametersAttrName,
        kAssignedParametersAttrName, kWarningsAttrName, kTokenPackingAttrName})
    module->removeAttr(name);
}

void recordParameters(ModuleOp module, Block &step) {
  SmallVector<Attribute> names;
  for (auto parameter : step.getOps<nn::ParameterOp>())
    if (parameter.getInit() == "external")
      names.push_back(parameter.getLabelAttr());
  if (!names.empty())
    module->setAttr(kExternalParametersAttrName,
                    Builder(module).getArrayAttr(names));
  names.clear();
  auto function = cast<func::FuncOp>(step.getParentOp());
  for (unsigned index : llvm::seq(function.getNumResults()))
    if (StringAttr name = getAssignedName(function, index))
      names.push_back(name);
  if (!names.empty())
    module->setAttr(kAssignedParametersAttrName,
                    Builder(module).getArrayAttr(names));
}

void recordTokenPacking(ModuleOp module, const program::TokenPacking &packing) {
  module->setAttr(
      kTokenPackingAttrName,
      Builder(module).getStringAttr(program::encodeTokenPacking(packing)));
}

std::optional<program::TokenPacking> readTokenPacking(ModuleOp module) {
  auto bytes = module->getAttrOfType<StringAttr>(kTokenPackingAttrName);
  if (!bytes)
    return std::nullopt;
  return program::decodeTokenPacking(bytes.getValue(), kTokenPackingAttrName);
}

void addWarning(ModuleOp module, const Twine &message) {
  Builder builder(module);
  auto warnings =
      llvm::to_vector(getElements<ArrayAttr>(module, kWarningsAttrName));
  warnings.push_back(builder.getStringAttr(message));
  module->setAttr(kWarningsAttrName, builder.getArrayAttr(warnings));
}

void writeMetadata(ModuleOp module, program::Program &program) {
  program.packing = readTokenPacking(module);
  auto getString = [](Attribute text) { return cast<StringAttr>(text).str(); };
  for (Attribute warning : getElements<ArrayAttr>(module, kWarningsAttrName))
    program.warnings.push_back(getString(warning));
  for (Attribute name : getElements<ArrayAttr>(module, kScalarOutputsAttrName))
    program.scalarOutputNames.push_back(getString(name));
  if (module->hasAttr(kAliasesAttrName))
    program.aliases.emplace();
  for (NamedAttribute alias :
       getElements<DictionaryAttr>(module, kAliasesAttrName))
    program.aliases->push_back(
        {alias.getName().str(), getString(alias.getValue())});
  for (Attribute entry : getElements<ArrayAttr>(module, kIndexChecksAttrName)) {
    auto check = cast<ArrayAttr>(entry);
    program.indexChecks.push_back(
        {getString(check[0]), cast<IntegerAttr>(check[1]).getInt()});
  }

  for (Attribute input : getElements<ArrayAttr>(module, kInputsAttrName))
    if (llvm::none_of(program.tensors, [&](const program::Tensor &tensor) {
          return tensor.role == program::Role::Input &&
                 tensor.name == cast<StringAttr>(input).getValue();
        }))
      program.unusedInputs.push_back(getString(input));

  llvm::DenseSet<Attribute> externalNames(
      llvm::from_range,
      getElements<ArrayAttr>(module, kExternalParametersAttrName));
  llvm::DenseSet<Attribute> assignedNames(
      llvm::from_range,
      getElements<ArrayAttr>(module, kAssignedParametersAttrName));
  auto shifts = module->getAttrOfType<DictionaryAttr>(kLabelShiftsAttrName);
  for (program::Tensor &tensor : program.tensors) {
    auto name = StringAttr::get(module.getContext(), tensor.name);
    if (tensor.role == program::Role::Weight) {
      tensor.isExternal = externalNames.contains(name);
      tensor.isAssigned = assignedNames.contains(name);
    }
    if (tensor.role != program::Role::Input)
      continue;
    tensor.masksLoss =
        tensor.ignoreIndex && module->getAttr(kLossMaskAttrName) == name;
    if (auto shift = shifts ? shifts.getAs<IntegerAttr>(name) : nullptr)
      tensor.labelShift = shift.getInt();
  }
}

} // namespace meshwright
