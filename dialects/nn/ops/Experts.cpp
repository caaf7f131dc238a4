// Implements the ops of Experts.td. A rank computes only the rows of its own
// matrices, so sharding the matrices makes the result a partial sum.

#include "dialects/exec/GroupedRows.h"
#include "dialects/nn/ops/Formula.h"
#include "dialects/nn/ops/Matmul.h"

using namespace mlir;

namespace meshwright::nn {

/// Returns nothing if the rank has no item or no matrix of `weight`.
static std::optional<exec::GroupedRows>
sortByGroup(Emitter &emitter, Value groups, Value weight) {
  Array indices =
      convert(emitter.getLocalArray(groups), emitter.getBuilder().getI64Type());
  int64_t localCount = emitter.getLocalShape(weight).front(),
          globalCount = dist::getGlobalShape(weight).front();
  if (indices.size() == 0 || localCount == 0)
    return std::nullopt;
  return exec::GroupedRows(emitter.emitLocalIndices({weight, 0}, indices),
                           localCount,
                           indices.size() * localCount / globalCount);
}

static Arrays emitZeroGradients(Operation *op, Emitter &emitter) {
  return llvm::map_to_vector<3>(op->getOperands(), [&](Value operand) {
    return emitter.emitZerosLike(operand);
  });
}

/// Returns the gradient of `weight` [group, out, in] in its storage order.
static Array emitWeightGradient(const exec::GroupedRows &rows,
                                const Array &weight,
                                const exec::ScaledMatrix &x,
                                const exec::ScaledMatrix &dy) {
  return isTransposed(weight) ? transpose(rows.contract(x, dy))
                              : rows.contract(dy, x);
}

//===----------------------------------------------------------------------===//
// GroupedLinearOp
//===----------------------------------------------------------------------===//

ShardingRule GroupedLinearOp::getRule() {
  Shape input = dist::getGlobalShape(getInput()),
        weight = dist::getGlobalShape(getWeight());
  ShardingRule rule;
  ShardingRule::Map batch =
      rule.addParallelFactors(ArrayRef(input).drop_back());
  ShardingRule::Dim groups = rule.addReductionFactor(weight[0]),
                    outFeatures = rule.addParallelFactors(weight[1]),
                    inFeatures = rule.addReductionFactor(input.back());
  rule.operands = {
      appendDims(batch, inFeatures), {groups, outFeatures, inFeatures}, batch};
  rule.results = {appendDims(batch, outFeatures)};
  rule.addLinearOperands(0);
  rule.addLinearOperands(1);
  return rule;
}

double GroupedLinearOp::getFlops() {
  return 2 *
         static_cast<double>(
             llvm::product_of(dist::getGlobalShape(getInput()))) *
         static_cast<double>(dist::getGlobalShape(getWeight())[1]);
}

Arrays GroupedLinearOp::lower(Emitter &emitter) {
  std::optional<exec::GroupedRows> rows =
      sortByGroup(emitter, getGroups(), getWeight());
  if (!rows)
    return {emitter.emitZerosLike(getResult())};
  Array x =
      rows->gatherItems(flattenToMatrix(emitter.getLocalArray(getInput())));
  Array y = rows->multiply({x}, {emitter.getLocalArray(getWeight())},
                           /*isTransposed=*/true);
  return {reshape(rows->restoreItems(y), emitter.getLocalShape(getResult()))};
}

Arrays GroupedLinearOp::lowerGradient(Emitter &emitter,
                                      ArrayRef<Array> gradients) {
  std::optional<exec::GroupedRows> rows =
      sortByGroup(emitter, getGroups(), getWeight());
  if (!rows)
    return emitZeroGradients(*this, emitter);
  Array x = emitter.getLocalArray(getInput()),
        weight = emitter.getLocalArray(getWeight());
  exec::ScaledMatrix dy{rows->gatherItems(flattenToMatrix(gradients.front()))};
  Array dWeight = emitWeightGradient(
      *rows, weight, {rows->gatherItems(flattenToMatrix(x))}, dy);
  return {reshape(rows->restoreItems(
                      rows->multiply(dy, {weight}, /*isTransposed=*/false)),
                  x.shape),
          dWeight};
}

OpSpec GroupedLinearOp::sample(Sampler &sampler) {
  Value x = sampler.sampleTensor(1);
  Shape shape = dist::getGlobalShape(x);
  int64_t count = sampler.sampleExtent();
  return {{x,
           sampler.sampleFloats({count, sampler.sampleExtent(), shape.back()}),
           sampler.sampleBoundedIndices(Shape(shape.begin(), shape.end() - 1),
                                        count + 1)},
          {},
          sampler.getF32Type()};
}

//===----------------------------------------------------------------------===//
// ExpertsOp
//===----------------------------------------------------------------------===//

/// Returns the number of arguments of the activation function.
static int64_t getPartCount(ExpertsOp op) {
  return dist::getGlobalShape(op.getUp())[1] >
                 dist::getGlobalShape(op.getDown())[2]
             ? 2
             : 1;
}

LogicalResult ExpertsOp::verify() {
  Block &block = getActivation().front();
  Type scalar = RankedTensorType::get({}, Float32Type::get(getContext()));
  if (!llvm::equal(block.getArgumentTypes(),
                   SmallVector<Type>(getPartCount(*this), scalar)) ||
      block.empty() || !isa<YieldOp>(block.back()))
    return emitOpError() << "expected an activation with "
                         << getPartCount(*this) << " arguments of type "
                         << scalar << " that ends with 'nn.yield'";
  return verifyFormula(block, "an activation function");
}

ShardingRule ExpertsOp::getRule() {
  Shape input = dist::getGlobalShape(getInput()),
        down = dist::getGlobalShape(getDown());
  ShardingRule rule;
  ShardingRule::Map tokens =
      rule.addParallelFactors(ArrayRef(input).drop_back());
  ShardingRule::Dim choices = rule.addUnshardableFactor(
                        dist::getGlobalShape(getScores()).back()),
                    width = rule.addUnshardableFactor(input.back()),
                    experts = rule.addReductionFactor(down[0]),
                    hidden = rule.addReductionFactor(down[2]),
                    parts = rule.addUnshardableFactor(getPartCount(*this));
  ShardingRule::Dim upRows = getInterleaved() ? hidden : parts;
  upRows.append(getInterleaved() ? parts : hidden);
  rule.operands = {appendDims(tokens, width),
                   appendDims(tokens, choices),
                   appendDims(tokens, choices),
                   {experts, upRows, width},
                   {experts, width, hidden}};
  if (getBias())
    rule.operands.push_back({experts, upRows});
  rule.results = {rule.operands.front()};
  rule.keepsWeightsSharded = true;
  return rule;
}

double ExpertsOp::getFlops() {
  Shape down = dist::getGlobalShape(getDown());
  return 2 *
         static_cast<double>(
             llvm::product_of(dist::getGlobalShape(getScores()))) *
         static_cast<double>((getPartCount(*this) + 1) * down[1] * down[2]);
}

std::optional<IndexRange> ExpertsOp::getIndexRange(unsigned) {
  return IndexRange{dist::getGlobalShape(getDown()).front(), std::nullopt};
}

ArrayRef<int64_t> getFp8Slots(ExpertsOp op, bool isSecondLayer) {
  if (!op.getFp8Slots())
    return {};
  ArrayRef slots =
      op.getFp8Slots()->slice(isSecondLayer ? Fp8Result : 0, Fp8Result);
  return slots.front() < 0 ? ArrayRef<int64_t>() : slots;
}

namespace {
/// One of the two linear layers of the experts.
struct ExpertLayer {
  ExpertLayer(ExpertsOp op, Emitter &emitter, bool isSecondLayer)
      : weight(
            emitter.getLocalArray(isSecondLayer ? op.getDown() : op.getUp())) {
    for (auto [slot, index] : llvm::zip(slots, getFp8Slots(op, isSecondLayer)))
      slot = emitter.getFp8Slot(index);
  }

