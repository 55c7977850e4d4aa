// SPDX-License-Identifier: Apache-2.0
#include "burgers/network.hpp"

#include <cmath>
#include <string>

namespace example {
namespace {

constexpr int width = Network::width;
constexpr int layers = Network::layers;
constexpr int batch = 32;

using DevicePoints = Kokkos::View<const double* [2], Kokkos::LayoutRight>;

KOKKOS_INLINE_FUNCTION constexpr int inputs_of(int layer) { return layer == 0 ? 2 : width; }
KOKKOS_INLINE_FUNCTION constexpr int outputs_of(int layer) {
  return layer + 1 < layers ? width : 1;
}

/// Where a layer's weights, and then its biases, start among all.
KOKKOS_INLINE_FUNCTION constexpr int start_of(int layer) {
  int start = 0;
  for (int k = 0; k < layer; ++k) start += (inputs_of(k) + 1) * outputs_of(k);
  return start;
}

/// A value with its derivatives by t, by x, and twice by x.
struct Jet {
  double value = 0, t = 0, x = 0, xx = 0;

  KOKKOS_INLINE_FUNCTION void add(double factor, const Jet& other) {
    value += factor * other.value;
    t += factor * other.t;
    x += factor * other.x;
    xx += factor * other.xx;
  }
  [[nodiscard]] KOKKOS_INLINE_FUNCTION double dot(const Jet& other) const {
    return value * other.value + t * other.t + x * other.x + xx * other.xx;
  }
};

/// The network at one point, forwards and backwards.
class Pass {
 public:
  KOKKOS_INLINE_FUNCTION Pass(const Network::Layers& weights, double t, double x)
      : weights_(weights), envelope_{t * (1 - x * x), 1 - x * x, -2 * t * x, -2 * t} {
    inputs_[0][0] = {.value = t, .t = 1};
    inputs_[0][1] = {.value = x, .x = 1};
    for (int k = 0; k < layers; ++k) {
      for (int i = 0; i < outputs_of(k); ++i) {
        Jet z{.value = weights[k].bias(i)};
        for (int j = 0; j < inputs_of(k); ++j) z.add(weights[k].weight(i, j), inputs_[k][j]);
        sums_[k][i] = z;
        if (k + 1 == layers) break;
        const double a = Kokkos::tanh(z.value), slope = 1 - a * a;
        inputs_[k + 1][i] = {a, slope * z.t, slope * z.x, slope * (z.xx - 2 * a * z.x * z.x)};
      }
    }
    const Jet& n = sums_[layers - 1][0];
    const Jet& e = envelope_;
    const double sine = Kokkos::sin(pi * x);
    u_ = {e.value * n.value - sine, e.t * n.value + e.value * n.t,
          e.x * n.value + e.value * n.x - pi * Kokkos::cos(pi * x),
          e.xx * n.value + 2 * e.x * n.x + e.value * n.xx + pi * pi * sine};
  }

  [[nodiscard]] KOKKOS_INLINE_FUNCTION double solution() const { return u_.value; }
  [[nodiscard]] KOKKOS_INLINE_FUNCTION double residual() const {
    return u_.t + u_.value * u_.x - Network::viscosity * u_.xx;
  }

  /// Adds `factor` times the residual's gradient.
  KOKKOS_INLINE_FUNCTION void add_gradient(double factor, double* gradient) const {
    const Jet by_u{factor * u_.x, factor, factor * u_.value, -factor * Network::viscosity};
    const Jet& e = envelope_;
    Jet by_sums[width];
    by_sums[0] = {by_u.dot(e), by_u.t * e.value, by_u.x * e.value + 2 * by_u.xx * e.x,
                  by_u.xx * e.value};
    for (int k = layers - 1; k >= 0; --k) {
      double* of_layer = gradient + start_of(k);
      Jet by_inputs[width];
      for (int i = 0; i < outputs_of(k); ++i) {
        const Jet by_sum = by_sums[i];
        of_layer[outputs_of(k) * inputs_of(k) + i] += by_sum.value;
        for (int j = 0; j < inputs_of(k); ++j) {
          of_layer[i * inputs_of(k) + j] += by_sum.dot(inputs_[k][j]);
          by_inputs[j].add(weights_[k].weight(i, j), by_sum);
        }
      }
      for (int j = 0; j < width && k > 0; ++j)
        by_sums[j] = through_tanh(by_inputs[j], sums_[k - 1][j], inputs_[k][j].value);
    }
  }

