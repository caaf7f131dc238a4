// Runs attention with cuDNN's SDPA graphs, building one plan per distinct
// problem.

#include "runtime/cuda/attention/AttentionDispatcher.h"

#include "support/Format.h"

#include <cudnn_frontend.h>
#include <future>

namespace meshwright::runtime::cuda {
namespace {

namespace fe = cudnn_frontend;
using program::Attention;
using Graph = fe::graph::Graph;
using TensorAttributes = fe::graph::Tensor_attributes;

using program::AttentionOperand;
using enum AttentionOperand;

/// The UID of an operand in a graph is its index plus one.
constexpr int64_t kQueryLengthsId = 100, kKeyLengthsId = 101;

/// A backward pass whose lengths are not multiples of 128 needs a padding mask,
/// even if nothing is padded. The front end would add one itself, but it
/// uploads the lengths from a temporary that is freed before a CUDA graph
/// replays the copy.
bool needsSequenceLengths(const Attention &call) {
  return call.isBackward &&
         (call.queryLength % 128 != 0 || call.keyLength % 128 != 0);
}

Memory uploadLengths(int64_t batch, int64_t length) {
  Memory lengths(program::MemorySpace::Device, batch * 4,
                 "cuDNN's sequence lengths");
  OwnedStream stream = makeStream();
  cuda::check(cuMemsetD32Async(getDeviceAddress(lengths.data()), length, batch,
                               stream.get()),
              "uploading the sequence lengths for cuDNN");
  cuda::check(cuStreamSynchronize(stream.get()),
              "uploading the sequence lengths for cuDNN");
  return lengths;
}

std::string getCacheKey(const Attention &call) {
  std::string key = std::format(
      "{}{} {} {} scale {:a} strides", call.isCausal ? "causal " : "",
      call.isBackward ? "backward" : "forward", getTypeName(call.type),
      std::array{call.batchSize, call.headCount, call.kvHeadCount,
                 call.queryLength, call.keyLength, call.headDim},
      call.scale);
  for (program::AttentionStrides strides : call.strides)
    key += std::format(
        " {}", std::array{strides.batch, strides.head, strides.position});
  return key;
}

void check(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw RunError(std::format("a cuDNN call for attention failed: {}",
                               cudnnGetErrorString(status)));
}

void check(fe::error_t status, const Attention &call) {
  if (status.is_bad())
    throw RunError(std::format("cuDNN cannot run attention ({}): {}",
                               getCacheKey(call), status.get_message()));
}

TensorAttributes &describeTensor(TensorAttributes &tensor,
                                 const Attention &call,
                                 AttentionOperand operand) {
  size_t index = call.getOperandIndex(operand);
  tensor.set_uid(static_cast<int64_t>(index) + 1);
  if (operand == LogSumExp)
    return tensor.set_data_type(fe::DataType_t::FLOAT)
        .set_dim({call.batchSize, call.headCount, call.queryLength, 1})
        .set_stride(
            {call.headCount * call.queryLength, call.queryLength, 1, 1});
  bool isKeyOrValue = hasKeyShape(operand);
  program::AttentionStrides strides = call.strides[index];
  return tensor
      .set_dim({call.batchSize,
                isKeyOrValue ? call.kvHeadCount : call.headCount,
                isKeyOrValue ? call.keyLength : call.queryLength, call.headDim})
      .set_stride({strides.batch, strides.head, strides.position, 1});
}

void addAttention(Graph &graph, const Attention &call, bool deterministic) {
  graph
      .set_io_data_type(
          selectByType(call, fe::DataType_t::BFLOAT16, fe::DataType_t::HALF))
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  auto addInput = [&](AttentionOperand operand) {
    TensorAttributes tensor;
    return graph.tensor(describeTensor(tensor, call, operand));
  };
  auto markOutput = [&](const std::shared_ptr<TensorAttributes> &tensor,
                        AttentionOperand operand) {
    describeTensor(*tensor, call, operand).set_output(true);
  };

  if (call.isBackward) {
    auto attributes = fe::graph::SDPA_backward_attributes()
                          .set_attn_scale(call.scale)
                          .set_causal_mask(call.isCausal)
                          .set_deterministic_algorithm(deterministic);
    auto addLengths = [&](int64_t id) {
      return graph.tensor(TensorAttributes()
                              .set_uid(id)
                              .set_data_type(fe::DataType_t::INT32)
                              .set_dim({call.batchSize, 1, 1, 1})
                              .set_stride({1, 1, 1, 1}));
    };
    if (needsSequenceLengths(call))
      attributes.set_padding_mask(true)
          .set_seq_len_q(addLengths(kQueryLengthsId))
          .set_seq_len_kv(addLengths(kKeyLengthsId));
    auto [dQ, dK, dV] = graph.sdpa_backward(
        addInput(Query), addInput(Key), addInput(Value), addInput(Output),
        addInput(OutputGradient), addInput(LogSumExp), attributes);
    markOutput(dQ, QueryGradient);
    markOutput(dK, KeyGradient);
    markOutput(dV, ValueGradient);
    return;
  }
  auto attributes = fe::graph::SDPA_attributes()
                        .set_generate_stats(true)
                        .set_attn_scale(call.scale)
                        .set_causal_mask(call.isCausal);
  auto [out, stats] =
      graph.sdpa(addInput(Query), addInput(Key), addInput(Value), attributes);
  markOutput(out, Output);
  markOutput(stats, LogSumExp);
}

struct SdpaPlan {
  void build(const Attention &call, bool deterministic) {
    check(cudnnCreate(std::out_ptr(handle)));
    addAttention(graph, call, deterministic);
    if (fe::error_t status = graph.build(handle.get(), {fe::HeurMode_t::A});
        status.is_bad())
      throw RunError(
          std::format("cuDNN {} cannot run {}attention ({}): {}",
                      formatVersion(static_cast<int>(cudnnGetVersion())),
                      deterministic && call.isBackward ? "deterministic " : "",
                      getCacheKey(call), status.get_message()));
    if (needsSequenceLengths(call)) {
      queryLengths = uploadLengths(call.batchSize, call.queryLength);
      keyLengths = uploadLengths(call.batchSize, call.keyLength);
    }
  }