  exec::ScaledMatrix prepareOperand(Fp8Operand operand, const Array &x) const {
    return {quantize(x, slots[operand]), slots[operand]};
  }
  exec::ScaledMatrix prepareWeight() const {
    return prepareOperand(Fp8Weight, weight);
  }

  Array weight;
  std::array<exec::Fp8Slot, Fp8Result> slots;
};

/// The scores scale the activations instead of the experts' results. The
/// backward pass then needs only the input and the first product.
class ExpertsLowering {
public:
  ExpertsLowering(ExpertsOp op, Emitter &emitter, const exec::GroupedRows &rows)
      : op(op), rows(rows), type(dist::getScalarType(op.getResult())),
        up(op, emitter, /*isSecondLayer=*/false),
        down(op, emitter, /*isSecondLayer=*/true),
        input(emitter.getLocalArray(op.getInput())),
        scores(emitter.getLocalArray(op.getScores())),
        bias(op.getBias() ? emitter.getLocalArray(op.getBias()) : Array()),
        choiceCount(scores.shape.back()), hiddenWidth(down.weight.shape[2]),
        rowScores(rows.gatherItems(reshape(scores, {scores.size(), 1}))) {
    exec::ScaledMatrix x = gatherInput(rows);
    product = rows.multiply(x, up.prepareWeight(), /*isTransposed=*/true);
  }

  Array emitResult() const {
    exec::ScaledMatrix hidden = scaleActivation(evaluateActivation(product));
    return sumChoices(
        rows.multiply(hidden, down.prepareWeight(), /*isTransposed=*/true));
  }

