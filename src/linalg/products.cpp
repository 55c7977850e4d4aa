// SPDX-License-Identifier: Apache-2.0
#include "linalg/products.hpp"

#include "device/launch.hpp"

#include <fusestep/config.hpp>

#include <KokkosBlas3_gemm.hpp>

#include <variant>

namespace fusestep::detail {
namespace {

/// The place of one of a batch's results.
struct ResultElement {
  std::int64_t matrix, row, column;

  template <class Real>
  KOKKOS_FORCEINLINE_FUNCTION ResultElement(const Matrices<Real>& result, std::int64_t index)
      : matrix(index / (result.rows * result.columns)),
        row(index % result.rows),
        column(index / result.rows % result.columns) {}
};

template <class Real>
struct CombineKernel {
  static constexpr const char* label = "FuseStep::linalg::combine";
  Product<Real> product;

  KOKKOS_FUNCTION void operator()(std::int64_t index) const {
    const ResultElement at(product.result, index);
    product.combine(at.matrix, at.row, at.column, 1);
  }
};

/// Computes the small products of a whole batch in one launch, since a launch costs more than one
/// such product.
template <class Real>
struct SmallProductsKernel {
  static constexpr const char* label = "FuseStep::linalg::small_products";
  Product<Real> product;

  KOKKOS_FUNCTION void operator()(std::int64_t index) const {
    const ResultElement at(product.result, index);
    const auto first = product.first.view(at.matrix);
    const auto second = product.second.view(at.matrix);
    Real sum = 0;
    for (std::int64_t k = 0; k < product.terms(); ++k) {
      sum +=
          (product.transposed == Transposed::first ? first(k, at.row) : first(at.row, k)) *
          (product.transposed == Transposed::second ? second(at.column, k) : second(k, at.column));
    }
    product.result.view(at.matrix)(at.row, at.column) = sum;
  }
};

/// On a GPU these reach cuBLAS or rocBLAS, if Kokkos Kernels was built with one.
template <class Real, class Space>
void multiply_each(const Space& space, const Product<Real>& product) {
  for (std::int64_t matrix = 0; matrix < product.count; ++matrix) {
    const auto view = [matrix](const Matrices<Real>& all) {
      return all.template view<Space>(matrix);
    };
    backend::launch_teams(space, [&] {
      KokkosBlas::gemm(space, product.transposed == Transposed::first ? "T" : "N",
                       product.transposed == Transposed::second ? "T" : "N", Real(1),
                       view(product.first), view(product.second), Real(0), view(product.result));
    });
  }
}

}  // namespace

template <class Real>
void multiply(const Device& device, const Product<Real>& product) {
#if FUSESTEP_HAS_BLAS
  if (device.walks_as_cpu() && multiply_with_blas(device, product)) return;
#endif
  constexpr std::int64_t small = 128;
  const std::int64_t size = product.result.rows * product.result.columns;
  const auto by_kokkos_kernels = [&]<class Space>(const Space& space) {
    // A BLAS leaves the host only sides past 2^31, which are not worth compiling a second gemm for.
    constexpr bool is_host = std::is_same_v<Space, Kokkos::DefaultHostExecutionSpace>;
    constexpr bool has_gemm = !is_host || FUSESTEP_HAS_BLAS == 0 || host_has_gpu_walk;
    if constexpr (has_gemm) multiply_each(space, product);
    return has_gemm;
  };
  if ((product.terms() <= small && size <= small * small) ||
      !std::visit(by_kokkos_kernels, device.execution().impl_instance())) {
    launch_each(device, product.count * size, SmallProductsKernel<Real>{product});
  }
  if (product.combines()) {
    launch_each(device, product.count * size, CombineKernel<Real>{product});
  }
}

template void multiply(const Device&, const Product<float>&);
template void multiply(const Device&, const Product<double>&);

}  // namespace fusestep::detail
