// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "common/ranks.hpp"
#include "fashion_mnist/dataset.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace example {

template <class Value>
using MatrixOf = Kokkos::View<Value**, Kokkos::LayoutLeft>;
using Matrix = MatrixOf<float>;

/// A dataset in device memory, and the order in which it is visited.
struct Samples {
  explicit Samples(const Dataset& dataset);
  void shuffle(unsigned seed) const;
  [[nodiscard]] Range all() const { return {.end = order.extent_int(0)}; }

  Kokkos::View<std::uint8_t*> pixels;
  Kokkos::View<std::uint8_t*> labels;
  Kokkos::View<int*> order;
};

struct Parameter {
  std::string name;
  Matrix value;
  Matrix gradient;
  bool is_bias = false;
};

/// Sums over the samples seen.
struct Score {
  double loss = 0;
  double correct = 0;
};

/// A 784-256-128-10 perceptron with ReLU and a cross-entropy loss. Only `take_score` waits for the
/// device.
class Network {
 public:
  using Hook = std::function<void(const Parameter&)>;

  Network(int largest_batch, unsigned seed);

  [[nodiscard]] std::vector<Parameter> parameters() const;
  /// The factor that multiplies the loss, and so the gradients. It is 1 until the caller writes to
  /// it.
  [[nodiscard]] Kokkos::View<float> loss_scale() const { return loss_scale_; }

  /// Runs the samples at positions `batch` of `samples.order` through the network, and adds them to
  /// the score. Calls `before_use` before it reads each parameter.
  void forward(const Samples& samples, Range batch, const Hook& before_use);
  /// Computes the gradients of `weight` times the summed loss of the latest `forward`. Calls
  /// `after_gradient` as soon as a parameter's gradient is complete.
  void backward(float weight, const Hook& after_gradient) const;
  /// Returns the score and clears it.
  Score take_score();

 private:
  struct Layer {
    Parameter weight;  // outputs by inputs
    Parameter bias;    // outputs by 1
    Matrix output;     // a column for each sample
    Matrix output_gradient;
  };

  [[nodiscard]] Matrix batch_of(const Matrix& matrix) const;
  [[nodiscard]] Matrix input_of(std::size_t layer) const;

  std::vector<Layer> layers_;
  Matrix images_;
  Kokkos::View<Score*> scores_;  // one for each column, so that scoring needs no reduction
  Kokkos::View<float> loss_scale_;
  int batch_size_ = 0;
};

}  // namespace example
