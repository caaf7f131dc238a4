// Generates a random test case: a few ops on up to three random meshes, with
// random annotations, a loss over all their results, and a random strategy.

#include "passes/Driver.h"
#include "passes/analysis/StepFunction.h"
#include "test/fuzz/TestCase.h"

#include "llvm/ADT/StringExtras.h"

#include <format>
#include <numeric>
#include <random>

using namespace mlir;

namespace meshwright::fuzz {

std::string TestCase::formatStrategy() const {
  return "{" + llvm::join(strategyEntries, ", ") + "}";
}

CompileRequest TestCase::createCompileRequest(program::Device device) const {
  return {{"case.mlir", model}, {"case.json", formatStrategy()}, device};
}

namespace {

/// A larger tensor is not reused as an operand, which bounds tensor growth.
constexpr int64_t kMaxElementCount = 1500;

class TestCaseGenerator : public nn::Sampler {
public:
  TestCaseGenerator(MLIRContext *context, uint64_t seed, int64_t maxRanks)
      : Sampler(context), engine(seed), builder(getUnknownLoc(), context),
        module(ModuleOp::create(getUnknownLoc())) {
    builder.setInsertionPointToEnd(module->getBody());
    for (int64_t index : llvm::seq(sampleOneIn(2) ? 1 : sampleInteger(2, 3)))
      declareMesh(std::format("mesh{}", index), maxRanks);
    function = func::FuncOp::create(builder, "model", getFunctionType({}, {}));
    builder.setInsertionPointToStart(function.addEntryBlock());
    batchSize = sampleInteger(2, 7);
  }

  TestCase run() {
    SmallVector<RegisteredOperationName> opNames;
    for (RegisteredOperationName name : getContext()->getRegisteredOperations())
      if (name.hasInterface<nn::TensorOp>())
        opNames.push_back(name);
    Shape shape = sampleNewShape(1);
    shape[0] = batchSize;
    valuePool.push_back(nn::createValue<nn::AddOp>(
        builder, {{createInput(shape, getF32Type()),
                   createParameter(sampleBroadcastableShape(shape))}}));
    for (int64_t index : llvm::seq(sampleInteger(1, 4))) {
      builder.setLoc(NameLoc::get(getStringAttr("part" + Twine(index / 2))));
      createRandomOp(opNames[sampleInteger(0, std::ssize(opNames) - 1)]);
    }
    createLoss();
    TestCase testCase;
    sampleStrategy(testCase.strategyEntries);
    llvm::raw_string_ostream stream(testCase.model);
    module->print(
        stream,
        OpPrintingFlags().enableDebugInfo(usesRecompute).useLocalScope());
    return testCase;
  }

  int64_t sampleInteger(int64_t minValue, int64_t maxValue) override {
    return minValue +
           static_cast<int64_t>(engine() % (maxValue - minValue + 1));
  }

  Value sampleTensor(int64_t minRank) override {
    for (Value value : llvm::reverse(valuePool))
      if (Shape shape = dist::getGlobalShape(value);
          std::ssize(shape) >= minRank &&
          llvm::product_of(shape) <= kMaxElementCount && !sampleOneIn(5))
        return maybeAnnotate(value);
    return sampleFloats(sampleNewShape(minRank));
  }

  Value sampleFloats(ArrayRef<int64_t> shape) override {
    for (Value value : valuePool)
      if (ArrayRef(dist::getGlobalShape(value)) == shape && sampleOneIn(4))
        return maybeAnnotate(value);
    return sampleOneIn(4) ? createInput(shape, getF32Type())
                          : createParameter(shape);
  }

  Value sampleIndices(ArrayRef<int64_t> shape, int64_t) override {
    return createInput(shape, sampleBool() ? getI64Type() : getI32Type());
  }
  Value sampleBoundedIndices(const Shape &shape, int64_t limit) override {
    return nn::createValue<nn::CheckIndexOp>(
        builder, {{createInput(shape, getI32Type())},
                  {{"limit", getI64IntegerAttr(limit)}}});
  }
  Value sampleMask(ArrayRef<int64_t> shape) override {
    return createInput(shape, getI1Type());
  }

  Value sampleKeyRanges(int64_t batchSize, int64_t length,
                        int64_t keyLength) override {
    return sampleBoundedIndices({batchSize, 1, length, 2}, keyLength + 1);
  }
  Value sampleSequenceMask(int64_t batchSize, int64_t length) override {
    return maybeAnnotate(nn::createValue<nn::SequenceMaskOp>(
        builder,
        {{sampleBoundedIndices({batchSize, length}, 3)}, {}, getI1Type()}));
  }

