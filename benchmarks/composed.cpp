// SPDX-License-Identifier: Apache-2.0
#include "composed.hpp"

#include <KokkosBlas1_axpby.hpp>
#include <KokkosBlas1_mult.hpp>
#include <KokkosBlas1_reciprocal.hpp>

#include <algorithm>
#include <cmath>

namespace bench {
namespace {

using Vector = Kokkos::View<float*>;

/// Kokkos Kernels has no element-wise root.
struct Denominator {
  Vector result;
  Vector second_moment;
  float correction;
  float eps;

  KOKKOS_FUNCTION void operator()(std::int64_t i) const {
    result(i) = Kokkos::sqrt(second_moment(i)) * correction + eps;
  }
};

struct ComposedTensor {
  Vector weight, gradient, first_moment, second_moment, temporary;
};

void step_tensor(const ComposedTensor& tensor, const fusestep::Adam& adam, int step) {
  const auto& [weight, gradient, first, second, temporary] = tensor;
  const auto real = [](double value) { return static_cast<float>(value); };
  const Space space;
  KokkosBlas::axpby(space, real(1 - adam.beta1), gradient, real(adam.beta1), first);
  KokkosBlas::mult(space, real(adam.beta2), second, real(1 - adam.beta2), gradient, gradient);
  Kokkos::parallel_for(
      "bench::denominator", weight.size(),
      Denominator{temporary, second, real(1 / std::sqrt(1 - std::pow(adam.beta2, step))),
                  real(adam.eps)});
  KokkosBlas::reciprocal(space, temporary, temporary);
  KokkosBlas::mult(space, real(1 - adam.lr * adam.weight_decay), weight,
                   real(-adam.lr / (1 - std::pow(adam.beta1, step))), first, temporary);
}

}  // namespace

std::function<void()> composed_adamw(const Model& model, const fusestep::Adam& settings) {
  const Vector temporary("temporary", *std::max_element(model.sizes.begin(), model.sizes.end()));
  std::vector<ComposedTensor> tensors;
  for (std::size_t k = 0; k < model.sizes.size(); ++k) {
    const auto size = static_cast<std::size_t>(model.sizes[k]);
    tensors.push_back({Vector(static_cast<float*>(model.weights[k].impl_record().data), size),
                       Vector(static_cast<float*>(model.gradients[k].impl_record().data), size),
                       Vector("first_moment", size), Vector("second_moment", size),
                       Kokkos::subview(temporary, std::pair<std::size_t, std::size_t>(0, size))});
  }
  return [tensors, settings, step = 0]() mutable {
    ++step;
    for (const ComposedTensor& tensor : tensors) step_tensor(tensor, settings, step);
  };
}

}  // namespace bench
