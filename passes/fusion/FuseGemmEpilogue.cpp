// `--fuse-gemm-epilogue` pairs a large half-precision GEMM with the
// element-wise kernel that first reads its result, so that a Hopper GPU can
// apply that kernel to each output tile before the tile is stored:
//
//   exec.fused_gemm {
//     exec.launch reads(%a, %b) writes(%c) { exec.matmul }
//     exec.launch @kernel_0_fused reads(%a, %b, %c) writes(%y)
//   }
//
// The GEMM sinks to just before its epilogue. The epilogue's launch also lists
// the GEMM's operands, and writes `%c` if other launches use it. Both launches
// remain valid separately, so buffers are planned for either form and the
// runtime selects the faster one.

#include "dialects/exec/Exec.h"
#include "passes/Passes.h"
#include "passes/strategy/Settings.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include <bit>

using namespace mlir;
using namespace meshwright::exec;

namespace meshwright {
#define GEN_PASS_DEF_FUSEGEMMEPILOGUEPASS
#include "passes/Passes.h.inc"

namespace {

/// With a smaller result, no SM gets a second 128 x 256 tile, so the epilogue
/// would not overlap with a main loop.
constexpr int64_t kMinGemmResultElements =
    128 * 256 *
    std::bit_floor<uint64_t>(
        getGpuTarget(program::GpuArchitecture::Sm90).smCount);
/// The alignment that TMA requires, in half-precision elements: 16 bytes.
constexpr int64_t kTmaAlignment = 8;
/// A gated activation reads the two halves of each result row.
constexpr size_t kMaxColumnBlocks = 2;

/// TMA does not read the scales, which are scalars.
bool isAligned(BufferAccessAttr access) {
  return getIndexMap(access).size() == 1 ||
         getStartOffset(access).getCommonDivisor() % kTmaAlignment == 0;
}

Value getMatmulResult(LaunchOp gemm) { return gemm.getOperands().back(); }
BufferAccessAttr getResultAccess(LaunchOp gemm) {
  return gemm.getBufferAccess(gemm.getNumOperands() - 1);
}

/// Returns whether the fused kernel supports the shape, types and layouts of
/// `gemm`, and the result is large enough to benefit.
bool isFusibleGemm(LaunchOp gemm) {
  auto matmulOp = cast<MatmulOp>(gemm.getLibraryCall());
  Type type = getScalarType(gemm.getOperand(0)),
       resultType = getScalarType(getMatmulResult(gemm));
  program::MatrixStrides lhsStrides =
                             matmulOp.getLaunchStrides(MatmulOp::Matrix::A),
                         rhsStrides =
                             matmulOp.getLaunchStrides(MatmulOp::Matrix::B);
  return matmulOp.getBatch() == 1 && !matmulOp.getAccumulator() &&
         isHalf(resultType) &&
         (isFp8(type) ? matmulOp.allowsFastAccumulation()
                      : type == resultType) &&
         matmulOp.getM() * matmulOp.getN() >= kMinGemmResultElements &&
         std::max({matmulOp.getM(), matmulOp.getN(), matmulOp.getK()}) <=
             INT32_MAX / 2 &&
         lhsStrides.column == 1 &&
         std::gcd(lhsStrides.row, std::max(rhsStrides.row, rhsStrides.column)) %
                 kTmaAlignment ==
             0 &&
         getIndexMap(getResultAccess(gemm)).isContiguous() &&
         llvm::all_of(gemm.getBufferAccesses().getAsRange<BufferAccessAttr>(),
                      isAligned);
}

/// Returns whether `kernel` can run independently on each tile of a `rowCount`
/// by `columnCount` matrix. Gathers are excluded because the autotuner times
/// the kernel on synthetic data, which holds no valid indices.
bool canRunOnTiles(KernelOp kernel, int64_t rowCount, int64_t columnCount) {
  return kernel.getRows() * kernel.getColumns() ==
             static_cast<uint64_t>(rowCount * columnCount) &&
         llvm::all_of(kernel.getRegion().front(), [&](Operation &op) {
           if (auto reduction = dyn_cast<StoreColumnReductionOp>(op))
             return reduction.getSource().getType().isF32() &&
                    std::cmp_equal(kernel.getColumns(), columnCount) &&
                    std::cmp_greater_equal(
                        reduction.getGroups() * kWarpgroupTileRows, rowCount);
           auto load = dyn_cast<LoadOp>(op);
           return !isa<RowReduceOp, ScatterAddOp>(op) &&
                  !(load && load.getRow());
         });
}

/// Returns the indices of the operands of `epilogue` that read equal column
/// blocks of the result of `gemm`, from left to right. Returns an empty list if
/// `epilogue` reads the result in any other way.
SmallVector<int32_t> findColumnBlockOperands(LaunchOp gemm, LaunchOp epilogue,
                                             KernelOp kernel) {
  auto matmulOp = cast<MatmulOp>(gemm.getLibraryCall());
  int64_t blockCount =
      llvm::count(epilogue.getOperands(), getMatmulResult(gemm));
  if (std::cmp_greater(blockCount, kMaxColumnBlocks) ||
      matmulOp.getN() % (blockCount * kTmaAlignment) != 0)
    return {};
  int64_t blockWidth = matmulOp.getN() / blockCount;
  if (!canRunOnTiles(kernel, matmulOp.getM(), blockWidth))
    return {};
  SmallVector<int32_t> blockOperands;
  BufferAccessAttr resultAccess = getResultAccess(gemm);
  for (int64_t blockIndex : llvm::seq(blockCount)) {
    StridedIndexMap blockIndexMap = StridedIndexMap::getStrided(
        {matmulOp.getM(), blockWidth}, {matmulOp.getN(), 1},
        getIndexMap(resultAccess).offset + blockIndex * blockWidth);
    for (auto [pointer, buffer] : llvm::enumerate(epilogue.getRead()))
      if (BufferAccessAttr access = epilogue.getBufferAccess(pointer);
          buffer == getMatmulResult(gemm) &&
          getIndexMap(access) == blockIndexMap &&
          access.getShift() == resultAccess.getShift())
        blockOperands.push_back(static_cast<int32_t>(pointer));
  }
  return std::ssize(blockOperands) == blockCount ? blockOperands
                                                 : SmallVector<int32_t>();
}

bool overwritesGemmInputs(LaunchOp launch, LaunchOp gemm) {
  return llvm::any_of(
      launch.getOperands().drop_front(launch.getRead().size()),
      [&](Value buffer) { return llvm::is_contained(gemm.getRead(), buffer); });
}

/// Returns the next launch that accesses the result of `gemm`, or null if
/// `gemm` cannot sink that far. It may sink past one other matmul, since the
/// two gradient GEMMs of a layer occur in either order.
LaunchOp findFirstResultUser(LaunchOp gemm) {
  bool hasSkippedMatmul = false;
  for (Operation *op = gemm->getNextNode(); op; op = op->getNextNode()) {
    auto launch = dyn_cast<LaunchOp>(op);
    if (!launch || overwritesGemmInputs(launch, gemm) ||
        (isMatmulLike(launch.getLibraryCall()) &&
         std::exchange(hasSkippedMatmul, true)))
      break;
    if (llvm::is_contained(launch.getOperands(), getMatmulResult(gemm)))
      return launch;
  }
  return nullptr;
}

class GemmEpilogueFuser {
public:
  explicit GemmEpilogueFuser(ModuleOp module)
      : symbols(module), builder(module) {}

