// `--chunk-large-matmuls` avoids materializing a very large matmul result, such
// as the logits of a language model, by computing it and its users one chunk of
// rows at a time.
//
// From each matmul whose result exceeds `memory.tile_bytes`, the pass grows a
// subgraph of users in which row `i` of each result depends only on row `i` of
// the operands. The subgraph ends at column reductions and at further matmuls:
// the input gradient, whose chunks are concatenated, and the weight gradient,
// which contracts the rows and whose chunks are accumulated in f32. If little
// of the subgraph is used elsewhere, it is replaced with one copy per chunk:
//
//   for each chunk c of rows:       (unrolled)
//     logits = x[c] @ w^T
//     dlogits = f(logits)
//     dw += dlogits^T @ x[c]
//     dx[c] = dlogits @ w

#include "dialects/exec/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/fusion/OpWindow.h"
#include "passes/strategy/Settings.h"

#include <algorithm>
#include <optional>

using namespace mlir;
using namespace meshwright::exec;

namespace meshwright {
#define GEN_PASS_DEF_CHUNKLARGEMATMULSPASS
#include "passes/Passes.h.inc"

namespace {

/// Allows the matmul, the two matmuls of its gradients, and communication
/// between them.
constexpr int kMaxChunkedWindowCalls = 6;
constexpr int64_t kMaxChunkCount = 32;
/// The chunked values with outside users must be this many times smaller than
/// the matmul result.
constexpr int64_t kNegligibleSizeRatio = 8;
/// GEMM libraries are fastest if the row count is a multiple of this.
constexpr int64_t kRowMultiple = 128;

/// The matmul `sourceMatmul`, and those of its transitive users that can be
/// computed row by row.
class RowwiseSubgraph {
public:
  explicit RowwiseSubgraph(MatmulOp sourceMatmul)
      : sourceMatmul(sourceMatmul), rowCount(sourceMatmul.getM()),
        window(sourceMatmul, kMaxChunkedWindowCalls) {
    members.insert(sourceMatmul);
    for (Operation *op : window.getOps().drop_front())
      if (llvm::any_of(
              op->getOperands(),
              [&](Value operand) { return isChunkedValue(operand); }) &&
          tryAdmitOp(op))
        members.insert(op);
  }

  /// Replaces the subgraph with chunks of `chunkRowCount` rows, unless
  /// `isSelfContained` is false. Returns the op at which the search for matmuls
  /// resumes.
  Operation *splitIntoChunks(int64_t chunkRowCount, const Target &target) {
    Operation *insertionPoint = members.back()->getNextNode();
    std::optional<OpSet> opsToSink =
        window.findOpsToSink(members, insertionPoint);
    if (!opsToSink || !isSelfContained(*opsToSink))
      return sourceMatmul->getNextNode();
    exec::Builder builder(sourceMatmul.getLoc(), target);
    builder.setInsertionPoint(insertionPoint);
    for (int64_t beginRow = 0; beginRow < rowCount; beginRow += chunkRowCount)
      emitChunk(builder, beginRow,
                std::min(beginRow + chunkRowCount, rowCount));
    for (Operation *op : members)
      if (hasOutsideUser(op)) {
        builder.setLoc(op->getLoc());
        op->getResult(0).replaceUsesWithIf(
            combineChunks(op).value,
            [&](OpOperand &use) { return !members.contains(use.getOwner()); });
      }
    for (Operation *op : *opsToSink)
      if (!members.contains(op))
        op->moveBefore(insertionPoint);
    for (Operation *op : llvm::reverse(members))
      op->erase();
    return insertionPoint;
  }

private:
  /// Returns whether `value` is available chunk by chunk to other members. The
  /// results of column reductions and of matmuls other than `sourceMatmul` are
  /// not, so the subgraph ends at those.
  bool isChunkedValue(Value value) const {
    Operation *op = value.getDefiningOp();
    return op == sourceMatmul ||
           (members.contains(op) && !isa<LibraryCallOp, ReduceColumnsOp>(op));
  }
  bool isTransposedView(Value value) const {
    return transposedViews.contains(value.getDefiningOp());
  }
  int64_t getRowWidth(Value value) const {
    return getElementCount(value) / rowCount;
  }

