#include "passes/compact/TokenAnalysis.h"

#include "dialects/nn/ops/AttentionLowering.h"
#include "passes/analysis/StepFunction.h"

using namespace mlir;

namespace meshwright {

program::TokenPacking::Mask getMaskStructure(nn::AttentionOp attention) {
  return {attention.getCausal(), attention.getWindow().value_or(0)};
}

namespace {

using RuleDim = nn::ShardingRule::Dim;
using RuleMap = nn::ShardingRule::Map;

InFlightDiagnostic reportObstacle(Operation *op) {
  return emitError(op->getLoc())
         << "cannot compact the tokens: '" << op->getName() << "' ";
}

class TokenAnalyzer : public TokenAnalysis {
public:
  TokenAnalyzer(Block &step, const Settings &settings)
      : step(step), settings(settings) {}

  LogicalResult run() {
    if (failed(findBatchValues()) || failed(visitLoss()))
      return failure();
    packing.skipsMaskedKeys = settings.getTarget().isGpu();
    for (Operation &op : llvm::reverse(step)) {
      auto result = llvm::find_if(op.getResults(), [&](Value value) {
        return dimsByValue.contains(value);
      });
      if (result != op.result_end() && failed(visitOp(*result)))
        return failure();
    }
    estimateCosts();
    return success();
  }

private:
  /// Sets `loss` and `batchValues`.
  LogicalResult findBatchValues() {
    for (Operation &op : step) {
      bool readsBatch =
          isa<nn::InputOp>(op)
              ? !dist::getGlobalShape(op.getResult(0)).empty()
              : llvm::any_of(op.getOperands(), [&](Value operand) {
                  return batchValues.contains(operand);
                });
      auto crossEntropy = dyn_cast<nn::CrossEntropyOp>(op);
      if (readsBatch && !loss && crossEntropy &&
          crossEntropy.getReduction() != "none")
        loss = crossEntropy;
      else if (readsBatch && &op == step.getTerminator())
        return reportObstacle(&op)
               << "depends on the batch other than through one "
                  "'nn.cross_entropy' that is a sum or a mean";
      else if (readsBatch)
        batchValues.insert_range(op.getResults());
    }
    if (!loss)
      return reportObstacle(step.getTerminator())
             << "does not depend on a batch";
    return success();
  }

  LogicalResult visitLoss() {
    std::optional<ShiftedLabels> match = matchLabels(loss);
    Shape shape = match ? dist::getGlobalShape(match->input) : Shape(),
          labelShape = dist::getGlobalShape(loss.getLabels());
    if (shape.size() != 2 || shape[0] < 2 || shape[1] < 2 + match->shift ||
        !dist::getScalarType(match->input).isInteger() ||
        llvm::product_of(labelShape) > llvm::product_of(shape) ||
        (labelShape.size() != 1 &&
         (labelShape.size() != 2 || labelShape[0] != shape[0])))
      return reportObstacle(loss)
             << "needs labels that are a shift of an input [batch, length], "
                "with at least 2 samples of at least 2 labels";
    labels = *match;
    packing.batchSize = shape[0];
    packing.length = shape[1];
    packing.labelInput = getInputName(labels.input);
    packing.labelShift = labels.shift;
    packing.ignoreIndex = loss.getIgnoreIndex();
    labelOps.insert(loss);
    return assignDims(loss, loss.getLogits(), {0, std::ssize(labelShape) - 1});
  }

  static std::string getInputName(Value input) {
    return stripAnnotations(input)
        .getDefiningOp<nn::InputOp>()
        .getLabel()
        .str();
  }

  LogicalResult assignDims(Operation *user, Value value, TokenDims dims) {
    if (dimsByValue.try_emplace(value, dims).first->second != dims)
      return reportObstacle(user)
             << "mixes the batch, token and other dimensions";
    return success();
  }

  /// Returns whether `value` has all tokens, rather than a prefix of each
  /// sample.
  bool hasAllTokens(Value value) const {
    TokenDims dims = dimsByValue.at(value);
    return dist::getGlobalShape(value)[dims.token] ==
           packing.length * (dims.isMerged() ? packing.batchSize : 1);
  }

  LogicalResult visitOp(OpResult result) {
    Operation *op = result.getOwner();
    TokenDims dims = dimsByValue.at(result);
    if (isa<nn::ConstantOp>(op))
      return success();
    if (auto attention = dyn_cast<nn::AttentionOp>(op))
      return visitAttention(attention);
    if (isa<nn::InputOp>(op) && dims == TokenDims{0, 1} &&
        hasAllTokens(result)) {
      packing.tokenInputs.push_back(getInputName(result));
      return success();
    }
    if (op->getNumOperands() == 0 || !readsSupportedPositions(op))
      return reportObstacle(op) << "depends on positions in an unsupported way";

    auto slice = dyn_cast<nn::SliceOp>(op);
    bool dropsUnlabeledTokens =
        slice && !dims.isMerged() && slice.getStart() == 0 &&
        nn::normalizeDim(slice.getDim(), result) == dims.token &&
        slice.getEnd() + labels.shift >= packing.length;
    if (failed(isAnnotation(op) || dropsUnlabeledTokens
                   ? assignDims(op, op->getOperand(0), dims)
                   : visitFactors(result)))
      return failure();
    if (isLabelOp(op))
      labelOps.insert(op);
    return isAnnotation(op) ? visitAnnotation(op) : success();
  }