  /// Pairs `gemm` with the first user of its result, if that is a supported
  /// epilogue.
  void tryFuseEpilogue(LaunchOp gemm) {
    LaunchOp epilogue =
        isFusibleGemm(gemm) ? findFirstResultUser(gemm) : nullptr;
    if (!epilogue || epilogue.getStream() != Stream::Compute ||
        !epilogue.getKernel())
      return;
    auto kernel = symbols.lookup<KernelOp>(epilogue.getKernelAttr().getAttr());
    SmallVector<int32_t> blockOperands =
        findColumnBlockOperands(gemm, epilogue, kernel);
    if (blockOperands.empty() || kernel.getFusedGemm())
      return;
    FusedGemmAttr fusedGemm = buildFusedGemmAttr(gemm, epilogue, blockOperands);
    epilogue.setKernelAttr(
        FlatSymbolRefAttr::get(getOrCreateFusedKernel(kernel, fusedGemm)));
    addGemmOperands(epilogue, gemm, fusedGemm.getStoresOutput());
    gemm->moveBefore(epilogue);
    epilogues.push_back(epilogue);
  }

  /// Moves each pair of launches into an `exec.fused_gemm`.
  void createFusedGemmOps() {
    for (LaunchOp epilogue : epilogues) {
      Operation *gemm = epilogue->getPrevNode();
      builder.setInsertionPoint(gemm);
      Block &body = FusedGemmOp::create(builder, gemm->getLoc())
                        .getRegion()
                        .emplaceBlock();
      gemm->moveBefore(&body, body.end());
      epilogue->moveAfter(gemm);
    }
  }

private:
  FusedGemmAttr buildFusedGemmAttr(LaunchOp gemm, LaunchOp epilogue,
                                   SmallVector<int32_t> blockOperands) {
    auto matmulOp = cast<MatmulOp>(gemm.getLibraryCall());
    for (int32_t &pointer : blockOperands)
      pointer += static_cast<int32_t>(gemm.getRead().size());
    bool storesGemmOutput =
        llvm::any_of(getMatmulResult(gemm).getUsers(), [&](Operation *op) {
          return op != gemm && op != epilogue;
        });
    auto getFp8Type = [](Value operand) {
      return isFp8(getScalarType(operand)) ? getScalarType(operand) : Type();
    };
    return builder.getAttr<FusedGemmAttr>(
        matmulOp.getM(), matmulOp.getN(), matmulOp.getK(),
        matmulOp.getLaunchStrides(MatmulOp::Matrix::B).column != 1,
        matmulOp.getBias() != nullptr, storesGemmOutput,
        builder.getDenseI32ArrayAttr(blockOperands),
        getFp8Type(matmulOp.getA()), getFp8Type(matmulOp.getB()));
  }