  Value mapToPositive(Value x) override {
    return maybeAnnotate(nn::createValue<nn::AddOp>(
        builder, {{nn::createValue<nn::SquareOp>(builder, {{x}}),
                   nn::createScalar(builder, 0.75, getF32Type())}}));
  }
  Value mapToBounded(Value x) override {
    return maybeAnnotate(nn::createValue<nn::TanhOp>(builder, {{x}}));
  }

private:
  /// Returns true with probability 1 / `count`.
  bool sampleOneIn(int64_t count) { return sampleInteger(1, count) == 1; }
  StringRef sampleChoice(ArrayRef<StringRef> choices) {
    return choices[sampleInteger(0, std::ssize(choices) - 1)];
  }

  Shape sampleNewShape(int64_t minRank) {
    Shape shape(sampleInteger(minRank, std::max<int64_t>(minRank, 3)));
    for (int64_t &size : shape)
      size = sampleExtent();
    // Sometimes make the last dimension long enough for vectorized code, with
    // or without a remainder.
    if (!shape.empty() && shape.size() < 4 && sampleOneIn(6))
      shape.back() = sampleInteger(2, 5) * (sampleBool() ? 8 : 7);
    return shape;
  }

  void declareMesh(const std::string &name, int64_t maxRanks) {
    std::vector<std::string> axes{"dp", "y", "z"};
    axes.resize(sampleInteger(1, 3));
    std::ranges::rotate(axes,
                        axes.begin() + sampleInteger(0, std::ssize(axes) - 1));
    Shape shape;
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      int64_t maxAxisSize =
          std::min<int64_t>(maxRanks / llvm::product_of(shape), 4);
      shape.push_back(
          sampleOneIn(6)
              ? 1
              : sampleInteger(std::min<int64_t>(2, maxAxisSize), maxAxisSize));
    }
    // A random subset of the ranks, in random order.
    std::vector<int64_t> ranks;
    for (int64_t rank :
         llvm::seq(sampleInteger(llvm::product_of(shape), maxRanks)))
      ranks.insert(ranks.begin() + sampleInteger(0, rank), rank);
    ranks.resize(llvm::product_of(shape));
    meshes.push_back(dist::MeshOp::create(
        builder, name,
        dist::buildMeshAttr(getContext(), name, axes, shape, ranks)));
    canUseTwoStages = 2 * (*llvm::max_element(ranks) + 1) <= maxRanks;
  }

  ArrayAttr samplePlacements(const dist::Mesh &mesh, Value value) {
    Shape shape = dist::getGlobalShape(value);
    SmallVector<Shape> factors(shape.size());
    for (auto [size, dimFactors] : llvm::zip(shape, factors))
      if (int64_t majorSize = std::gcd(size, sampleExtent()); sampleOneIn(4))
        dimFactors = {majorSize, size / majorSize};
    SmallVector<Attribute> placements;
    for (int axis = 0; axis < mesh.getNumAxes(); ++axis) {
      dist::Placement placement;
      if (sampleOneIn(5) && !dist::getScalarType(value).isInteger(1)) {
        placement.kind = dist::Placement::Kind::Partial;
        placement.reduction =
            static_cast<ReductionKind>(sampleBool() ? 0 : sampleInteger(1, 2));
      } else if (!shape.empty() && !sampleOneIn(4)) {
        placement.kind = dist::Placement::Kind::Shard;
        placement.dim = sampleDim(value);
        placement.factors = factors[placement.dim];
        placement.factor = placement.factors.empty() ? 0 : sampleInteger(0, 1);
        placement.order = sampleInteger(0, 1);
      }
      placements.push_back(dist::PlacementAttr::get(getContext(), placement));
    }
    return getArrayAttr(placements);
  }

  /// Returns `value`, or with probability 1/2 a random annotation of it.
  Value maybeAnnotate(Value value) {
    if (sampleBool())
      return value;
    if (sampleOneIn(3))
      currentMeshIndex = sampleInteger(0, std::ssize(meshes) - 1);
    dist::MeshOp mesh = meshes[currentMeshIndex];
    ArrayAttr placements = samplePlacements(mesh.getMesh().getValue(), value);
    if (value.use_empty() && !sampleOneIn(3))
      return dist::ShardOp::create(builder, value.getType(), value,
                                   mesh.getSymName(), placements);
    return dist::ReshardOp::create(builder, value.getType(), value,
                                   mesh.getSymName(), placements);
  }

  Value createInput(ArrayRef<int64_t> shape, Type type) {
    unsigned index = function.getNumArguments();
    (void)function.insertArgument(
        index, RankedTensorType::get(shape, type),
        getDictionaryAttr(
            {{nn::kNameAttrName, getStringAttr("x" + Twine(index))}}),
        getUnknownLoc());
    return maybeAnnotate(function.getArgument(index));
  }

  Value createParameter(ArrayRef<int64_t> shape) {
    Value result = nn::createValue<nn::ParameterOp>(
        builder, {{},
                  {{"label", getStringAttr("w" + Twine(parameterCount++))},
                   {"init", getStringAttr("uniform")},
                   {"init_arguments", getDenseF64ArrayAttr({-1, 1})}},
                  getF32Type(),
                  Shape(shape)});
    // Adding the parameter to `valuePool` lets a second op share it.
    valuePool.insert(valuePool.begin(), result);
    return maybeAnnotate(result);
  }

