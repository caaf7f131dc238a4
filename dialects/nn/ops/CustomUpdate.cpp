// Implements `nn.custom_update`, which evaluates a function on each element:
//
//   func.func @sign_sgd(%w: tensor<f32> {nn.name = "weight"},
//                       %g: tensor<f32> {nn.name = "gradient"},
//                       %lr: tensor<f32> {nn.name = "lr"})
//       -> (tensor<f32> {nn.name = "weight"})
//
// The results after the weight name the optimizer state.

#include "dialects/nn/ops/Formula.h"
#include "dialects/nn/ops/Optimizers.h"

#include "mlir/Interfaces/FunctionInterfaces.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace meshwright::nn {
namespace {

constexpr int64_t kMaxCoefficientCount = 1 << 10;

/// Indexed by `program::Hyperparameter`.
constexpr std::array<StringRef, program::kHyperparameterCount>
    kHyperparameterNames{"lr",        "weight_decay", "momentum",
                         "dampening", "beta1",        "beta2",
                         "eps",       "alpha",        "lr_decay"};

StringRef getName(Attribute attribute) {
  auto name = dyn_cast_if_present<StringAttr>(attribute);
  return name ? name.getValue() : "";
}

/// Returns N for the name "coefficient.N".
std::optional<int64_t> parseCoefficientIndex(StringRef name) {
  int64_t index = 0;
  if (!name.consume_front("coefficient.") || name.getAsInteger(10, index) ||
      index < 0 || index >= kMaxCoefficientCount)
    return std::nullopt;
  return index;
}

bool isPredefinedName(StringRef name) {
  return name == "weight" || name == "gradient" || name == "step" ||
         llvm::is_contained(kHyperparameterNames, name) ||
         parseCoefficientIndex(name);
}

FunctionOpInterface lookUpFunction(CustomUpdateOp op) {
  return SymbolTable::lookupNearestSymbolFrom<FunctionOpInterface>(
      op, op.getFunction());
}

Array emitArgument(CustomUpdateOp op, StringRef name,
                   const UpdateInputs &inputs) {
  exec::Builder &builder = *inputs.weight.builder;
  llvm::StringMap<Array> values{{"weight", inputs.weight},
                                {"gradient", inputs.gradient},
                                {"step", inputs.stepCount}};
  for (auto [state, value] : llvm::zip(op.getStates({}), inputs.optimizerState))
    values[state.name] = value;
  if (values.contains(name))
    return values[name];
  if (std::optional<int64_t> index = parseCoefficientIndex(name))
    return emitInputElement(builder, op.getInputRow().value(), *index);
  if (name == "lr")
    return emitLearningRate(op, inputs);
  auto column = static_cast<program::Hyperparameter>(
      llvm::find(kHyperparameterNames, name) - kHyperparameterNames.begin());
  exec::ArrayOrScalar value =
      Coefficient(op, inputs, column, toDouble(op->getAttr(name)));
  return value.array
             ? value.array
             : builder.createConstant({}, builder.getF32Type(), value.literal);
}

} // namespace

LogicalResult verifyUpdateFunction(Operation *op, bool hasInputRow) {
  auto function = cast<FunctionOpInterface>(op);
  auto reportError = [&] {
    return emitError(op->getLoc())
           << "the optimizer function @" << function.getName() << " ";
  };
  Type scalar = RankedTensorType::get({}, Float32Type::get(op->getContext()));
  if (function.isExternal() || function.getNumResults() == 0 ||
      !llvm::all_of(llvm::concat<const Type>(function.getArgumentTypes(),
                                             function.getResultTypes()),
                    [&](Type type) { return type == scalar; }) ||
      getName(function.getResultAttr(0, kNameAttrName)) != "weight")
    return reportError() << "must have a body, arguments and results of type "
                         << scalar << ", and a first result named \"weight\"";
  llvm::StringSet<> stateNames;
  for (unsigned index : llvm::seq(1U, function.getNumResults()))
    if (StringRef name = getName(function.getResultAttr(index, kNameAttrName));
        name.empty() || name.contains('/') || isPredefinedName(name) ||
        !stateNames.insert(name).second)
      return reportError() << "has the name \"" << name << "\" for result "
                           << index
                           << "; expected a unique state name without a '/'";
  for (unsigned index : llvm::seq(function.getNumArguments())) {
    StringRef name = getName(function.getArgAttr(index, kNameAttrName));
    if (!isPredefinedName(name) && !stateNames.contains(name))
      return reportError()
             << "has the name \"" << name << "\" for argument " << index
             << "; expected a result's name, gradient, step, or one of "
             << llvm::join(kHyperparameterNames, ", ");
    if (parseCoefficientIndex(name) && !hasInputRow)
      return reportError() << "has the argument \"" << name
                           << "\", which needs the optimizer key input_row";
  }
  return verifyFormula(function.front(), "an optimizer function");
}

LogicalResult CustomUpdateOp::verify() {
  FunctionOpInterface function = lookUpFunction(*this);
  if (!function)
    return emitOpError() << "refers to " << getFunction()
                         << ", which is not a function";
  return verifyUpdateFunction(function, getInputRow().has_value());
}

SmallVector<OptimizerState> CustomUpdateOp::getStates(ArrayRef<int64_t>) {
  FunctionOpInterface function = lookUpFunction(*this);
  SmallVector<OptimizerState> states;
  for (unsigned index : llvm::seq(1U, function.getNumResults()))
    states.push_back({getName(function.getResultAttr(index, kNameAttrName))});
  return states;
}

Arrays CustomUpdateOp::update(const UpdateInputs &inputs) {
  FunctionOpInterface function = lookUpFunction(*this);
  auto arguments =
      llvm::map_to_vector(function.getArguments(), [&](BlockArgument argument) {
        return emitArgument(*this,
                            getName(function.getArgAttr(argument.getArgNumber(),
                                                        kNameAttrName)),
                            inputs);
      });
  return FormulaEvaluator(*inputs.weight.builder, function.front(), arguments)
      .getResults();
}

} // namespace meshwright::nn
