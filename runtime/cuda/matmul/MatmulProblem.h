// The cuBLASLt descriptors and candidate algorithms of one matmul shape.

#ifndef MESHWRIGHT_RUNTIME_CUDA_MATMUL_MATMULPROBLEM_H
#define MESHWRIGHT_RUNTIME_CUDA_MATMUL_MATMULPROBLEM_H

#include "program/MatrixLayout.h"
#include "runtime/core/Backend.h"
#include "runtime/cuda/Driver.h"

#include <cublasLt.h>

namespace meshwright::runtime::cuda {

void check(cublasStatus_t status, std::string_view operation);

/// NVIDIA's recommended workspace size for Hopper, which also suffices for
/// earlier GPUs.
constexpr int64_t kMaxMatmulWorkspaceBytes = 32 << 20;

/// cuBLASLt is column-major, so this computes C^T = B^T A^T.
class MatmulProblem {
public:
  /// Actions with equal keys can share one `MatmulProblem`.
  static std::string getCacheKey(const ResolvedLaunch &action);

  MatmulProblem(cublasLtHandle_t handle, const ResolvedLaunch &example,
                bool deterministic);

  /// Returns the number of heuristic algorithms. Candidate 0 is the default.
  size_t getCandidateCount() const { return algorithms.size(); }
  int64_t getWorkspaceBytes(size_t candidate) const {
    return static_cast<int64_t>(algorithms[candidate].workspaceSize);
  }
  const ResolvedLaunch &getExample() const { return exampleAction; }

  void launch(const ResolvedLaunch &action, size_t candidate,
              LaunchContext context) const;

private:
  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  static Layout makeLayout(program::ElementType type,
                           program::MatrixLayout layout, int64_t rows,
                           int64_t columns, int64_t batch, int64_t batchStride);
  void setAttribute(cublasLtMatmulDescAttributes_t attribute,
                    const auto &value) const;
  /// Sets the addresses of the bias and the scales.
  void setOperandPointers(const ResolvedLaunch &action) const;
  void findAlgorithms(bool deterministic);

  cublasLtHandle_t handle;
  const ResolvedLaunch &exampleAction;
  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> matmulDescriptor;
  Layout a, b, c;
  std::vector<cublasLtMatmulHeuristicResult_t> algorithms;
};

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_MATMUL_MATMULPROBLEM_H
