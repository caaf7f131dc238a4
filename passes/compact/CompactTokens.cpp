// `--compact-tokens`: rebuilds the per-token ops of a step for the packed
// inputs that program/TokenPacking.h describes.
//
//   %h = ... : tensor<8x512x64xf32>       %h = ... : tensor<1x1024x64xf32>
//   %z = nn.linear %h, %w            =>   %s = nn.select_tokens %h, ...
//   nn.cross_entropy %z, %labels          %z = nn.linear %s, %w :
//   tensor<1x640x...>
//                                         nn.cross_entropy %z, %packed_labels

#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/compact/TokenAnalysis.h"
#include "passes/import/Metadata.h"
#include "passes/import/StepResults.h"

using namespace mlir;

namespace meshwright {
#define GEN_PASS_DEF_COMPACTTOKENSPASS
#include "passes/Passes.h.inc"

namespace {

class TokenCompactor {
public:
  TokenCompactor(Block &step, const TokenAnalysis &analysis)
      : step(step), analysis(analysis), size(analysis.packing.size),
        builder(step.getParentOp()->getLoc(),
                step.getParentOp()->getContext()) {}

  void run() {
    for (Operation &op :
         llvm::make_early_inc_range(step.without_terminator())) {
      builder.setInsertionPoint(&op);
      builder.setLoc(op.getLoc());
      stage = op.getAttr(kMeshAttrName);
      if (&op == analysis.loss)
        op.setOperands({getPackedOperand(op.getOpOperand(0)), createLabels()});
      else if (analysis.dimsByValue.contains(op.getResult(0)))
        rebuildOp(&op);
    }
    eraseDeadOps(step);
  }

private:
  /// Creates an op on the pipeline stage of the op that is being rebuilt.
  template <typename Op>
  Value createValue(const nn::OpSpec &spec) {
    Value value = nn::createValue<Op>(builder, spec);
    if (stage)
      value.getDefiningOp()->setAttr(kMeshAttrName, stage);
    return value;
  }

  Value createReshape(Value value, const Shape &shape) {
    return dist::getGlobalShape(value) == shape
               ? value
               : createValue<nn::ReshapeOp>({{value}, {}, {}, shape});
  }

  Value createCast(Value value, Type type) {
    return dist::getScalarType(value) == type
               ? value
               : createValue<nn::CastOp>({{value}, {}, type});
  }

  nn::InputOp getOrCreateInput(StringRef name, const Shape &shape, Type type) {
    nn::InputOp &input = inputs[name];
    if (!input)
      input = nn::InputOp::create(
          builder, RankedTensorType::get(shape, type), ValueRange(),
          builder.getNamedAttr("label", builder.getStringAttr(name)));
    return input;
  }

  /// Returns the i64 input `name`, which has an element for each slot.
  nn::InputOp getSlotInput(StringRef name) {
    return getOrCreateInput(name, {size.rowCount, size.rowLength},
                            builder.getI64Type());
  }

  Shape getPackedShape(Shape shape, TokenDims dims, int64_t rowLength) const {
    shape[dims.batch] = size.rowCount;
    shape[dims.token] = rowLength * (dims.isMerged() ? size.rowCount : 1);
    return shape;
  }

  /// Returns the slot input `name` with its dimensions at `dims` of `value`.
  Value broadcastSlotInput(StringRef name, Value value) {
    Shape ones(dist::getGlobalShape(value).size(), 1);
    return createReshape(
        getSlotInput(name),
        getPackedShape(ones, analysis.dimsByValue.at(value), size.rowLength));
  }

  /// Gathers each slot's row of the position table `value`.
  Value gatherPositions(Value value, TokenDims dims) {
    Shape shape = dist::getGlobalShape(value);
    Type type = dist::getScalarType(value);
    int64_t length = analysis.packing.length;
    // Layers reshape one table separately.
    while (auto reshape = value.getDefiningOp<nn::ReshapeOp>())
      value = reshape.getInput();
    Value &rows = gatheredTables[value];
    if (!rows) {
      nn::InputOp positions = getSlotInput(program::kPackedPositionsName);
      positions.setLimitAttr(builder.getI64IntegerAttr(length));
      Value table = createReshape(createCast(value, builder.getF32Type()),
                                  {length, llvm::product_of(shape) / length});
      rows =
          createCast(createValue<nn::EmbeddingOp>({{positions, table}}), type);
    }
    int64_t addedRank = std::max<int64_t>(0, -dims.batch);
    shape.insert(shape.begin(), addedRank, 1);
    return createReshape(
        rows,
        getPackedShape(shape, {dims.batch + addedRank, dims.token + addedRank},
                       size.rowLength));
  }

  /// Returns the slices of the labeled tokens in the packed form of `value`.
  Value selectLabeledTokens(Value value) {
    Value &selected = labeledValues[value];
    if (selected)
      return selected;
    TokenDims dims = analysis.dimsByValue.at(value);
    Shape shape = dist::getGlobalShape(value),
          rows{size.rowCount, size.rowLength};
    llvm::append_range(rows, ArrayRef(shape).drop_front(dims.token + 1));
    Value slots = getOrCreateInput(program::kLabeledSlotsName,
                                   {size.rowCount, size.labelCount},
                                   builder.getI64Type());
    selected = createValue<nn::SelectTokensOp>(
        {{createReshape(packedValues.at(value), rows), slots,
          getSlotInput(program::kLabelIndicesName)},
         {},
         dist::getScalarType(value)});
    return selected = createReshape(
               selected, getPackedShape(shape, dims, size.labelCount));
  }