  /// Returns `indexMap` restricted to `chunkRowCount` rows, if it maps each row
  /// to the same row of `indexedValue`, and otherwise `nullopt`.
  std::optional<StridedIndexMap>
  restrictToChunk(const std::optional<StridedIndexMap> &indexMap,
                  Value indexedValue, int64_t chunkRowCount) const {
    if (!indexMap || indexMap->size() % rowCount != 0 ||
        getElementCount(indexedValue) % rowCount != 0)
      return std::nullopt;
    auto rowAndColumnMaps = indexMap->splitAt(indexMap->size() / rowCount);
    if (!rowAndColumnMaps ||
        rowAndColumnMaps->first !=
            StridedIndexMap::getStrided(rowCount, getRowWidth(indexedValue),
                                        indexMap->offset) ||
        indexMap->offset + rowAndColumnMaps->second.getSpan() >
            getRowWidth(indexedValue))
      return std::nullopt;
    Shape sizes{chunkRowCount}, strides{getRowWidth(indexedValue)};
    for (StridedIndexMap::Mode mode : rowAndColumnMaps->second.modes) {
      sizes.push_back(mode.size);
      strides.push_back(mode.stride);
    }
    return StridedIndexMap::getStrided(sizes, strides, indexMap->offset);
  }

  /// Returns the index map of `view`, with the transposition undone if `view`
  /// is in `transposedViews`.
  std::optional<StridedIndexMap> getUntransposedIndexMap(ViewOp view) const {
    const StridedIndexMap &indexMap = getIndexMap(view.getBufferAccess());
    if (!transposedViews.contains(view))
      return indexMap;
    return indexMap.compose(StridedIndexMap::getStrided(
        {rowCount, getRowWidth(view)}, {1, rowCount}));
  }

  /// Returns whether the chunked dimension is the contracting dimension of
  /// `matmulOp`, as in a weight gradient.
  bool contractsRows(Operation *matmulOp) const {
    return isTransposedView(matmulOp->getOperand(0)) ||
           isChunkedValue(matmulOp->getOperand(1));
  }

  /// Returns whether `op` can be computed chunk by chunk. If `op` is a view for
  /// which that holds only after a transposition, adds it to `transposedViews`.
  bool tryAdmitOp(Operation *op) {
    auto isTransposedView = [&](Value value) {
      return this->isTransposedView(value);
    };
    if (auto matmulOp = dyn_cast<MatmulOp>(op)) {
      Value lhs = op->getOperand(0), rhs = op->getOperand(1);
      return matmulOp.getBatch() == 1 && !matmulOp.getBias() &&
             !matmulOp.getAccumulator() &&
             !(isChunkedValue(lhs) && isChunkedValue(rhs)) &&
             !isTransposedView(rhs) &&
             (contractsRows(op) ? matmulOp.getK() : matmulOp.getM()) ==
                 rowCount;
    }
    if (auto reduction = dyn_cast<ReduceColumnsOp>(op))
      return reduction.getCombiner() == Combiner::Sum &&
             !isTransposedView(reduction.getSource()) &&
             getRowWidth(reduction.getSource()) % reduction.getColumns() == 0;
    if (!isa<MapOp, RecordMaxOp, ReduceRowsOp, InsertSlicesOp, ViewOp>(op) ||
        getElementCount(op->getResult(0)) % rowCount != 0 ||
        llvm::any_of(op->getOperands(), isTransposedView))
      return false;
    if (auto insertOp = dyn_cast<InsertSlicesOp>(op))
      return llvm::all_of(
          insertOp.getBufferAccesses().getAsRange<BufferAccessAttr>(),
          [&](BufferAccessAttr access) {
            return !access.getShift() &&
                   restrictToChunk(getIndexMap(access), insertOp, rowCount);
          });
    auto view = dyn_cast<ViewOp>(op);
    if (!view)
      return true;
    auto isRowwise = [&] {
      return !view.getBufferAccess().getShift() &&
             restrictToChunk(getUntransposedIndexMap(view), view.getSource(),
                             rowCount);
    };
    if (!isRowwise())
      transposedViews.insert(op);
    return isRowwise() || !transposedViews.remove(op);
  }

