#include "passes/import/Inline.h"

#include "passes/import/Metadata.h"

#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace meshwright {

static constexpr int64_t kMaxOpCount = 1 << 21;
static constexpr size_t kMaxCallDepth = 64;

/// Returns "scope.name", without the dot if either part is empty.
static std::string qualifyName(StringRef scope, const Twine &name) {
  std::string nestedName = name.str();
  return scope.empty() || nestedName.empty() ? scope.str() + nestedName
                                             : scope.str() + "." + nestedName;
}

/// Returns @model, or else the only function that has no callers.
static FailureOr<func::FuncOp> findModel(ModuleOp module) {
  if (auto model = module.lookupSymbol<func::FuncOp>("model"))
    return model;
  auto candidates = llvm::filter_to_vector(
      module.getOps<func::FuncOp>(), [&](func::FuncOp function) {
        return SymbolTable::symbolKnownUseEmpty(function.getOperation(),
                                                module);
      });
  if (candidates.size() == 1)
    return candidates.front();
  return emitError(module.getLoc(), "expected a function named @model");
}

static LogicalResult verifySignature(func::FuncOp model) {
  auto loss = model.getNumResults() == 0
                  ? nullptr
                  : dyn_cast<RankedTensorType>(model.getResultTypes().front());
  if (model.isDeclaration() || !loss || loss.getRank() != 0 ||
      !loss.getElementType().isFloat())
    return emitError(model.getLoc())
           << "@" << model.getName() << " has type " << model.getFunctionType()
           << ", but the model's first result must be its loss, a tensor<f32>";
  return success();
}

namespace {
class ModelInliner {
public:
  ModelInliner(ModuleOp module, func::FuncOp source)
      : symbols(module), builder(source) {
    model.function = func::FuncOp::create(
        builder, source.getLoc(), source.getName(),
        builder.getFunctionType({}, source.getResultTypes()));
    model.function.setResAttrsAttr(source.getResAttrsAttr());
    builder.setInsertionPointToStart(model.function.addEntryBlock());
  }

  FailureOr<InlinedModel> run(func::FuncOp source) {
    SmallVector<Value> values;
    if (failed(declareInputs(source, values)) ||
        failed(checkInlinedSize(source)) ||
        failed(inlineFunction(source, "", values)))
      return failure();
    func::ReturnOp::create(builder, source.front().getTerminator()->getLoc(),
                           values);
    if (failed(declareAliases(source)))
      return failure();
    model.isTrainingOnly = source->hasAttr(kTrainingOnlyAttrName);
    return std::move(model);
  }

private:
  /// The op count and call depth of a function after inlining.
  struct InlinedSize {
    int64_t opCount = 0;
    size_t depth = 0;
  };

  LogicalResult declareInputs(func::FuncOp source, SmallVector<Value> &inputs) {
    llvm::SetVector<Attribute> inputNames;
    for (BlockArgument argument : source.getArguments()) {
      unsigned index = argument.getArgNumber();
      auto name = source.getArgAttrOfType<StringAttr>(index, nn::kNameAttrName);
      if (!name || !inputNames.insert(name))
        return emitError(argument.getLoc())
               << "argument " << index
               << " has a missing or duplicate name; expected a unique name, "
                  "as in {"
               << nn::kNameAttrName << " = \"image\"}";
      if (failed(nn::verifyTensorType(argument.getLoc(), argument.getType())))
        return failure();
      auto input =
          nn::InputOp::create(builder, argument.getLoc(), argument.getType(),
                              ValueRange(), NamedAttribute("label", name));
      if (failed(input.verifyInvariants()))
        return failure();
      inputs.push_back(input);
      model.names.emplace_back(name.str(), input);
    }
    source->getParentOp()->setAttr(
        kInputsAttrName, builder.getArrayAttr(inputNames.getArrayRef()));
    return success();
  }

