// SPDX-License-Identifier: Apache-2.0
#pragma once

// Calls of the BLAS, LAPACK and oneDNN. Each runs on the calling thread alone, so that its bits do
// not depend on the number of threads.

#include "../backend/blas.hpp"

#include <cstdint>
#include <string>

namespace fusestep::detail {

/// While one lives, a library that this thread calls starts no threads through OpenMP.
class WithoutOpenMp {
 public:
  WithoutOpenMp();
  WithoutOpenMp(const WithoutOpenMp&) = delete;
  WithoutOpenMp& operator=(const WithoutOpenMp&) = delete;
  ~WithoutOpenMp();

 private:
  int former_ = 1;
};

/// Names the library and the kernel that it has chosen, as far as it tells.
std::string describe_blas();

/// One product of fp32 or fp64 matrices.
void multiply_with_blas(const backend::Gemm& gemm);

/// Whether the processor has instructions for products of bf16, and oneDNN uses them.
bool onednn_multiplies_bfloat16();
/// One product of bf16 matrices, if the above holds.
void multiply_with_onednn(const backend::Gemm& gemm);

/// Replaces a dense square by the Q of its QR factorisation.
template <class Real>
void replace_by_q(Real* square, std::int64_t side);

/// Replaces a dense symmetric square by its eigenvectors, from the least eigenvalue to the largest.
/// Returns false if LAPACK's iteration has not converged.
template <class Real>
bool replace_by_eigenvectors(Real* square, std::int64_t side);

}  // namespace fusestep::detail
