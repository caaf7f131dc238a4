// `--transpose-fp8-operands` gives each FP8 matmul operands whose contracted
// dimension is contiguous and aligned. A copy is a transposing store, which
// `--fuse` can put in the kernel that quantizes its source:
//
//   %q = exec.map convert ...          %q = exec.map convert ...
//   ...                           ->   %t = exec.insert_slices %q, transposed
//   exec.matmul transpose(%q), ...     ...
//                                      exec.matmul %t, ...

#include "dialects/exec/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/strategy/Settings.h"

using namespace mlir;
using namespace meshwright::exec;

namespace meshwright {
#define GEN_PASS_DEF_TRANSPOSEFP8OPERANDSPASS
#include "passes/Passes.h.inc"

namespace {

constexpr int64_t kAlignment = program::Matmul::kFp8Alignment;

/// Returns the slices that store `source` at `indexMap`. A concatenation is
/// stored part by part, so that each store can fuse with its part.
SmallVector<InsertedSlice> getSlicesToStore(const Array &source,
                                            const StridedIndexMap &indexMap) {
  auto concatenation = source.value.getDefiningOp<InsertSlicesOp>();
  if (!concatenation || concatenation.getPadded())
    return {{source, indexMap}};
  SmallVector<InsertedSlice> slices;
  for (auto [part, access] : llvm::zip(
           concatenation.getSlices(),
           concatenation.getBufferAccesses().getAsRange<BufferAccessAttr>())) {
    std::optional<StridedIndexMap> partMap =
        indexMap.compose(getIndexMap(access));
    if (!partMap || access.getShift() || !part.getDefiningOp<MapOp>())
      return {{source, indexMap}};
    slices.push_back({source.builder->wrapTensor(part), *partMap});
  }
  return slices;
}

class OperandTransposer {
public:
  OperandTransposer(Location location, const Target &target)
      : builder(location, target) {}

  void rewriteBlock(Block &block) {
    for (Operation &op : llvm::make_early_inc_range(block)) {
      // A fragment may run without those before it in the block.
      if (isa<BeginFragmentOp>(op))
        copies.clear();
      if (auto matmulOp = dyn_cast<MatmulOp>(op);
          matmulOp && !matmulOp.getScales().empty())
        rewriteMatmul(matmulOp);
      if (auto grouped = dyn_cast<GroupedMatmulOp>(op);
          grouped && !grouped.getScales().empty())
        rewriteGroupedMatmul(grouped);
    }
    eraseDeadOps(block);
  }

private:
  void moveBuilder(Operation *next, Location location) {
    builder.clearCache();
    builder.setInsertionPoint(next);
    builder.setLoc(location);
  }

  void rewriteMatmul(MatmulOp op) {
    moveBuilder(op, op.getLoc());
    Array a = makeRowMajor({&builder, op.getA(), {op.getM(), op.getK()}}, op);
    Array b = makeRowMajor(
        transpose(Array{&builder, op.getB(), {op.getK(), op.getN()}}), op);
    op.getAMutable().assign(a.value);
    op.getBMutable().assign(transpose(b).value);
    op.setK(a.shape[1]);
  }

  /// The operands have aligned rows, but may be transposed views.
  void rewriteGroupedMatmul(GroupedMatmulOp op) {
    moveBuilder(op, op.getLoc());
    auto rewriteOperand = [&](OpOperand &operand, int64_t rowCount) {
      operand.set(
          makeRowMajor({&builder,
                        operand.get(),
                        {rowCount, getElementCount(operand.get()) / rowCount}},
                       op)
              .value);
    };
    if (op.getKind() == GroupKind::Contraction)
      rewriteOperand(op.getAMutable(), op.getK());
    if (op.getKind() != GroupKind::RowsByTransposed)
      rewriteOperand(op.getBMutable(), op.getN());
  }

  /// Returns the matrix `x` with contiguous rows, which are padded with zeros
  /// to a multiple of `kAlignment`. Leaves the builder before `user`.
  Array makeRowMajor(const Array &x, Operation *user) {
    auto [rowCount, columnCount] = std::pair(x.shape[0], x.shape[1]);
    auto pitch = static_cast<int64_t>(llvm::alignTo(columnCount, kAlignment));
    // `--fuse` copies a view that the GEMM cannot read, so the alias ends the
    // folding of views.
    if (!isTransposed(x))
      return pitch == columnCount ? createAlias(x) : pad(x, 1, 0, pitch);
    Array source = transpose(x);
    Operation *definition = source.value.getDefiningOp();
    auto view = dyn_cast<ViewOp>(definition);
    Value &copy =
        view ? copies[{view.getSource(), view.getBufferAccess(), rowCount}]
             : copies[{source.value, nullptr, rowCount}];
    if (!copy) {
      if (isa<MapOp, InsertSlicesOp>(definition))
        moveBuilder(definition->getNextNode(), definition->getLoc());
      SmallVector<InsertedSlice> slices = getSlicesToStore(
          source, StridedIndexMap::getStrided(source.shape, {1, pitch}));
      Shape paddingShape{rowCount, pitch - columnCount};
      slices.push_back(
          {builder.createConstant(paddingShape, x.getElementType(), 0),
           StridedIndexMap::getStrided(paddingShape, {pitch, 1}, columnCount)});
      copy = builder.insertSlices({rowCount, pitch}, x.getElementType(), slices)
                 .value;
      moveBuilder(user, user->getLoc());
    }
    return {&builder, copy, {rowCount, pitch}};
  }

  exec::Builder builder;
  /// By the source, the access of its view if any, and the row count.
  llvm::DenseMap<std::tuple<Value, Attribute, int64_t>, Value> copies;
};

struct TransposeFp8OperandsPass
    : impl::TransposeFp8OperandsPassBase<TransposeFp8OperandsPass> {
  void runOnOperation() override {
    Settings settings = Settings::fromModule(getOperation());
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (!function.isDeclaration())
        OperandTransposer(function.getLoc(), settings.getTarget())
            .rewriteBlock(function.front());
  }
};

} // namespace
} // namespace meshwright