  /// The aliases recompute the gathered input and the activations, instead of
  /// saving them.
  Arrays emitGradients(const Array &resultGradient) const {
    exec::ScaledMatrix dy = down.prepareOperand(
        Fp8Gradient,
        rows.gatherItems(flattenToMatrix(resultGradient), choiceCount));
    Array dScaled =
        rows.multiply(dy, down.prepareWeight(), /*isTransposed=*/false);
    FormulaEvaluator activation = evaluateActivation(createAlias(product));
    Array dScores =
        rows.restoreItems(sum(dScaled * activation.getResults().front(), -1));
    Arrays dParts = activation.emitGradients(dScaled * rowScores);
    exec::ScaledMatrix dProduct = joinParts(dParts, up.slots[Fp8Gradient]);
    Array dDown =
        emitWeightGradient(rows, down.weight, scaleActivation(activation), dy);
    Array dBias = rows.sumGroups(
        up.slots[Fp8Gradient] ? joinParts(dParts, {}).values : dProduct.values);
    Array dUp = emitWeightGradient(rows, up.weight,
                                   gatherInput(rows.createAlias()), dProduct);
    return {sumChoices(rows.multiply(dProduct, up.prepareWeight(),
                                     /*isTransposed=*/false)),
            Array(),
            reshape(dScores, scores.shape),
            dUp,
            dDown,
            dBias};
  }

private:
  exec::ScaledMatrix gatherInput(const exec::GroupedRows &order) const {
    return up.prepareOperand(
        Fp8Input, order.gatherItems(flattenToMatrix(input), choiceCount));
  }

  Array sumChoices(const Array &x) const {
    return reshape(rows.restoreItems(x, choiceCount), input.shape);
  }

  /// Returns the shape of `product` in which `getPartDim` selects a part.
  Shape getPartsShape(int64_t partCount) const {
    Shape shape{product.shape[0], hiddenWidth};
    shape.insert(shape.begin() + getPartDim(), partCount);
    return shape;
  }
  int64_t getPartDim() const { return ExpertsOp(op).getInterleaved() ? 2 : 1; }

  FormulaEvaluator evaluateActivation(const Array &x) const {
    Array parts = reshape(bias ? x + rows.gatherGroups(bias) : x,
                          getPartsShape(getPartCount(op)));
    auto arguments =
        llvm::map_to_vector(llvm::seq(getPartCount(op)), [&](int64_t part) {
          return upcastToF32(reshape(slice(parts, getPartDim(), part, part + 1),
                                     {x.shape[0], hiddenWidth}));
        });
    return {*x.builder, op->getRegion(0).front(), arguments};
  }

  exec::ScaledMatrix joinParts(ArrayRef<Array> parts,
                               const exec::Fp8Slot &slot) const {
    auto rounded = llvm::map_to_vector(parts, [&](const Array &part) {
      return reshape(quantize(convert(rows.zeroPadding(part), type), slot),
                     getPartsShape(1));
    });
    return {reshape(concat(rounded, getPartDim()), product.shape), slot};
  }

  exec::ScaledMatrix scaleActivation(const FormulaEvaluator &activation) const {
    Array scaled = broadcast(activation.getResults().front() * rowScores,
                             {product.shape[0], hiddenWidth});
    return down.prepareOperand(Fp8Input,
                               convert(rows.zeroPadding(scaled), type));
  }

  ExpertsOp op;
  const exec::GroupedRows &rows;
  Type type;
  ExpertLayer up, down;
  Array input, scores, bias;
  int64_t choiceCount, hiddenWidth;
  Array rowScores, product;
};
} // namespace

Arrays ExpertsOp::lower(Emitter &emitter) {
  std::optional<exec::GroupedRows> rows =
      sortByGroup(emitter, getExperts(), getDown());
  return {rows ? ExpertsLowering(*this, emitter, *rows).emitResult()
               : emitter.emitZerosLike(getResult())};
}

Arrays ExpertsOp::lowerGradient(Emitter &emitter, ArrayRef<Array> gradients) {
  std::optional<exec::GroupedRows> rows =
      sortByGroup(emitter, getExperts(), getDown());
  return rows ? ExpertsLowering(*this, emitter, *rows)
                    .emitGradients(gradients.front())
              : emitZeroGradients(*this, emitter);
}

OpSpec ExpertsOp::sample(Sampler &sampler) {
  Value x = sampler.sampleTensor(1);
  Shape choices = dist::getGlobalShape(x);
  int64_t width = std::exchange(choices.back(), sampler.sampleInteger(1, 3));
  int64_t count = sampler.sampleExtent(), hidden = sampler.sampleExtent(),
          partCount = sampler.sampleInteger(1, 2);
  // Some routings leave experts empty, or put all tokens on one.
  OpSpec spec{
      {x,
       sampler.sampleBoundedIndices(choices, sampler.sampleInteger(1, count)),
       sampler.sampleFloats(choices),
       sampler.sampleFloats({count, partCount * hidden, width}),
       sampler.sampleFloats({count, width, hidden})},
      {sampler.sampleBoolAttr("interleaved")}};
  if (sampler.sampleBool())
    spec.operands.push_back(sampler.sampleFloats({count, partCount * hidden}));
  spec.buildRegion = [partCount](ImplicitLocOpBuilder &builder) {
    Block *block = builder.getBlock();
    auto addArgument = [&] {
      return block->addArgument(RankedTensorType::get({}, builder.getF32Type()),
                                builder.getLoc());
    };
    Value y = createValue<TanhOp>(builder, {{addArgument()}});
    YieldOp::create(
        builder, partCount == 1
                     ? y
                     : createValue<MultiplyOp>(builder, {{y, addArgument()}}));
  };
  return spec;
}

} // namespace meshwright::nn