  /// Moves `kAliasesAttrName` from `source` to the module.
  LogicalResult declareAliases(func::FuncOp source) {
    Attribute attribute = source->getAttr(kAliasesAttrName);
    if (!attribute)
      return success();
    auto aliases = dyn_cast<DictionaryAttr>(attribute);
    auto isValid = [&](NamedAttribute alias) {
      return isa<StringAttr>(alias.getValue()) &&
             !parameters.contains(alias.getName());
    };
    if (!aliases || !llvm::all_of(aliases, isValid))
      return emitError(source.getLoc())
             << kAliasesAttrName << " is " << attribute
             << "; expected a dictionary from alias names, which must not be "
                "parameter names, to weight names, as in {\"head.weight\" = "
                "\"embedding.weight\"}";
    source->getParentOp()->setAttr(kAliasesAttrName, aliases);
    return success();
  }

  /// Checks `kMaxOpCount` and `kMaxCallDepth` before any op is cloned, so that
  /// an oversized model is rejected quickly.
  LogicalResult checkInlinedSize(func::FuncOp function, size_t depth = 0) {
    if (depth + inlinedSizes.lookup(function).depth > kMaxCallDepth)
      return emitError(function.getLoc())
             << "@" << function.getName()
             << " is recursive, or its calls nest past the limit of "
             << kMaxCallDepth;
    if (inlinedSizes.contains(function))
      return success();
    InlinedSize size;
    for (Operation &op : function.front()) {
      ++size.opCount;
      if (func::FuncOp callee = findCallee(&op)) {
        if (failed(checkInlinedSize(callee, depth + 1)))
          return failure();
        size.opCount += inlinedSizes[callee].opCount *
                        std::min(getCallCount(&op), kMaxOpCount);
        size.depth = std::max(size.depth, inlinedSizes[callee].depth + 1);
      }
      if (size.opCount > kMaxOpCount)
        return emitError(op.getLoc())
               << "the model exceeds the limit of " << kMaxOpCount << " ops";
    }
    inlinedSizes[function] = size;
    return success();
  }

  func::FuncOp findCallee(Operation *op) {
    if (!isa<nn::CallOp, nn::RepeatOp>(op))
      return nullptr;
    return symbols.lookup<func::FuncOp>(
        op->getAttrOfType<FlatSymbolRefAttr>("callee").getAttr());
  }

  static int64_t getCallCount(Operation *op) {
    auto repeat = dyn_cast<nn::RepeatOp>(op);
    return repeat ? static_cast<int64_t>(repeat.getCount()) : 1;
  }

  /// Clones the body of `callee` into `scope`. `values` holds the arguments on
  /// entry, and the results on return.
  LogicalResult inlineFunction(func::FuncOp callee, StringRef scope,
                               SmallVector<Value> &values) {
    IRMapping mapping;
    mapping.map(callee.getArguments(), values);
    for (Operation &op : callee.front().without_terminator()) {
      if (failed(findCallee(&op) ? inlineCall(&op, scope, mapping)
                                 : cloneOp(&op, scope, mapping)))
        return failure();
      if (auto name = op.getAttrOfType<StringAttr>(nn::kNameAttrName))
        recordNames(qualifyName(scope, name.getValue()),
                    lookUpValues(op.getResults(), mapping));
    }
    values =
        lookUpValues(callee.front().getTerminator()->getOperands(), mapping);
    return success();
  }

  static SmallVector<Value> lookUpValues(ValueRange values,
                                         const IRMapping &mapping) {
    return llvm::map_to_vector(
        values, [&](Value value) { return mapping.lookup(value); });
  }

  /// Names `values` "name", "name.1", "name.2" and so on.
  void recordNames(const std::string &name, ArrayRef<Value> values) {
    for (auto [index, value] : llvm::enumerate(values))
      model.names.emplace_back(
          index == 0 ? name : qualifyName(name, Twine(index)), value);
  }

