// dnnl_sgemm is about as fast as oneDNN's matmul primitive (faster on large
// matrices), accepts any strides, and needs no setup for each shape.

#include "runtime/cpu/Gemm.h"

#include "program/MatrixLayout.h"
#include "support/Error.h"
#include "support/Parallel.h"
#include "support/Posix.h"

#include <algorithm>
#include <atomic>
#include <dnnl.h>
#include <format>

namespace meshwright::runtime {
namespace {

auto *getSgemmFunction() {
  static auto *function =
      SharedLibrary("libdnnl.so." + std::to_string(DNNL_VERSION_MAJOR),
                    "matmuls on the CPU need oneDNN; install libdnnl")
          .findSymbol<decltype(dnnl_sgemm)>("dnnl_sgemm");
  return function;
}

[[noreturn]] void throwGemmError(int64_t m, int64_t n, int64_t k) {
  throw RunError(std::format("dnnl_sgemm failed for m = {}, n = {}, k = {}; "
                             "the host may be out of memory",
                             m, n, k));
}

double getMultiplyAddCount(const program::Matmul &call) {
  return static_cast<double>(call.batchSize * call.m * call.n) *
         static_cast<double>(call.k);
}

/// Computes element `batchIndex` of the batch. Returns whether oneDNN
/// succeeded.
bool runSingleGemm(const program::Matmul &call,
                   const ResolvedLaunch &resolvedLaunch, int64_t batchIndex,
                   int threadCount) {
  auto getMatrix = [&](size_t operand, program::MatrixStrides strides) {
    return static_cast<float *>(resolvedLaunch.operandAddresses[operand]) +
           batchIndex * strides.batch;
  };
  float *c = getMatrix(2, call.c);
  if (call.hasBias) {
    const auto *bias =
        static_cast<const float *>(resolvedLaunch.operandAddresses[3]);
    parallelFor(threadCount, call.m, [&](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) {
        float *row = c + i * call.c.row;
        if (call.accumulate)
          std::transform(row, row + call.n, bias, row, std::plus());
        else
          std::copy_n(bias, call.n, row);
      }
    });
  }
  program::MatrixLayout a(call.a, call.k), b(call.b, call.n);
  setOpenMpThreadCount(threadCount);
  return getSgemmFunction()(a.isRowMajor ? 'N' : 'T', b.isRowMajor ? 'N' : 'T',
                            call.m, call.n, call.k, 1, getMatrix(0, call.a),
                            a.leadingDimension, getMatrix(1, call.b),
                            b.leadingDimension,
                            call.hasBias || call.accumulate ? 1 : 0, c,
                            getResultLeadingDimension(call)) == dnnl_success;
}

} // namespace

void loadGemmLibrary() { getSgemmFunction(); }

bool isParallelGemm(const ResolvedLaunch &resolvedLaunch) {
  // For smaller GEMMs, waking the threads takes longer than the computation.
  constexpr double kMinParallelMultiplyAdds = 1 << 18;
  if (const auto *call = resolvedLaunch.getCallAs<program::GroupedMatmul>())
    return static_cast<double>(call->meanRowCount * call->k) *
               static_cast<double>(call->n) >=
           kMinParallelMultiplyAdds;
  const auto *call = resolvedLaunch.getCallAs<program::Matmul>();
  return call && getMultiplyAddCount(*call) >= kMinParallelMultiplyAdds;
}

void blockSignalsInGemmWorkers(int threadCount) {
  parallelFor(threadCount, threadCount, [](int64_t first, int64_t) {
    // The first range belongs to the calling thread.
    if (first > 0)
      blockAsynchronousSignals();
  });
}

void runGemm(const ResolvedLaunch &resolvedLaunch, int threadCount,
             SignalBlocker &signalBlocker) {
  // About a millisecond of computation.
  constexpr double kLongGemmMultiplyAdds = 1 << 26;
  const auto &call = *resolvedLaunch.getCallAs<program::Matmul>();
  if (!isParallelGemm(resolvedLaunch))
    threadCount = 1;
  // Parallelize over the batch if it balances across the threads, and otherwise
  // within each GEMM.
  bool parallelizesBatch = call.batchSize % threadCount == 0 ||
                           call.batchSize >= int64_t{4} * threadCount;
  std::atomic<bool> hasFailed = false;
  signalBlocker.blockSignals();
  parallelFor(parallelizesBatch ? threadCount : 1, call.batchSize,
              [&](int64_t first, int64_t last) {
                for (int64_t batchIndex = first; batchIndex < last;
                     ++batchIndex)
                  if (!runSingleGemm(call, resolvedLaunch, batchIndex,
                                     parallelizesBatch ? 1 : threadCount))
                    hasFailed = true;
              });
  // After a long GEMM, deliver pending signals: the system calls are
  // negligible.
  if (getMultiplyAddCount(call) >= kLongGemmMultiplyAdds)
    signalBlocker.unblockSignals();
  if (hasFailed)
    throwGemmError(call.m, call.n, call.k);
}

void runGroupedGemm(const ResolvedLaunch &resolvedLaunch, int threadCount,
                    SignalBlocker &signalBlocker) {
  using Kind = program::GroupedMatmul::Kind;
  const auto &call = *resolvedLaunch.getCallAs<program::GroupedMatmul>();
  auto getOperand = [&](size_t index) {
    return static_cast<float *>(resolvedLaunch.operandAddresses[index]);
  };
  const auto *ends =
      static_cast<const int32_t *>(resolvedLaunch.operandAddresses[2]);
  auto [k, n] = std::pair(call.k, call.n);
  signalBlocker.blockSignals();
  setOpenMpThreadCount(isParallelGemm(resolvedLaunch) ? threadCount : 1);
  for (int64_t group = 0, begin = 0; group < call.groupCount; ++group) {
    int64_t rowCount =
        std::clamp<int64_t>(ends[group], begin, call.rowCount) - begin;
    const float *a = getOperand(0) + begin * k;
    dnnl_status_t status = dnnl_success;
    if (call.kind == Kind::Contraction) {
      float *c = getOperand(3) + group * k * n;
      if (rowCount == 0)
        std::fill_n(c, k * n, 0);
      else
        status = getSgemmFunction()('T', 'N', k, n, rowCount, 1, a, k,
                                    getOperand(1) + begin * n, n, 0, c, n);
    } else if (rowCount > 0) {
      bool isTransposed = call.kind == Kind::RowsByTransposed;
      status = getSgemmFunction()('N', isTransposed ? 'T' : 'N', rowCount, n, k,
                                  1, a, k, getOperand(1) + group * k * n,
                                  isTransposed ? k : n, 0,
                                  getOperand(3) + begin * n, n);
    }
    if (status != dnnl_success)
      throwGemmError(rowCount, n, k);
    begin += rowCount;
  }
  signalBlocker.unblockSignals();
}

} // namespace meshwright::runtime