  /// Returns a copy of `kernel` with `fusedGemm` attached, and with additional
  /// pointers for the GEMM's operands and stored result.
  KernelOp getOrCreateFusedKernel(KernelOp kernel, FusedGemmAttr fusedGemm) {
    KernelOp &fusedKernel = fusedKernels[{kernel, fusedGemm}];
    if (fusedKernel)
      return fusedKernel;
    fusedKernel = kernel.clone();
    fusedKernel.setSymName((kernel.getSymName() + "_fused").str());
    fusedKernel.setFusedGemmAttr(fusedGemm);
    symbols.insert(fusedKernel);
    int32_t gemmInputCount =
        2 + fusedGemm.getBias() + (fusedGemm.getAType() ? 2 : 0);
    for (Operation &op : fusedKernel.getRegion().front())
      if (auto pointer = op.getAttrOfType<IntegerAttr>("pointer"))
        op.setAttr("pointer", builder.getI32IntegerAttr(
                                  static_cast<int32_t>(pointer.getInt()) +
                                  gemmInputCount));
    SmallVector<int32_t> alignments(kernel.getAlignments());
    alignments.insert(alignments.begin() + kernel.getOperandCount(),
                      fusedGemm.getStoresOutput(), kTmaAlignment);
    alignments.insert(alignments.begin(), gemmInputCount, kTmaAlignment);
    fusedKernel.setAlignments(alignments);
    fusedKernel.setOperandCount(kernel.getOperandCount() + gemmInputCount +
                                fusedGemm.getStoresOutput());
    return fusedKernel;
  }

  /// Prepends the operands of `gemm` to those of `epilogue`, and appends its
  /// result if `storesGemmOutput`.
  void addGemmOperands(LaunchOp epilogue, LaunchOp gemm,
                       bool storesGemmOutput) {
    auto gemmInputCount = static_cast<int32_t>(gemm.getRead().size());
    // An output must not overwrite an operand of `gemm`, which other tiles
    // still read, or its stored result.
    auto canOverwriteBuffer = [&](Value buffer) {
      return !llvm::is_contained(gemm.getRead(), buffer) &&
             !(storesGemmOutput && buffer == getMatmulResult(gemm));
    };
    SmallVector<int32_t> reusable;
    for (ArrayRef pairs = epilogue.getReusable(); !pairs.empty();
         pairs = pairs.drop_front(2))
      if (canOverwriteBuffer(epilogue.getOperand(pairs[1])))
        reusable.append({pairs[0] + gemmInputCount, pairs[1] + gemmInputCount});
    epilogue.setReusable(reusable);

    SmallVector<Attribute> accesses(
        gemm.getBufferAccesses().getValue().drop_back());
    llvm::append_range(accesses, epilogue.getBufferAccesses());
    SmallVector<Value> readBuffers(gemm.getRead());
    llvm::append_range(readBuffers, epilogue.getRead());
    epilogue.getReadMutable().assign(readBuffers);
    if (storesGemmOutput) {
      accesses.push_back(getResultAccess(gemm));
      epilogue.getWrittenMutable().append(getMatmulResult(gemm));
    }
    epilogue.setBufferAccessesAttr(builder.getArrayAttr(accesses));
  }

  SmallVector<LaunchOp> epilogues;
  SymbolTable symbols;
  OpBuilder builder;
  llvm::DenseMap<std::pair<Operation *, Attribute>, KernelOp> fusedKernels;
};

struct FuseGemmEpiloguePass
    : impl::FuseGemmEpiloguePassBase<FuseGemmEpiloguePass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    // The fused kernel has a different summation order, and timing decides
    // whether it runs.
    Target target = Settings::fromModule(module).getTarget();
    if (!target.supportsFusedGemm() || target.deterministic)
      return;
    GemmEpilogueFuser fuser(module);
    llvm::DenseSet<Attribute> launchedKernels;
    for (auto function : llvm::to_vector(module.getOps<func::FuncOp>()))
      for (auto fragment : function.getOps<FragmentOp>()) {
        for (LaunchOp launch : llvm::to_vector(fragment.getOps<LaunchOp>()))
          if (isa_and_present<MatmulOp>(launch.getLibraryCall()))
            fuser.tryFuseEpilogue(launch);
        for (LaunchOp launch : fragment.getLaunches())
          if (launch.getKernel())
            launchedKernels.insert(launch.getKernelAttr());
      }
    fuser.createFusedGemmOps();
    for (KernelOp kernel :
         llvm::make_early_inc_range(module.getOps<KernelOp>()))
      if (!launchedKernels.contains(FlatSymbolRefAttr::get(kernel)))
        kernel.erase();
  }
};

} // namespace
} // namespace meshwright