  /// Each plan has a handle, since plans are built concurrently and handles are
  /// not thread-safe.
  Owned<cudnnHandle_t, cudnnDestroy> handle;
  Graph graph;
  Memory queryLengths, keyLengths;
};

class CudnnAttention final : public AttentionKernels {
public:
  CudnnAttention(Calls calls, const Gpu &gpu, bool deterministic) {
    if (calls.empty())
      return;
    checkCudnnVersion(
        static_cast<int>(cudnnGetVersion()), gpu.getComputeCapabilityMajor(),
        deterministic && std::ranges::any_of(calls, &Attention::isBackward));
    // cuDNN compiles each plan, which takes about a second.
    std::vector<std::future<void>> builds;
    for (const Attention *call : calls)
      if (auto [entry, isNew] = plans.try_emplace(getCacheKey(*call)); isNew)
        builds.push_back(std::async(std::launch::async, [&, call, entry] {
          gpu.makeCurrent();
          entry->second.build(*call, deterministic);
        }));
    for (std::future<void> &build : builds)
      build.get();
  }

  int64_t getWorkspaceBytes(const Attention &call) const override {
    int64_t bytes = 0;
    check(plans.at(getCacheKey(call)).graph.get_workspace_size(bytes), call);
    return bytes;
  }

  void launch(const ResolvedLaunch &action,
              LaunchContext context) const override {
    const Attention &call = *action.getCallAs<Attention>();
    std::unordered_map<int64_t, void *> pointers;
    for (int64_t operand = 0; operand < std::ssize(action.operandAddresses);
         ++operand)
      pointers[operand + 1] = action.operandAddresses[operand];
    const SdpaPlan &plan = plans.at(getCacheKey(call));
    if (needsSequenceLengths(call)) {
      pointers[kQueryLengthsId] = plan.queryLengths.data();
      pointers[kKeyLengthsId] = plan.keyLengths.data();
    }
    check(cudnnSetStream(plan.handle.get(), context.stream));
    check(plan.graph.execute(plan.handle.get(), pointers,
                             context.workspace.data()),
          call);
  }

private:
  std::map<std::string, SdpaPlan> plans;
};

} // namespace

std::unique_ptr<AttentionKernels>
makeCudnnAttention(AttentionKernels::Calls calls, const Gpu &gpu,
                   bool deterministic) {
  return std::make_unique<CudnnAttention>(calls, gpu, deterministic);
}

} // namespace meshwright::runtime::cuda
