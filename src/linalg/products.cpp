// SPDX-License-Identifier: Apache-2.0
#include "linalg/products.hpp"

#include "linalg/cpu_libraries.hpp"

#include <fusestep/config.hpp>

#include <KokkosBlas3_gemm.hpp>

#include <algorithm>
#include <climits>
#include <variant>

namespace fusestep::detail {
namespace {

using backend::Gemm;

/// An operand's elements, by the row and the column that they have in the product.
template <class Number>
struct Elements {
  Number* data;
  std::int64_t down, across, room;

  explicit Elements(const Gemm::Operand& operand)
      : data(static_cast<Number*>(operand.data)),
        down(operand.is_transposed ? operand.stride : 1),
        across(operand.is_transposed ? 1 : operand.stride),
        room(operand.room) {}

  KOKKOS_FORCEINLINE_FUNCTION Number& operator()(std::int64_t matrix, std::int64_t row,
                                                 std::int64_t column) const {
    return data[matrix * room + row * down + column * across];
  }
};

/// A thread for each element of the results. One launch of it costs less than a small product.
template <class Number, class Result>
struct PlainProductsKernel {
  static constexpr const char* label = "FuseStep::linalg::small_products";
  Elements<Number> first, second;
  Elements<Result> result;
  std::int64_t rows, columns, terms;

  KOKKOS_FUNCTION void operator()(std::int64_t index) const {
    const std::int64_t matrix = index / rows / columns;
    const std::int64_t row = index % rows, column = index / rows % columns;
    std::conditional_t<std::is_same_v<Number, double>, double, float> sum = 0;
    for (std::int64_t k = 0; k < terms; ++k)
      sum += first(matrix, row, k) * second(matrix, k, column);
    result(matrix, row, column) = Result(sum);
  }
};

template <class Number, class Result>
void multiply_plainly(const Device& device, const Gemm& gemm) {
  launch_each(device, gemm.count * gemm.rows * gemm.columns,
              PlainProductsKernel<Number, Result>{
                  Elements<Number>(gemm.first), Elements<Number>(gemm.second),
                  Elements<Result>(gemm.result), gemm.rows, gemm.columns, gemm.terms});
}

template <class Real, class Space>
void multiply_with_kokkos_kernels(const Space& space, const Gemm& gemm) {
  for (std::int64_t matrix = 0; matrix < gemm.count; ++matrix) {
    const auto view = [&](const Gemm::Operand& operand, std::int64_t rows, std::int64_t columns) {
      if (operand.is_transposed) std::swap(rows, columns);
      const Kokkos::View<Real**, Kokkos::LayoutLeft, Space, Kokkos::MemoryUnmanaged> padded(
          static_cast<Real*>(operand.data) + matrix * operand.room, operand.stride, columns);
      return Kokkos::subview(padded, Kokkos::pair<std::int64_t, std::int64_t>(0, rows),
                             Kokkos::ALL);
    };
    backend::launch_teams(space, [&] {
      KokkosBlas::gemm(space, gemm.first.is_transposed ? "T" : "N",
                       gemm.second.is_transposed ? "T" : "N", Real(1),
                       view(gemm.first, gemm.rows, gemm.terms),
                       view(gemm.second, gemm.terms, gemm.columns), Real(0),
                       view(gemm.result, gemm.rows, gemm.columns));
    });
  }
}

template <class Real>
void multiply_portably(const Device& device, const Gemm& gemm) {
  constexpr std::int64_t small = 128;
  // Kokkos Kernels sums a small result of a transposed first factor with atomic additions, whose
  // order changes from run to run.
  const bool is_small = gemm.rows * gemm.columns <= small * small &&
                        (gemm.terms <= small || gemm.first.is_transposed);
  const auto by_kokkos_kernels = [&]<class Space>(const Space& space) {
    // A BLAS leaves the host only sides past 2^31, which are not worth compiling a second gemm for.
    constexpr bool is_host = std::is_same_v<Space, Kokkos::DefaultHostExecutionSpace>;
    constexpr bool has_gemm = !is_host || FUSESTEP_HAS_BLAS == 0 || host_has_gpu_walk;
    if constexpr (has_gemm) multiply_with_kokkos_kernels<Real>(space, gemm);
    return has_gemm;
  };
  if (is_small || device.stays_on_thread() ||
      !std::visit(by_kokkos_kernels, device.execution().impl_instance())) {
    multiply_plainly<Real, Real>(device, gemm);
  }
}

}  // namespace

bool multiplies_bfloat16(const Device& device) {
#if FUSESTEP_HAS_ONEDNN
  if (device.walks_as_cpu()) return onednn_multiplies_bfloat16();
#endif
  return device.blas() != nullptr && device.blas()->multiplies_bfloat16();
}

void multiply(const Device& device, const Gemm& gemm, [[maybe_unused]] Symmetry of_result) {
  const bool is_narrow = gemm.first.type == DataType::bfloat16;
  if (std::max({gemm.rows, gemm.columns, gemm.terms, gemm.count}) <= INT_MAX) {
#if FUSESTEP_HAS_BLAS
    if (device.walks_as_cpu()) return multiply_in_tiles(device, gemm, of_result);
#endif
    if (backend::Blas* blas = device.blas();
        blas != nullptr && (!is_narrow || blas->multiplies_bfloat16())) {
      return device.on_own_gpu([&] { blas->multiply(device.stream(), gemm); });
    }
  }
  if (gemm.first.type == DataType::float64) return multiply_portably<double>(device, gemm);
  if (!is_narrow) return multiply_portably<float>(device, gemm);
  if (gemm.result.type == DataType::float32) return multiply_plainly<BFloat16, float>(device, gemm);
  multiply_plainly<BFloat16, BFloat16>(device, gemm);
}

}  // namespace fusestep::detail
