// Runs GEMMs on the CPU with oneDNN.
//
// For large k, oneDNN's kernels point the stack pointer at a heap buffer, so a
// signal handler's frame would overwrite the heap below that buffer. Every
// thread that runs a GEMM must therefore block signals. An alternate signal
// stack is not enough: handlers installed without SA_ONSTACK ignore it.

#ifndef MESHWRIGHT_RUNTIME_CPU_GEMM_H
#define MESHWRIGHT_RUNTIME_CPU_GEMM_H

#include "runtime/core/Backend.h"
#include "runtime/cpu/SignalBlocker.h"

namespace meshwright::runtime {

/// Loads oneDNN, or throws an `InputError`.
void loadGemmLibrary();

/// Runs `resolvedLaunch`, which must be a `Matmul`. Blocks signals through
/// `signalBlocker` and may leave them blocked, so that consecutive small GEMMs
/// share one system call.
void runGemm(const ResolvedLaunch &resolvedLaunch, int threadCount,
             SignalBlocker &signalBlocker);

/// Like `runGemm`, for a `GroupedMatmul`.
void runGroupedGemm(const ResolvedLaunch &resolvedLaunch, int threadCount,
                    SignalBlocker &signalBlocker);

/// Returns whether `resolvedLaunch` is a GEMM that uses workers.
bool isParallelGemm(const ResolvedLaunch &resolvedLaunch);

/// Blocks signals in the OpenMP worker threads. Call it before each sequence of
/// parallel GEMMs, because other users of libgomp may have replaced the
/// threads.
void blockSignalsInGemmWorkers(int threadCount);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_CPU_GEMM_H
