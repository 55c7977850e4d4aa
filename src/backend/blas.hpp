// SPDX-License-Identifier: Apache-2.0
#pragma once

// A GPU vendor's BLAS, called directly, since Kokkos Kernels forwards no batched or 16-bit product.
// CMake picks the blas_*.cpp that defines it.

#include <fusestep/data_type.hpp>

#include <cstdint>
#include <memory>

namespace fusestep::detail::backend {

/// Products of column-major matrices, with their types hidden.
struct Gemm {
  struct Operand {
    void* data;
    DataType type;
    bool is_transposed;
    std::int64_t stride;  ///< between columns
    std::int64_t room;    ///< between matrices
  };

  Operand first, second, result;
  std::int64_t rows, columns, terms;  ///< each is below 2^31
  std::int64_t count;
};

class Blas {
 public:
  Blas() = default;
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  virtual ~Blas() = default;

  /// Whether the GPU has instructions for it.
  [[nodiscard]] virtual bool multiplies_bfloat16() const = 0;
  /// Sums in fp32 or fp64, and never by atomic additions. A graph can capture it.
  virtual void multiply(std::uintptr_t stream, const Gemm& gemm) = 0;
};

/// For the current GPU. It is null in a build without such a library.
std::shared_ptr<Blas> make_blas();
/// It is null in a build without one.
const char* blas_name();

}  // namespace fusestep::detail::backend
