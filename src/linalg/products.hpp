// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../backend/blas.hpp"
#include "matrices.hpp"

#include <fusestep/float16.hpp>

#include <cstdint>
#include <type_traits>

// Matrix products, for a run of matrices at a time. How one is summed depends on its shape alone,
// and not on the threads. Only a GPU vendor's library may also look at their number.

namespace fusestep::detail {

/// One of the two matrices of a product.
template <class Number>
struct Factor {
  MatrixRun<Number> matrices;
  bool is_transposed = false;
};

template <class Number>
Factor<Number> transposed(const MatrixRun<Number>& matrices) {
  return {matrices, true};
}

enum class Symmetry : std::uint8_t { none, symmetric };

/// Whether the hardware multiplies bf16 faster than fp32, and a library of this build uses that.
bool multiplies_bfloat16(const Device& device);

/// The factors have one type. bf16 is summed in fp32, and then its result may have either type.
void multiply(const Device& device, const backend::Gemm& gemm, Symmetry of_result);

template <class Number>
backend::Gemm::Operand operand_of(const Factor<Number>& factor) {
  constexpr DataType type = std::is_same_v<Number, BFloat16> ? DataType::bfloat16
                            : std::is_same_v<Number, float>  ? DataType::float32
                                                             : DataType::float64;
  const MatrixRun<Number>& matrices = factor.matrices;
  return {matrices.data, type, factor.is_transposed, matrices.stride, matrices.room};
}

template <class Number>
backend::Gemm::Operand operand_of(const MatrixRun<Number>& matrices) {
  return operand_of(Factor<Number>{matrices});
}

template <class Number>
std::int64_t columns_of(const MatrixRun<Number>& matrices) {
  return matrices.columns;
}

template <class Number>
std::int64_t columns_of(const Factor<Number>& factor) {
  return factor.is_transposed ? factor.matrices.rows : factor.matrices.columns;
}

/// Each of `first` and `second` is a MatrixRun or a Factor.
template <class Result, class First, class Second>
void multiply(const Device& device, const MatrixRun<Result>& result, const First& first,
              const Second& second, Symmetry of_result = Symmetry::none) {
  multiply(device,
           {operand_of(first), operand_of(second), operand_of(result), result.rows, result.columns,
            columns_of(first), result.count},
           of_result);
}

/// On a CPU, in a build with a BLAS.
void multiply_in_tiles(const Device& device, const backend::Gemm& gemm, Symmetry of_result);

}  // namespace fusestep::detail
