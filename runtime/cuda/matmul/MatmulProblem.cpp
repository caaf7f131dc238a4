#include "runtime/cuda/matmul/MatmulProblem.h"

#include "program/MatrixLayout.h"
#include "runtime/core/Elements.h"
#include "support/Format.h"

using namespace meshwright::program;

namespace meshwright::runtime::cuda {
namespace {

constexpr std::string_view kOperation = "creating a matmul's descriptors";

cudaDataType_t getCudaDataType(ElementType type) {
  switch (type) {
  case ElementType::F32:
    return CUDA_R_32F;
  case ElementType::BF16:
    return CUDA_R_16BF;
  case ElementType::F16:
    return CUDA_R_16F;
  case ElementType::F8E4M3:
    return CUDA_R_8F_E4M3;
  case ElementType::F8E5M2:
    return CUDA_R_8F_E5M2;
  case ElementType::I64:
  case ElementType::I32:
  case ElementType::Bool:
    break;
  }
  throw RunError(std::format(
      "a matmul has element type {}; expected a floating-point type",
      getTypeName(type)));
}

/// Returns the byte alignment of all matrices of `operand`, capped at the 256
/// that cuBLASLt distinguishes.
uint32_t getAlignment(const ResolvedLaunch &action, size_t operand) {
  const Matmul &call = *action.getCallAs<Matmul>();
  std::array<int64_t, 4> strides{call.a.batch, call.b.batch, call.c.batch, 0};
  uint64_t batchStrideBytes =
      call.batchSize == 1
          ? 0
          : strides[operand] *
                getElementByteWidth(operand < 2 ? call.aType : call.resultType);
  return 1U << std::countr_zero(
             getDeviceAddress(action.operandAddresses[operand]) |
             batchStrideBytes | 256);
}

} // namespace

void check(cublasStatus_t status, std::string_view operation) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw RunError(std::format("cuBLASLt error while {}: {}", operation,
                               cublasLtGetStatusString(status)));
}

std::string MatmulProblem::getCacheKey(const ResolvedLaunch &action) {
  const Matmul &call = *action.getCallAs<Matmul>();
  std::string key = std::format(
      "{} x {} {} by {} to {}{}{}{}{} strides", call.batchSize,
      std::array{call.m, call.n, call.k}, getTypeName(call.aType),
      getTypeName(call.bType), getTypeName(call.resultType),
      call.hasBias ? " bias" : "", call.accumulate ? " accumulate" : "",
      call.allowTf32 ? " tf32" : "", call.allowFastAccumulation ? " fast" : "");
  for (MatrixStrides strides : {call.a, call.b, call.c})
    key += std::format(" {}",
                       std::array{strides.batch, strides.row, strides.column});
  key += " alignments";
  for (size_t i = 0; i < 3U + call.hasBias; ++i)
    key += std::format(" {}", getAlignment(action, i));
  return key;
}

/// A row-major matrix is the column-major one with its extents swapped.
MatmulProblem::Layout
MatmulProblem::makeLayout(ElementType type, MatrixLayout layout, int64_t rows,
                          int64_t columns, int64_t batch, int64_t batchStride) {
  if (layout.isRowMajor)
    std::swap(rows, columns);
  Layout descriptor;
  check(cublasLtMatrixLayoutCreate(std::out_ptr(descriptor),
                                   getCudaDataType(type), rows, columns,
                                   layout.leadingDimension),
        kOperation);
  auto setLayoutAttribute = [&](cublasLtMatrixLayoutAttribute_t attribute,
                                auto value) {
    check(cublasLtMatrixLayoutSetAttribute(descriptor.get(), attribute, &value,
                                           sizeof value),
          kOperation);
  };
  if (batch > 1) {
    setLayoutAttribute(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                       static_cast<int32_t>(batch));
    setLayoutAttribute(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                       batchStride);
  }
  return descriptor;
}

void MatmulProblem::setAttribute(cublasLtMatmulDescAttributes_t attribute,
                                 const auto &value) const {
  check(cublasLtMatmulDescSetAttribute(matmulDescriptor.get(), attribute,
                                       static_cast<const void *>(&value),
                                       sizeof value),
        kOperation);
}