  void createRandomOp(RegisteredOperationName name) {
    nn::OpSpec spec = name.getInterface<nn::TensorOp>()->sample(*this);
    if (name.getStringRef() == nn::InputOp::getOperationName())
      return valuePool.push_back(createInput(spec.shape, spec.elementType));
    for (Value result :
         nn::createOp(builder, builder.getLoc(), name.getStringRef(), spec)
             ->getResults())
      valuePool.push_back(
          nn::createCast(builder, maybeAnnotate(result), getF32Type()));
  }

  /// Creates the loss and the terminator. Each unused value contributes the
  /// mean of log(1 + error^2). These terms are non-negative, so they cannot
  /// cancel, and their gradients are bounded and differ between elements.
  void createLoss() {
    builder.setLoc(getUnknownLoc());
    // A gradient may consist only of rounding error, as that of a bias before a
    // softmax does. The absolute tolerance of `verify` is proportional to the
    // global gradient norm, so this term keeps that norm at about 3 or more.
    Value loss = nn::createValue<nn::SumOp>(
        builder,
        {{nn::createValue<nn::SquareOp>(builder, {{createParameter(7)}})}});
    for (Value value : SmallVector<Value>(valuePool)) {
      if (!value.use_empty())
        continue;
      Value error = nn::createValue<nn::SubtractOp>(
          builder,
          {{value, createInput(dist::getGlobalShape(value), getF32Type())}});
      Value logArgument = nn::createValue<nn::AddOp>(
          builder, {{nn::createValue<nn::SquareOp>(builder, {{error}}),
                     nn::createScalar(builder, 1, getF32Type())}});
      Value term = nn::createValue<nn::MeanOp>(
          builder, {{nn::createValue<nn::LogOp>(builder, {{logArgument}})}});
      loss = nn::createValue<nn::AddOp>(builder, {{loss, term}});
    }
    loss = sampleOneIn(8) ? maybeAnnotate(loss) : loss;
    func::ReturnOp::create(builder, loss);
    function.setType(
        getFunctionType(function.getArgumentTypes(), loss.getType()));
  }

  void sampleStrategy(std::vector<std::string> &entries) {
    auto maybeAddEntry = [&](int64_t inverseProbability, StringRef key,
                             const Twine &value) {
      if (sampleOneIn(inverseProbability))
        entries.push_back(("\"" + key + "\": " + value).str());
    };
    maybeAddEntry(1, "seed", Twine(sampleInteger(0, 1000)));
    maybeAddEntry(
        1, "optimizer",
        sampleChoice(
            {R"({"type": "sgd", "lr": 0.01})",
             R"({"type": "sgd", "lr": 0.01, "momentum": 0.9, "clip_norm": 0.5})",
             R"({"type": "adam", "weight_decay": 0.1})",
             R"({"type": "adamw", "clip_norm": 0.5})"}));
    StringRef zeroOptions =
        sampleChoice({"", "", "", R"(, "offload": true)", R"(, "dim": 1)"});
    maybeAddEntry(3, "zero",
                  R"({"stage": )" + Twine(sampleInteger(1, 3)) + zeroOptions +
                      "}");
    maybeAddEntry(3, "gradient_sync", R"({"bucket_bytes": 64})");
    maybeAddEntry(2, "micro_batches", Twine(sampleInteger(2, batchSize)));
    maybeAddEntry(5, "deterministic", "true");
    maybeAddEntry(2, "memory", R"({"recompute_bytes": 1, "tile_bytes": 64})");
    StringRef schedule = sampleChoice(
        {"gpipe", "1f1b", "interleaved", "zero-bubble", "zero-bubble-v"});
    maybeAddEntry(1, "pipeline",
                  R"({"schedule": ")" + schedule +
                      (meshes.size() == 1 && canUseTwoStages
                           ? R"(", "stages": 2})"
                           : R"("})"));
    size_t previousCount = entries.size();
    maybeAddEntry(6, "recompute", R"(["part*"])");
    usesRecompute = entries.size() > previousCount;
  }

  std::mt19937_64 engine;
  ImplicitLocOpBuilder builder;
  OwningOpRef<ModuleOp> module;
  func::FuncOp function;
  SmallVector<dist::MeshOp> meshes;
  /// The f32 values that later ops may use as operands.
  SmallVector<Value> valuePool;
  int64_t currentMeshIndex = 0, parameterCount = 0, batchSize = 0;
  /// Whether two copies of the last mesh fit within the maximum rank count.
  bool canUseTwoStages = false;
  /// `recompute` matches scope names, so the model must print its locations.
  bool usesRecompute = false;
};

} // namespace

TestCase generateTestCase(uint64_t seed, int64_t maxRanks) {
  return TestCaseGenerator(createContext().get(), seed, maxRanks).run();
}

} // namespace meshwright::fuzz
