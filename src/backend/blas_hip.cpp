// SPDX-License-Identifier: Apache-2.0
#include "backend/blas.hpp"

#include <fusestep/error.hpp>

#include <hip/hip_runtime.h>
#include <rocblas/rocblas.h>

#include <string>
#include <string_view>
#include <type_traits>

namespace fusestep::detail::backend {
namespace {

void check_rocblas(rocblas_status status) {
  if (status != rocblas_status_success)
    throw Error(std::string("rocBLAS failed: ") + rocblas_status_to_string(status));
}

void check_hip(hipError_t status) {
  if (status != hipSuccess)
    throw Error(std::string("rocBLAS could not be set up: ") + hipGetErrorString(status));
}

rocblas_datatype rocblas_type_of(const Gemm::Operand& operand) {
  if (operand.type == DataType::bfloat16) return rocblas_datatype_bf16_r;
  return operand.type == DataType::float64 ? rocblas_datatype_f64_r : rocblas_datatype_f32_r;
}

rocblas_operation operation_on(const Gemm::Operand& operand) {
  return operand.is_transposed ? rocblas_operation_transpose : rocblas_operation_none;
}

class Rocblas final : public Blas {
 public:
  Rocblas() {
    int gpu = 0;
    hipDeviceProp_t properties{};
    check_hip(hipGetDevice(&gpu));
    check_hip(hipGetDeviceProperties(&properties, gpu));
    const std::string_view name = properties.gcnArchName;
    for (const char* family : {"gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"})
      has_matrix_cores_ = has_matrix_cores_ || name.starts_with(family);
    rocblas_handle handle = nullptr;
    check_rocblas(rocblas_create_handle(&handle));
    handle_ = {handle, &rocblas_destroy_handle};
    check_rocblas(rocblas_set_atomics_mode(handle, rocblas_atomics_not_allowed));
  }

  [[nodiscard]] bool multiplies_bfloat16() const override { return has_matrix_cores_; }

  void multiply(std::uintptr_t stream, const Gemm& gemm) override {
    check_rocblas(rocblas_set_stream(handle_.get(), reinterpret_cast<hipStream_t>(stream)));
    const auto in = [&](auto one, rocblas_datatype arithmetic) {
      const decltype(one) zero = 0;
      const auto& [first, second, result, rows, columns, terms, count] = gemm;
      check_rocblas(rocblas_gemm_strided_batched_ex(
          handle_.get(), operation_on(first), operation_on(second), int(rows), int(columns),
          int(terms), &one, first.data, rocblas_type_of(first), int(first.stride), first.room,
          second.data, rocblas_type_of(second), int(second.stride), second.room, &zero, result.data,
          rocblas_type_of(result), int(result.stride), result.room, result.data,
          rocblas_type_of(result), int(result.stride), result.room, int(count), arithmetic,
          rocblas_gemm_algo_standard, 0, 0));
    };
    if (gemm.first.type == DataType::float64) return in(1.0, rocblas_datatype_f64_r);
    in(1.0F, rocblas_datatype_f32_r);
  }

 private:
  bool has_matrix_cores_ = false;
  std::shared_ptr<std::remove_pointer_t<rocblas_handle>> handle_;
};

}  // namespace

std::shared_ptr<Blas> make_blas() { return std::make_shared<Rocblas>(); }
const char* blas_name() { return "rocBLAS"; }

}  // namespace fusestep::detail::backend