MatmulProblem::MatmulProblem(cublasLtHandle_t handle,
                             const ResolvedLaunch &example, bool deterministic)
    : handle(handle), exampleAction(example) {
  const Matmul &call = *example.getCallAs<Matmul>();
  bool tf32 = call.allowTf32 && call.aType == ElementType::F32;

  check(cublasLtMatmulDescCreate(std::out_ptr(matmulDescriptor),
                                 tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                      : CUBLAS_COMPUTE_32F,
                                 CUDA_R_32F),
        kOperation);

  MatrixLayout aLayout(call.a, call.k), bLayout(call.b, call.n);
  MatrixLayout cLayout({0, getResultLeadingDimension(call), 1}, call.n);
  a = makeLayout(call.aType, aLayout, call.m, call.k, call.batchSize,
                 call.a.batch);
  b = makeLayout(call.bType, bLayout, call.k, call.n, call.batchSize,
                 call.b.batch);
  c = makeLayout(call.resultType, cLayout, call.m, call.n, call.batchSize,
                 call.c.batch);
  setAttribute(CUBLASLT_MATMUL_DESC_TRANSA,
               bLayout.isRowMajor ? CUBLAS_OP_N : CUBLAS_OP_T);
  setAttribute(CUBLASLT_MATMUL_DESC_TRANSB,
               aLayout.isRowMajor ? CUBLAS_OP_N : CUBLAS_OP_T);
  if (call.hasBias)
    setAttribute(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  if (isFp8(call.aType))
    setAttribute(CUBLASLT_MATMUL_DESC_FAST_ACCUM,
                 static_cast<int8_t>(call.allowFastAccumulation));
  setOperandPointers(example);
  findAlgorithms(deterministic);
}

void MatmulProblem::setOperandPointers(const ResolvedLaunch &action) const {
  const Matmul &call = *action.getCallAs<Matmul>();
  if (call.hasBias)
    setAttribute(CUBLASLT_MATMUL_DESC_BIAS_POINTER, action.operandAddresses[3]);
  if (!isFp8(call.aType))
    return;
  setAttribute(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
               action.operandAddresses[call.getOperandCount() - 2]);
  setAttribute(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
               action.operandAddresses[call.getOperandCount() - 1]);
}

void MatmulProblem::findAlgorithms(bool deterministic) {
  constexpr int kMaxCandidateCount = 16;
  Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference;
  check(cublasLtMatmulPreferenceCreate(std::out_ptr(preference)), kOperation);
  auto setPreference = [&](cublasLtMatmulPreferenceAttributes_t attribute,
                           auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(preference.get(), attribute,
                                               &value, sizeof value),
          kOperation);
  };
  setPreference(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                uint64_t{kMaxMatmulWorkspaceBytes});
  setPreference(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                getAlignment(exampleAction, 1));
  setPreference(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                getAlignment(exampleAction, 0));
  setPreference(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                getAlignment(exampleAction, 2));
  setPreference(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
                getAlignment(exampleAction, 2));
  // The other split-K reduction schemes accumulate in the result type, one of
  // them in place.
  if (deterministic ||
      exampleAction.getCallAs<Matmul>()->resultType != ElementType::F32)
    setPreference(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                  uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});

  algorithms.resize(kMaxCandidateCount);
  int algorithmCount = 0;
  cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle, matmulDescriptor.get(), b.get(), a.get(), c.get(), c.get(),
      preference.get(), kMaxCandidateCount, algorithms.data(), &algorithmCount);
  check(status == CUBLAS_STATUS_SUCCESS && algorithmCount == 0
            ? CUBLAS_STATUS_NOT_SUPPORTED
            : status,
        "selecting an algorithm for matmul " + getCacheKey(exampleAction));
  algorithms.resize(algorithmCount);
}

void MatmulProblem::launch(const ResolvedLaunch &action, size_t candidate,
                           LaunchContext context) const {
  const Matmul &call = *action.getCallAs<Matmul>();
  setOperandPointers(action);
  float alpha = 1, beta = call.accumulate ? 1 : 0;
  cublasStatus_t status = cublasLtMatmul(
      handle, matmulDescriptor.get(), &alpha, action.operandAddresses[1],
      b.get(), action.operandAddresses[0], a.get(), &beta,
      action.operandAddresses[2], c.get(), action.operandAddresses[2], c.get(),
      &algorithms[candidate].algo, context.workspace.data(),
      getWorkspaceBytes(candidate), context.stream);
  if (status != CUBLAS_STATUS_SUCCESS)
    check(status, "launching matmul " + getCacheKey(action));
}

} // namespace meshwright::runtime::cuda
