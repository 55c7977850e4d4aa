// SPDX-License-Identifier: Apache-2.0
#include "backend/blas.hpp"

#include <fusestep/error.hpp>

#include <cublas_v2.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <string>

namespace fusestep::detail::backend {
namespace {

void check_cublas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw Error(std::string("cuBLAS failed: ") + cublasGetStatusString(status));
}

void check_cuda(cudaError_t status) {
  if (status != cudaSuccess)
    throw Error(std::string("cuBLAS could not be set up: ") + cudaGetErrorString(status));
}

cudaDataType cuda_type_of(const Gemm::Operand& operand) {
  if (operand.type == DataType::bfloat16) return CUDA_R_16BF;
  return operand.type == DataType::float64 ? CUDA_R_64F : CUDA_R_32F;
}

cublasOperation_t operation_on(const Gemm::Operand& operand) {
  return operand.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

class Cublas final : public Blas {
 public:
  Cublas() {
    int gpu = 0;
    check_cuda(cudaGetDevice(&gpu));
    check_cuda(cudaDeviceGetAttribute(&generation_, cudaDevAttrComputeCapabilityMajor, gpu));
    void* workspace = nullptr;
    check_cuda(cudaMalloc(&workspace, workspace_bytes));
    workspace_ = {workspace, &cudaFree};
    cublasHandle_t handle = nullptr;
    check_cublas(cublasCreate(&handle));
    handle_ = {handle, &cublasDestroy};
    check_cublas(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  }

  [[nodiscard]] bool multiplies_bfloat16() const override { return generation_ >= 8; }

  void multiply(std::uintptr_t stream, const Gemm& gemm) override {
    check_cublas(cublasSetStream(handle_.get(), reinterpret_cast<cudaStream_t>(stream)));
    // Setting the stream drops the workspace, and without one a graph would have to allocate.
    check_cublas(cublasSetWorkspace(handle_.get(), workspace_.get(), workspace_bytes));
    const auto in = [&](auto one, cublasComputeType_t arithmetic) {
      const decltype(one) zero = 0;
      const auto& [first, second, result, rows, columns, terms, count] = gemm;
      check_cublas(cublasGemmStridedBatchedEx(
          handle_.get(), operation_on(first), operation_on(second), int(rows), int(columns),
          int(terms), &one, first.data, cuda_type_of(first), int(first.stride), first.room,
          second.data, cuda_type_of(second), int(second.stride), second.room, &zero, result.data,
          cuda_type_of(result), int(result.stride), result.room, int(count), arithmetic,
          CUBLAS_GEMM_DEFAULT));
    };
    if (gemm.first.type == DataType::float64) return in(1.0, CUBLAS_COMPUTE_64F);
    in(1.0F, CUBLAS_COMPUTE_32F);
  }

 private:
  static constexpr std::size_t workspace_bytes = 32 << 20;  // as NVIDIA advises for an H100

  int generation_ = 0;
  std::shared_ptr<void> workspace_;
  std::shared_ptr<cublasContext> handle_;
};

}  // namespace

std::shared_ptr<Blas> make_blas() { return std::make_shared<Cublas>(); }
const char* blas_name() { return "cuBLAS"; }

}  // namespace fusestep::detail::backend