  bool hasOutsideUser(Operation *op) const {
    return llvm::any_of(op->getUsers(), [&](Operation *user) {
      return !members.contains(user);
    });
  }

  /// Returns whether chunking is legal and saves memory. No member may depend
  /// on a non-member in `opsToSink`, which needs all rows. Chunked values with
  /// outside users are concatenated, so they must be small.
  bool isSelfContained(const OpSet &opsToSink) const {
    int64_t escapingElementCount = 0;
    for (Operation *op : members) {
      Value result = op->getResult(0);
      if (isChunkedValue(result) && hasOutsideUser(op)) {
        if (isTransposedView(result))
          return false;
        escapingElementCount += getElementCount(result);
      }
      for (Value operand : op->getOperands())
        if (!isChunkedValue(operand) &&
            opsToSink.contains(operand.getDefiningOp()))
          return false;
    }
    return escapingElementCount * kNegligibleSizeRatio <=
           getElementCount(sourceMatmul->getResult(0));
  }

  /// Emits a copy of the subgraph for rows [`beginRow`, `endRow`).
  void emitChunk(exec::Builder &builder, int64_t beginRow, int64_t endRow) {
    // Returns the chunk of `value` as a matrix of `endRow - beginRow` rows,
    // even if `value` is a transposed view.
    auto getChunk = [&](Value value) {
      return isChunkedValue(value)
                 ? chunks[value.getDefiningOp()].back()
                 : slice({&builder, value, {rowCount, getRowWidth(value)}}, 0,
                         beginRow, endRow);
    };
    for (Operation *op : members) {
      builder.setLoc(op->getLoc());
      Array chunk =
          isa<MatmulOp>(op)
              ? emitMatmulChunk(builder, op, getChunk, beginRow, endRow)
              : emitPrimitiveChunk(builder, op, getChunk, endRow - beginRow);
      chunks[op].push_back(chunk);
    }
  }

  using ChunkGetter = llvm::function_ref<Array(Value)>;

  Array emitMatmulChunk(exec::Builder &builder, Operation *op,
                        ChunkGetter getChunk, int64_t beginRow,
                        int64_t endRow) {
    auto matmulOp = cast<MatmulOp>(op);
    auto getFullOperand = [&](unsigned operand, Shape shape) {
      return Array{&builder, op->getOperand(operand), std::move(shape)};
    };
    Value lhs = op->getOperand(0);
    MatmulScales scales{matmulOp.getScales(), matmulOp.getPreciseSums()};
    if (op == sourceMatmul || !contractsRows(op))
      return matmul(
          getChunk(lhs), getFullOperand(1, {matmulOp.getK(), matmulOp.getN()}),
          getScalarType(op->getResult(0)),
          matmulOp.getBias() ? getFullOperand(2, {matmulOp.getN()}) : Array(),
          scales);
    Array lhsChunk = isChunkedValue(lhs)
                         ? transpose(getChunk(lhs))
                         : slice(getFullOperand(0, {matmulOp.getM(), rowCount}),
                                 1, beginRow, endRow);
    Array rhsChunk = getChunk(op->getOperand(1));
    return beginRow == 0
               ? matmul(lhsChunk, rhsChunk, builder.getF32Type(), {}, scales)
               : addMatmul(chunks[op].back(), lhsChunk, rhsChunk, scales);
  }

