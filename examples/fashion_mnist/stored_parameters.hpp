// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "fashion_mnist/network.hpp"

#include <fusestep/fusestep.hpp>

#include <algorithm>
#include <type_traits>
#include <vector>

namespace example {

template <class To, class From>
struct Convert {
  To* to;
  const From* from;
  KOKKOS_FUNCTION void operator()(int i) const { to[i] = To(static_cast<float>(from[i])); }
};

/// The network's weights and gradients in the type `Real`, as the optimizer sees them. Kokkos
/// Kernels has no 16-bit gemm on a CPU, so the network computes on float copies. If `Real` is
/// float, nothing is copied.
template <class Real>
class StoredParameters {
 public:
  explicit StoredParameters(const Network& network) {
    for (const Parameter& wide : network.parameters()) {
      tensors_.push_back({wide, stored(wide.value), stored(wide.gradient)});
    }
  }

  /// Biases get neither decay nor a trust ratio, as is usual.
  void add_to(fusestep::Group& hidden_matrices, fusestep::Group& others) const {
    for (const auto& [wide, value, gradient] : tensors_) {
      const bool is_hidden = !wide.is_bias && value.extent_int(0) != class_count;
      (is_hidden ? hidden_matrices : others)
          .add(wide.name, value, gradient,
               {.use_weight_decay = !wide.is_bias, .use_trust_ratio = !wide.is_bias});
    }
  }

  void store_gradient(const Parameter& wide) const { convert(find(wide).gradient, wide.gradient); }
  void load_weight(const Parameter& wide) const { convert(wide.value, find(wide).value); }

 private:
  struct Tensor {
    Parameter wide;
    MatrixOf<Real> value;
    MatrixOf<Real> gradient;
  };

  [[nodiscard]] const Tensor& find(const Parameter& wide) const {
    return *std::ranges::find_if(tensors_,
                                 [&](const Tensor& each) { return each.wide.name == wide.name; });
  }

  template <class To, class From>
  static void convert(const MatrixOf<To>& to, const MatrixOf<From>& from) {
    if constexpr (!std::is_same_v<To, From>) {
      Kokkos::parallel_for("convert", Kokkos::RangePolicy<Kokkos::IndexType<int>>(0, to.size()),
                           Convert<To, From>{to.data(), from.data()});
    }
  }

  static MatrixOf<Real> stored(const Matrix& wide) {
    if constexpr (std::is_same_v<Real, float>) {
      return wide;
    } else {
      const MatrixOf<Real> narrow(wide.label(), wide.extent(0), wide.extent(1));
      convert(narrow, wide);
      return narrow;
    }
  }

  std::vector<Tensor> tensors_;
};

}  // namespace example