  Value getPackedOperand(OpOperand &operand) {
    Value value = operand.get();
    if (auto table = analysis.positionTables.find(&operand);
        table != analysis.positionTables.end())
      return gatherPositions(value, table->second);
    if (!packedValues.contains(value))
      return value;
    return analysis.labelOps.contains(operand.getOwner()) &&
                   !analysis.labelOps.contains(value.getDefiningOp())
               ? selectLabeledTokens(value)
               : packedValues.at(value);
  }

  /// Returns the packed labels, with the annotations of the label input.
  Value createLabels() {
    nn::CrossEntropyOp loss = analysis.loss;
    nn::InputOp input = getOrCreateInput(program::kPackedLabelsName,
                                         {size.rowCount, size.labelCount},
                                         builder.getI64Type());
    input.setLimitAttr(builder.getI64IntegerAttr(loss.getIndexRange(1)->limit));
    input.setIgnoredAttr(builder.getI64IntegerAttr(loss.getIgnoreIndex()));
    Value labels = input;
    if (Operation *annotation = analysis.labels.input.getDefiningOp();
        isAnnotation(annotation)) {
      Operation *clone = builder.clone(*annotation);
      clone->setOperand(0, input);
      labels = clone->getResult(0);
      labels.setType(input.getType());
    }
    return analysis.dimsByValue.at(loss.getLogits()).isMerged()
               ? createReshape(labels, {size.rowCount * size.labelCount})
               : labels;
  }

  /// Replaces the masks of the attention op `state` with key ranges.
  void setKeyRanges(nn::AttentionOp original, OperationState &state) {
    auto mask = state.operands.begin() +
                original.getValueMutable().getOperandNumber() + 1;
    if (original.getMask())
      mask = state.operands.erase(mask);
    state.attributes.erase(original.getFiniteMaskAttrName());
    if (size.isDense)
      return;
    const auto &masks = analysis.packing.masks;
    state.operands.insert(
        mask,
        getOrCreateInput(
            program::kKeyRangesPrefix +
                std::to_string(llvm::find(masks, getMaskStructure(original)) -
                               masks.begin()),
            {size.rowCount, 1, size.rowLength, 2}, builder.getI32Type())
            .getResult());
    state.attributes.erase(original.getCausalAttrName());
    state.attributes.erase(original.getWindowAttrName());
  }

  void rebuildOp(Operation *op) {
    Value result = op->getResult(0);
    OperationState state(op->getLoc(), op->getName());
    state.addAttributes(op->getAttrs());
    for (Region &region : op->getRegions())
      state.addRegion()->takeBody(region);
    for (OpOperand &operand : op->getOpOperands())
      state.addOperands(getPackedOperand(operand));
    if (auto slice = dyn_cast<nn::SliceOp>(op);
        slice && nn::normalizeDim(slice.getDim(), result) ==
                     analysis.dimsByValue.at(result).token) {
      packedValues[result] = state.operands.front();
      return;
    }
    if (auto attention = dyn_cast<nn::AttentionOp>(op))
      setKeyRanges(attention, state);
    if (auto rotary = dyn_cast<nn::RotaryOp>(op);
        rotary && !rotary.getPositions() && !size.isDense)
      state.addOperands(
          broadcastSlotInput(program::kPackedPositionsName, result));
    if (auto dropout = dyn_cast<nn::DropoutOp>(op);
        dropout && dropout.getP() > 0 && !size.isDense)
      state.addOperands(
          broadcastSlotInput(program::kPackedTokenIndicesName, result));
    for (Value value : op->getResults())
      state.addTypes(RankedTensorType::get(
          getPackedShape(dist::getGlobalShape(value),
                         analysis.dimsByValue.at(value),
                         analysis.labelOps.contains(op) ? size.labelCount
                                                        : size.rowLength),
          dist::getScalarType(value)));
    for (OpResult packed : builder.create(state)->getResults())
      packedValues[op->getResult(packed.getResultNumber())] = packed;
  }

  Block &step;
  const TokenAnalysis &analysis;
  const program::PackingSize &size;
  ImplicitLocOpBuilder builder;
  /// The mesh attribute of the op that is being rebuilt, or null.
  Attribute stage;
  llvm::StringMap<nn::InputOp> inputs;
  /// By original value.
  llvm::DenseMap<Value, Value> packedValues, labeledValues, gatheredTables;
};

struct CompactTokensPass : impl::CompactTokensPassBase<CompactTokensPass> {
  using Base::Base;

  LogicalResult compactStep(ModuleOp module, Block &step) {
    Settings settings = Settings::fromModule(module);
    if (!settings.compactTokens)
      return emitError(module.getLoc(),
                       "cannot compact the tokens: compact_tokens is false");
    if (size.size() != 3 ||
        !program::PackingSize{size[0], size[1], size[2]}.isValid())
      return emitError(
          module.getLoc(),
          "the packing size is invalid; expected positive numbers of "
          "rows, slots per row and labels per row, with at most "
          "2^30 slots and no more labels than slots");
    if (settings.evaluate)
      removeResultsIf(cast<func::FuncOp>(step.getParentOp()),
                      [](unsigned index) { return index > 0; });
    eraseDeadOps(step);
    FailureOr<TokenAnalysis> analysis =
        TokenAnalysis::analyzeStep(step, settings);
    if (failed(analysis))
      return failure();
    analysis->packing.size = {size[0], size[1], size[2], dense};
    TokenCompactor(step, *analysis).run();
    recordTokenPacking(module, analysis->packing);
    return success();
  }

  void runOnOperation() override {
    Block *step = getStepBody(getOperation(), /*completed=*/false);
    if (!step || (!size.empty() && failed(compactStep(getOperation(), *step))))
      signalPassFailure();
  }
};

} // namespace
} // namespace meshwright