  /// Checks the ops whose result depends on the indices of its elements.
  bool readsSupportedPositions(Operation *op) const {
    Value result = op->getResult(0);
    auto rotary = dyn_cast<nn::RotaryOp>(op);
    auto dropout = dyn_cast<nn::DropoutOp>(op);
    if (!(rotary && !rotary.getPositions()) && !(dropout && dropout.getP() > 0))
      return true;
    TokenDims dims = dimsByValue.at(result);
    return dims.token + 2 == std::ssize(dist::getGlobalShape(result)) &&
           (rotary ? dims.batch < dims.token
                   : dims.areLeading() && hasAllTokens(result) &&
                         !dropout.getRows());
  }

  LogicalResult visitFactors(OpResult result) {
    auto op = cast<nn::TensorOp>(result.getOwner());
    nn::ShardingRule rule = op.getRule();
    TokenDims dims = dimsByValue.at(result);
    const RuleMap &resultMap = rule.results[result.getResultNumber()];
    // The batch factor and the token factor, or one factor for both.
    RuleDim factors = resultMap[dims.batch];
    if (!dims.isMerged())
      factors.append(resultMap[dims.token]);
    bool isSplit = factors.size() == 2 &&
                   rule.factors[factors[0]].size == packing.batchSize;
    if (!(isSplit || (dims.isMerged() && factors.size() == 1)) ||
        llvm::any_of(factors, [&](unsigned factor) {
          return rule.factors[factor].requiresReplication;
        }))
      return reportObstacle(op) << "combines different tokens";

    auto findDim = [](const RuleMap &map, const RuleDim &dim) {
      const auto *found = llvm::find(map, dim);
      return found == map.end() ? std::nullopt
                                : std::optional(found - map.begin());
    };
    auto findDims = [&](const RuleMap &map) -> std::optional<TokenDims> {
      if (auto dim = findDim(map, factors))
        return TokenDims{*dim, *dim};
      auto batch = findDim(map, {factors.front()}),
           token = findDim(map, {factors.back()});
      return batch && token ? std::optional(TokenDims{*batch, *token})
                            : std::nullopt;
    };
    for (auto [value, map] : llvm::zip(op->getResults(), rule.results))
      if (failed(assignDims(op, value, findDims(map).value_or(dims))))
        return failure();
    for (auto [operand, map] : llvm::zip(op->getOpOperands(), rule.operands)) {
      if (std::optional<TokenDims> operandDims = findDims(map)) {
        if (failed(assignDims(op, operand.get(), *operandDims)))
          return failure();
        continue;
      }
      auto factorCount = llvm::count_if(factors, [&](unsigned factor) {
        return llvm::any_of(map, [&](const RuleDim &dim) {
          return llvm::is_contained(dim, factor);
        });
      });
      std::optional<int64_t> token = findDim(map, {factors.back()});
      if (batchValues.contains(operand.get()) ||
          factorCount != token.has_value())
        return reportObstacle(op) << "has an operand that is not per token";
      if (token && failed(addPositionTable(
                       operand, {*token - (dims.token - dims.batch), *token})))
        return failure();
    }
    return success();
  }

  LogicalResult addPositionTable(OpOperand &operand, TokenDims dims) {
    Operation *op = operand.getOwner();
    Shape shape = dist::getGlobalShape(operand.get());
    Type type = dist::getScalarType(operand.get());
    Value source = operand.get();
    while (isa<nn::ReshapeOp>(source.getDefiningOp()))
      source = source.getDefiningOp()->getOperand(0);
    // A table passes through f32.
    bool isExact =
        type.isFloat() || type.isInteger(1) ||
        (source.getDefiningOp<nn::IotaOp>() && packing.length <= 1 << 24);
    if (!(op->hasTrait<OpTrait::PointwiseFormula>() ||
          isa<nn::BroadcastOp>(op)) ||
        !isExact || dims.batch >= dims.token ||
        shape[dims.token] != packing.length ||
        llvm::product_of(ArrayRef(shape).take_front(dims.token)) != 1)
      return reportObstacle(op) << "depends on positions in an unsupported way";
    positionTables[&operand] = dims;
    return success();
  }