  /// Inlines an `nn.call`, or each iteration of an `nn.repeat`.
  LogicalResult inlineCall(Operation *op, StringRef parentScope,
                           IRMapping &mapping) {
    std::string scopePrefix = qualifyName(
        parentScope, op->getAttrOfType<StringAttr>("scope").getValue());
    SmallVector<Value> operands = lookUpValues(op->getOperands(), mapping),
                       values;
    for (int64_t index : llvm::seq(getCallCount(op))) {
      std::string scope = isa<nn::CallOp>(op)
                              ? scopePrefix
                              : qualifyName(scopePrefix, Twine(index));
      llvm::copy(values, operands.begin());
      values = operands;
      if (failed(inlineFunction(findCallee(op), scope, values)))
        return failure();
      recordNames(scope, values);
      model.scopes.push_back(scope);
    }
    mapping.map(op->getResults(), values);
    return success();
  }

  LogicalResult cloneOp(Operation *op, StringRef scope, IRMapping &mapping) {
    if ((!isa<nn::TensorOp>(op) && !isAnnotation(op)) || isa<nn::InputOp>(op))
      return emitError(op->getLoc())
             << "'" << op->getName()
             << "' is not allowed in a model; expected an nn tensor op, "
                "'dist.shard' or 'dist.reshard'";
    if (llvm::any_of(op->getResults(), dist::getLayoutAttr))
      return emitError(op->getLoc(), "a model's types have no layouts; use "
                                     "'dist.shard'");
    Operation *clone = builder.clone(*op, mapping);
    // A front end, such as the PyTorch importer, may supply a nested scope as
    // the name of the op's location.
    std::string nestedName = qualifyName(scope, getScopeName(op->getLoc()));
    if (!nestedName.empty())
      clone->setLoc(
          NameLoc::get(builder.getStringAttr(nestedName), op->getLoc()));
    for (StringRef scopePrefix = getScopeName(op->getLoc());
         !scopePrefix.empty();
         scopePrefix = scopePrefix.contains('.') ? scopePrefix.rsplit('.').first
                                                 : "")
      if (std::string name = qualifyName(scope, scopePrefix);
          frontEndScopes.insert(name).second)
        model.scopes.push_back(name);
    auto parameter = dyn_cast<nn::ParameterOp>(clone);
    return parameter
               ? declareParameter(parameter, scope, op->getResult(0), mapping)
               : success();
  }

  /// Qualifies the name of the cloned `parameter`, and merges it with an
  /// earlier parameter of the same name.
  LogicalResult declareParameter(nn::ParameterOp parameter, StringRef scope,
                                 Value original, IRMapping &mapping) {
    std::string name = qualifyName(scope, parameter.getLabel());
    parameter.setLabel(name);
    auto [entry, isNew] = parameters.try_emplace(name, parameter);
    if (isNew) {
      model.names.emplace_back(name, parameter);
      model.parameters.push_back(name);
      return success();
    }
    nn::ParameterOp previous = entry->second;
    if (previous.getType() != parameter.getType() ||
        previous.getProperties() != parameter.getProperties())
      return emitError(parameter.getLoc())
             << "the parameter \"" << name << "\" is declared differently at "
             << formatSourceLocation(previous.getLoc())
             << "; expected the same type, initializer and frozen flag";
    mapping.map(original, previous.getResult());
    parameter.erase();
    return success();
  }

  SymbolTable symbols;
  OpBuilder builder;
  InlinedModel model;
  llvm::DenseMap<Operation *, InlinedSize> inlinedSizes;
  llvm::StringMap<nn::ParameterOp> parameters;
  llvm::StringSet<> frontEndScopes;
};
} // namespace

FailureOr<InlinedModel> inlineModel(ModuleOp module) {
  FailureOr<func::FuncOp> source = findModel(module);
  if (failed(source) || failed(verifySignature(*source)))
    return failure();
  clearMetadata(module);
  auto functions = llvm::to_vector(module.getOps<func::FuncOp>());
  FailureOr<InlinedModel> model = ModelInliner(module, *source).run(*source);
  for (func::FuncOp function : functions)
    function.erase();
  return model;
}

} // namespace meshwright