 private:
  /// `a` is the tanh of `z`.
  KOKKOS_INLINE_FUNCTION static Jet through_tanh(const Jet& by_a, const Jet& z, double a) {
    const double first = 1 - a * a, second = -2 * a * first, third = first * (6 * a * a - 2);
    return {first * by_a.value + second * (by_a.t * z.t + by_a.x * z.x + by_a.xx * z.xx) +
                third * by_a.xx * z.x * z.x,
            first * by_a.t, first * by_a.x + 2 * second * by_a.xx * z.x, first * by_a.xx};
  }

  const Network::Layers& weights_;
  Jet envelope_;
  Jet inputs_[layers][width];
  Jet sums_[layers][width];
  Jet u_;
};

struct EvaluateBatch {
  Network::Layers weights;
  DevicePoints points;
  Network::Matrix partial;

  KOKKOS_FUNCTION void operator()(int index) const {
    double* sums = &partial(index, 0);
    for (int k = 0; k <= start_of(layers); ++k) sums[k] = 0;
    const int count = points.extent_int(0);
    for (int point = index * batch; point < Kokkos::min(count, (index + 1) * batch); ++point) {
      const Pass pass(weights, points(point, 0), points(point, 1));
      pass.add_gradient(2 * pass.residual() / count, sums);
      sums[start_of(layers)] += pass.residual() * pass.residual() / count;
    }
  }
};

/// Adds the batches in their order, so that the threads change no bit.
struct AddBatches {
  Network::Layers gradients;
  Network::Matrix partial;

  KOKKOS_FUNCTION void operator()(int place, double& loss) const {
    double sum = 0;
    for (int index = 0; index < partial.extent_int(0); ++index) sum += partial(index, place);
    int k = 0;
    while (k < layers && start_of(k + 1) <= place) ++k;
    if (k == layers) {
      loss += sum;
      return;
    }
    const int within = place - start_of(k), size = outputs_of(k) * inputs_of(k);
    (within < size ? gradients[k].weight.data()[within] : gradients[k].bias(within - size)) = sum;
  }
};

struct Sample {
  Network::Layers weights;
  DevicePoints points;
  Kokkos::View<double*> values;
  bool takes_residual;

  KOKKOS_FUNCTION void operator()(int point) const {
    const Pass pass(weights, points(point, 0), points(point, 1));
    values(point) = takes_residual ? pass.residual() : pass.solution();
  }
};

DevicePoints on_device(const Network::Points& points) {
  return Kokkos::create_mirror_view_and_copy(DevicePoints::memory_space(), points);
}

std::vector<double> sample(const Network::Layers& weights, const Network::Points& points,
                           bool takes_residual) {
  const Kokkos::View<double*> values("values", points.extent(0));
  Kokkos::parallel_for("sample", points.extent(0),
                       Sample{weights, on_device(points), values, takes_residual});
  const auto host = Kokkos::create_mirror_view_and_copy(Kokkos::HostSpace(), values);
  return {host.data(), host.data() + host.size()};
}

}  // namespace

Network::Network(std::mt19937_64& random) {
  for (int k = 0; k < layers; ++k) {
    for (Layer* layer : {&weights[k], &gradients[k]})
      *layer = {Matrix("weight", outputs_of(k), inputs_of(k)),
                Kokkos::View<double*>("bias", outputs_of(k))};
    const auto host = Kokkos::create_mirror_view(weights[k].weight);
    std::normal_distribution<double> glorot(0, std::sqrt(2.0 / (inputs_of(k) + outputs_of(k))));
    for (std::size_t i = 0; i < host.size(); ++i) host.data()[i] = glorot(random);
    Kokkos::deep_copy(weights[k].weight, host);
  }
}

double Network::evaluate(const Points& points) {
  const int batches = (points.extent_int(0) + batch - 1) / batch;
  if (partial_.extent_int(0) != batches)
    partial_ = Matrix("partial", batches, start_of(layers) + 1);
  Kokkos::parallel_for("evaluate", batches, EvaluateBatch{weights, on_device(points), partial_});
  double loss = 0;
  Kokkos::parallel_reduce("add_batches", start_of(layers) + 1, AddBatches{gradients, partial_},
                          loss);
  return loss;
}

std::vector<double> Network::solution(const Points& points) const {
  return sample(weights, points, false);
}
std::vector<double> Network::residuals(const Points& points) const {
  return sample(weights, points, true);
}

}  // namespace example