  LogicalResult visitAttention(nn::AttentionOp op) {
    constexpr TokenDims kDims{0, 2};
    for (Value value : {Value(op.getResult()), Value(op.getQuery()),
                        Value(op.getKey()), Value(op.getValue())})
      if (failed(assignDims(op, value, kDims)))
        return failure();
    if (!hasAllTokens(op.getQuery()) || !hasAllTokens(op.getKey()))
      return reportObstacle(op) << "has another length than the labels";
    if (op.getP() > 0)
      return reportObstacle(op) << "has dropout";
    if (batchValues.contains(op.getSinks()))
      return reportObstacle(op) << "has sinks that depend on the batch";
    packing.needsVisibleKey |= op.getFiniteMask();
    std::optional<MaskInputs> mask = matchMask(op);
    auto hasBatchShape = [&](nn::InputOp input) {
      return !input || dist::getGlobalShape(input) ==
                           Shape{packing.batchSize, packing.length};
    };
    if (!mask || *mask != maskInputs.value_or(*mask) ||
        !hasBatchShape(mask->keyInput) || !hasBatchShape(mask->positionInput))
      return reportObstacle(op)
             << "needs a mask that is the same in all layers, and that "
                "consists "
                "of a key mask input and 'nn.sequence_mask' of an input";
    maskInputs = mask;
    packing.keyMaskInput = mask->keyInput ? getInputName(mask->keyInput) : "";
    packing.positionInput =
        mask->positionInput ? getInputName(mask->positionInput) : "";
    packing.maskedValue = mask->maskedValue;
    if (!llvm::is_contained(packing.masks, getMaskStructure(op)))
      packing.masks.push_back(getMaskStructure(op));
    packing.skipsMaskedKeys &=
        nn::hasFusibleHeads(op) && (exec::isHalf(dist::getScalarType(op)) ||
                                    settings.getHalfType(op.getContext()));
    return success();
  }

  LogicalResult visitAnnotation(Operation *op) {
    TokenDims dims = dimsByValue.at(op->getResult(0));
    const dist::Mesh &mesh =
        SymbolTable::lookupNearestSymbolFrom<dist::MeshOp>(
            op, op->getAttrOfType<FlatSymbolRefAttr>("mesh"))
            .getMesh()
            .getValue();
    int64_t shardCount = 1;
    for (auto [placement, size] : llvm::zip(
             dist::toPlacements(op->getAttrOfType<ArrayAttr>("placements")),
             mesh.getShape())) {
      if (placement.kind != dist::Placement::Kind::Shard)
        continue;
      int64_t dim = nn::normalizeDim(placement.dim, op->getResult(0));
      if (!placement.factors.empty() &&
          (dim == dims.batch || dim == dims.token))
        return reportObstacle(op) << "fixes the batch size or the length";
      shardCount *= dim == dims.batch ? size : 1;
    }
    packing.partCount = std::max(packing.partCount, shardCount);
    return success();
  }

  /// The users of `op` must have been visited.
  bool isLabelOp(Operation *op) const {
    auto canSelectLabels = [&](OpOperand &operand) {
      auto found = dimsByValue.find(operand.get());
      return found == dimsByValue.end()
                 ? !positionTables.contains(&operand)
                 : found->second.areLeading() &&
                       dist::getScalarType(operand.get()).isFloat();
    };
    return op->getNumResults() == 1 && !isa<nn::RotaryOp, nn::DropoutOp>(op) &&
           dist::getGlobalShape(op->getResult(0)).back() ==
               dist::getGlobalShape(loss->getOperand(0)).back() &&
           llvm::all_of(op->getOpOperands(), canSelectLabels) &&
           llvm::all_of(op->getUsers(), [&](Operation *user) {
             return labelOps.contains(user);
           });
  }

  void estimateCosts() {
    double labelFlops = 0, tokenFlops = 1;
    for (auto op : step.getOps<nn::TensorOp>())
      if (dimsByValue.contains(op->getResult(0)) && !isa<nn::AttentionOp>(op))
        (labelOps.contains(op) ? labelFlops : tokenFlops) += op.getFlops();
    packing.labelCost = std::min(labelFlops / tokenFlops, 100.0);
    packing.partCount *= settings.microBatches;
  }

  Block &step;
  const Settings &settings;
  /// The values that depend on an input that is not a scalar, other than
  /// through `loss`.
  llvm::DenseSet<Value> batchValues;
  std::optional<MaskInputs> maskInputs;
};

} // namespace

FailureOr<TokenAnalysis> TokenAnalysis::analyzeStep(Block &step,
                                                    const Settings &settings) {
  TokenAnalyzer analyzer(step, settings);
  if (failed(analyzer.run()))
    return failure();
  return static_cast<TokenAnalysis &&>(analyzer);
}

} // namespace meshwright
