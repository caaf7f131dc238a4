#include "runtime/cuda/Memsets.h"

#include <vector>

namespace meshwright::runtime::cuda {
namespace {

constexpr std::string_view kOperation = "rewriting a graph's memsets";
constexpr size_t kMaxMemsetBytes = 64 << 10;
constexpr unsigned kBlockSize = 256;

constexpr const char *kZeroKernelPtx = R"(
.version 7.0
.target sm_80
.address_size 64
.visible .entry zero(.param .u64 start, .param .u32 count) {
  .reg .b32 block, size, index, limit;
  .reg .b64 base, offset;
  .reg .pred inside;
  ld.param.u64 base, [start];
  ld.param.u32 limit, [count];
  mov.u32 block, %ctaid.x;
  mov.u32 size, %ntid.x;
  mov.u32 index, %tid.x;
  mad.lo.u32 index, block, size, index;
  setp.lt.u32 inside, index, limit;
  cvt.u64.u32 offset, index;
  add.u64 base, base, offset;
  @inside st.u8 [base], 0;
  ret;
})";

/// A library, unlike a module, outlives any one context.
CUkernel getZeroKernel() {
  static CUkernel kernel = [] {
    CUlibrary library = nullptr;
    check(cuLibraryLoadData(&library, kZeroKernelPtx, nullptr, nullptr, 0,
                            nullptr, nullptr, 0),
          kOperation);
    CUkernel function = nullptr;
    check(cuLibraryGetKernel(&function, library, "zero"), kOperation);
    return function;
  }();
  return kernel;
}

std::vector<CUgraphNode> getNeighbors(CUgraphNode node, auto query) {
  size_t count = 0;
  check(query(node, nullptr, nullptr, &count), kOperation);
  std::vector<CUgraphNode> nodes(count);
  if (count > 0)
    check(query(node, nodes.data(), nullptr, &count), kOperation);
  return nodes;
}

void replaceMemset(CUgraph graph, CUgraphNode memset, CUdeviceptr start,
                   unsigned bytes, const OnReplaced &onReplaced) {
  std::array<void *, 2> arguments{&start, &bytes};
  CUDA_KERNEL_NODE_PARAMS kernelParameters{
      .gridDimX = (bytes + kBlockSize - 1) / kBlockSize,
      .gridDimY = 1,
      .gridDimZ = 1,
      .blockDimX = kBlockSize,
      .blockDimY = 1,
      .blockDimZ = 1,
      .kernelParams = arguments.data(),
      .kern = getZeroKernel()};
  std::vector<CUgraphNode> predecessors =
      getNeighbors(memset, cuGraphNodeGetDependencies);
  CUgraphNode kernel = nullptr;
  check(cuGraphAddKernelNode(&kernel, graph, predecessors.data(),
                             predecessors.size(), &kernelParameters),
        kOperation);
  CUkernelNodeAttrValue highPriority{};
  check(cuCtxGetStreamPriorityRange(nullptr, &highPriority.priority),
        kOperation);
  check(cuGraphKernelNodeSetAttribute(kernel, CU_LAUNCH_ATTRIBUTE_PRIORITY,
                                      &highPriority),
        kOperation);
  for (CUgraphNode successor :
       getNeighbors(memset, cuGraphNodeGetDependentNodes))
    check(cuGraphAddDependencies(graph, &kernel, &successor, nullptr, 1),
          kOperation);
  if (onReplaced)
    onReplaced(memset, kernel);
  check(cuGraphDestroyNode(memset), kOperation);
}

} // namespace

void replaceSmallMemsets(CUgraph graph, const OnReplaced &onReplaced) {
  size_t count = 0;
  check(cuGraphGetNodes(graph, nullptr, &count), kOperation);
  std::vector<CUgraphNode> nodes(count);
  if (count > 0)
    check(cuGraphGetNodes(graph, nodes.data(), &count), kOperation);
  for (CUgraphNode node : nodes) {
    CUgraphNodeType type{};
    check(cuGraphNodeGetType(node, &type), kOperation);
    if (type != CU_GRAPH_NODE_TYPE_MEMSET)
      continue;
    CUDA_MEMSET_NODE_PARAMS memsetParameters{};
    check(cuGraphMemsetNodeGetParams(node, &memsetParameters), kOperation);
    size_t bytes = memsetParameters.width * memsetParameters.elementSize;
    if (memsetParameters.value == 0 && memsetParameters.height == 1 &&
        bytes <= kMaxMemsetBytes)
      replaceMemset(graph, node, memsetParameters.dst, bytes, onReplaced);
  }
}

} // namespace meshwright::runtime::cuda