  Array emitPrimitiveChunk(exec::Builder &builder, Operation *op,
                           ChunkGetter getChunk, int64_t chunkRowCount) {
    Value result = op->getResult(0);
    if (auto original = dyn_cast<ReduceColumnsOp>(op)) {
      Array partialSum = builder.getOrCreateArray<ReduceColumnsOp>(
          getElementCount(original), getScalarType(original),
          original.getCombiner(), getChunk(original.getSource()).value,
          original.getColumns());
      return chunks[op].empty() ? partialSum : chunks[op].back() + partialSum;
    }
    Shape shape{chunkRowCount, getRowWidth(result)};
    if (auto original = dyn_cast<ViewOp>(op))
      return view(getChunk(original.getSource()),
                  restrictToChunk(getUntransposedIndexMap(original),
                                  original.getSource(), chunkRowCount)
                      .value(),
                  shape);
    if (auto original = dyn_cast<InsertSlicesOp>(op)) {
      SmallVector<InsertedSlice> slices;
      for (auto [source, access] :
           llvm::zip(original.getSlices(), original.getBufferAccesses()))
        slices.push_back(
            {getChunk(source),
             restrictToChunk(getIndexMap(cast<BufferAccessAttr>(access)),
                             original, chunkRowCount)
                 .value()});
      return builder.insertSlices(shape, getScalarType(original), slices);
    }
    auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
      return isa<MemRefType>(operand.getType()) ? operand
                                                : getChunk(operand).value;
    });
    Operation *clonedOp = builder.clone(*op);
    clonedOp->setOperands(operands);
    clonedOp->getResult(0).setType(
        cast<ShapedType>(result.getType())
            .clone(chunkRowCount * getRowWidth(result)));
    return {&builder, clonedOp->getResult(0), shape};
  }

  /// Returns the complete result of `op`: the accumulated sum, or the
  /// concatenation of its chunks.
  Array combineChunks(Operation *op) {
    if (isa<ReduceColumnsOp>(op) ||
        (op != sourceMatmul && isa<MatmulOp>(op) && contractsRows(op)))
      return convert(chunks[op].back(), getScalarType(op->getResult(0)));
    return concat(chunks[op], 0);
  }

  MatmulOp sourceMatmul;
  int64_t rowCount;
  OpWindow window;
  OpSet members;
  /// The members that are transposing views, whose columns are chunked.
  OpSet transposedViews;
  llvm::DenseMap<Operation *, SmallVector<Array>> chunks;
};

/// Returns the rows per chunk for a result of about `maxChunkBytes`, or 0 if
/// `op` is not a matmul that should be chunked.
int64_t chooseChunkRowCount(Operation *op, int64_t maxChunkBytes) {
  // Each chunk reads and writes the f32 weight gradient. With this many rows, a
  // GPU hides that behind the chunk's arithmetic.
  constexpr int64_t kMinRowsForLargeWeight = 2048;
  auto matmulOp = dyn_cast<MatmulOp>(op);
  if (!matmulOp || matmulOp.getBatch() > 1 || matmulOp.getAccumulator())
    return 0;
  // With fewer rows, the f32 weight gradient, which is live from the first
  // chunk, would use the memory that chunking saves.
  if (matmulOp.getM() < 4 * matmulOp.getK())
    return 0;
  int64_t chunkCount =
      llvm::divideCeilSigned(getSizeInBytes(op->getResult(0)), maxChunkBytes);
  int64_t rowCount = llvm::divideCeilSigned(
      matmulOp.getM(), std::min(chunkCount, kMaxChunkCount));
  if (matmulOp.getK() * matmulOp.getN() * 4 >
      std::max(maxChunkBytes, Strategy::Memory().tileBytes))
    rowCount = std::max(rowCount, kMinRowsForLargeWeight);
  if (rowCount > kRowMultiple)
    rowCount = llvm::divideCeilSigned(rowCount, kRowMultiple) * kRowMultiple;
  return rowCount < matmulOp.getM() ? rowCount : 0;
}

struct ChunkLargeMatmulsPass
    : impl::ChunkLargeMatmulsPassBase<ChunkLargeMatmulsPass> {
  void runOnOperation() override {
    Settings settings = Settings::fromModule(getOperation());
    // The positions of communication ops determine what can be chunked, so they
    // would affect the order of summation.
    if (settings.deterministic)
      return;
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (!function.isDeclaration())
        chunkMatmulsInBlock(function.front(), settings);
  }

  static void chunkMatmulsInBlock(Block &block, const Settings &settings) {
    for (Operation *op = &block.front(); op;) {
      int64_t rowCount = chooseChunkRowCount(op, settings.memory.tileBytes);
      op = rowCount > 0 ? RowwiseSubgraph(cast<MatmulOp>(op))
                              .splitIntoChunks(rowCount, settings.getTarget())
                        : op->getNextNode();
    }
    eraseDeadOps(block);
  }
};

} // namespace
} // namespace meshwright
