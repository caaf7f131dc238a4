// Replaces the small memset nodes of a CUDA graph with kernel nodes.

#ifndef MESHWRIGHT_RUNTIME_CUDA_MEMSETS_H
#define MESHWRIGHT_RUNTIME_CUDA_MEMSETS_H

#include "runtime/cuda/Driver.h"

namespace meshwright::runtime::cuda {

/// cuBLASLt and cuDNN clear a counter before many of their kernels. A memset
/// node, which uses the copy engine, stalls a graph for about 10 microseconds;
/// a kernel node takes about 1.
void replaceSmallMemsets(CUgraph graph, const OnReplaced &onReplaced);

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_MEMSETS_H
