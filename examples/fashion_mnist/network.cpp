// SPDX-License-Identifier: Apache-2.0
#include "fashion_mnist/network.hpp"

#include <KokkosBlas3_gemm.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

namespace example {
namespace {

constexpr std::array widths{image_size, 256, 128, class_count};

// Each sample is a column. One call of a kernel handles one column, unless its comment says
// otherwise.

struct LoadImage {
  Samples samples;
  int first;
  Matrix images;

  KOKKOS_FUNCTION void operator()(int column) const {
    constexpr float mean = 0.286F, deviation = 0.353F;  // of the training set
    const std::int64_t start = std::int64_t{samples.order(first + column)} * image_size;
    const std::uint8_t* pixels = &samples.pixels(start);
    float* image = &images(0, column);
    for (int i = 0; i < image_size; ++i) {
      image[i] = static_cast<float>(pixels[i]) * (1 / (255 * deviation)) - mean / deviation;
    }
  }
};

struct Activate {
  Matrix bias, output;
  bool rectify;

  KOKKOS_FUNCTION void operator()(int column) const {
    for (int i = 0; i < output.extent_int(0); ++i) {
      const float sum = output(i, column) + bias(i, 0);
      output(i, column) = rectify && sum < 0 ? 0 : sum;
    }
  }
};

struct CrossEntropy {
  Samples samples;
  int first;
  Matrix logits, gradient;
  Kokkos::View<float> scale;
  Kokkos::View<Score*> scores;

  KOKKOS_FUNCTION void operator()(int column) const {
    const int label = samples.labels(samples.order(first + column));
    int best = 0;
    for (int i = 1; i < class_count; ++i) {
      if (logits(i, column) > logits(best, column)) best = i;
    }
    const float largest = logits(best, column);
    float total = 0;
    for (int i = 0; i < class_count; ++i) total += Kokkos::exp(logits(i, column) - largest);
    for (int i = 0; i < class_count; ++i) {
      const float probability = Kokkos::exp(logits(i, column) - largest) / total;
      gradient(i, column) = scale() * (i == label ? probability - 1 : probability);
    }
    scores(column).loss += Kokkos::log(total) + largest - logits(label, column);
    scores(column).correct += best == label ? 1 : 0;
  }
};

struct RectifierBackward {
  Matrix output, gradient;

  KOKKOS_FUNCTION void operator()(int column) const {
    for (int i = 0; i < output.extent_int(0); ++i) {
      gradient(i, column) = output(i, column) > 0 ? gradient(i, column) : 0;
    }
  }
};

/// One call handles one row, which it sums over the samples.
struct BiasBackward {
  Matrix output_gradient, bias_gradient;
  float weight;

  KOKKOS_FUNCTION void operator()(int row) const {
    float sum = 0;
    for (int j = 0; j < output_gradient.extent_int(1); ++j) sum += output_gradient(row, j);
    bias_gradient(row, 0) = weight * sum;
  }
};

template <class Value>
Kokkos::View<Value*> to_device(const std::string& label, const std::vector<Value>& values) {
  const Kokkos::View<Value*> view(label, values.size());
  Kokkos::deep_copy(view,
                    Kokkos::View<const Value*, Kokkos::HostSpace>(values.data(), values.size()));
  return view;
}

Parameter random_parameter(const std::string& name, int rows, int columns, float bound,
                           std::mt19937& random) {
  Parameter parameter{.name = name,
                      .value = Matrix(name, rows, columns),
                      .gradient = Matrix(name + ".gradient", rows, columns),
                      .is_bias = columns == 1};
  const auto host = Kokkos::create_mirror_view(parameter.value);
  std::uniform_real_distribution<float> uniform(-bound, bound);
  std::generate_n(host.data(), host.size(), [&] { return uniform(random); });
  Kokkos::deep_copy(parameter.value, host);
  return parameter;
}

}  // namespace

Samples::Samples(const Dataset& dataset)
    : pixels(to_device("pixels", dataset.pixels)),
      labels(to_device("labels", dataset.labels)),
      order("order", dataset.labels.size()) {
  shuffle(0);
}

void Samples::shuffle(unsigned seed) const {
  const auto host = Kokkos::create_mirror_view(order);
  std::iota(host.data(), host.data() + host.size(), 0);
  std::shuffle(host.data(), host.data() + host.size(), std::mt19937(seed));
  Kokkos::deep_copy(order, host);
}

Network::Network(int largest_batch, unsigned seed)
    : images_("images", image_size, largest_batch),
      scores_("scores", largest_batch),
      loss_scale_("loss_scale") {
  Kokkos::deep_copy(loss_scale_, 1);
  std::mt19937 random(seed);
  for (std::size_t i = 1; i < widths.size(); ++i) {
    const std::string name = "fc" + std::to_string(i);
    const int inputs = widths[i - 1], outputs = widths[i];
    const float bound = 1 / std::sqrt(static_cast<float>(inputs));  // as PyTorch's Linear
    layers_.push_back({.weight = random_parameter(name + ".weight", outputs, inputs, bound, random),
                       .bias = random_parameter(name + ".bias", outputs, 1, bound, random),
                       .output = Matrix(name + ".output", outputs, largest_batch),
                       .output_gradient = Matrix(name + ".delta", outputs, largest_batch)});
  }
}

std::vector<Parameter> Network::parameters() const {
  std::vector<Parameter> all;
  for (const Layer& layer : layers_) all.insert(all.end(), {layer.weight, layer.bias});
  return all;
}

Matrix Network::batch_of(const Matrix& matrix) const {
  return Kokkos::subview(matrix, Kokkos::ALL, Kokkos::pair(0, batch_size_));
}

Matrix Network::input_of(std::size_t layer) const {
  return batch_of(layer == 0 ? images_ : layers_[layer - 1].output);
}

void Network::forward(const Samples& samples, Range batch, const Hook& before_use) {
  batch_size_ = batch.size();
  Kokkos::parallel_for("load_image", batch_size_, LoadImage{samples, batch.begin, images_});
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    const Layer& layer = layers_[i];
    before_use(layer.weight);
    before_use(layer.bias);
    KokkosBlas::gemm("N", "N", 1, layer.weight.value, input_of(i), 0, batch_of(layer.output));
    Kokkos::parallel_for("activate", batch_size_,
                         Activate{layer.bias.value, layer.output, i + 1 < layers_.size()});
  }
  const Layer& last = layers_.back();
  Kokkos::parallel_for(
      "cross_entropy", batch_size_,
      CrossEntropy{samples, batch.begin, last.output, last.output_gradient, loss_scale_, scores_});
}

void Network::backward(float weight, const Hook& after_gradient) const {
  for (std::size_t i = layers_.size(); i-- > 0;) {
    const Layer& layer = layers_[i];
    const Matrix delta = batch_of(layer.output_gradient);
    KokkosBlas::gemm("N", "T", weight, delta, input_of(i), 0, layer.weight.gradient);
    Kokkos::parallel_for("bias_backward", delta.extent(0),
                         BiasBackward{delta, layer.bias.gradient, weight});
    after_gradient(layer.bias);
    after_gradient(layer.weight);
    if (i == 0) break;
    const Layer& below = layers_[i - 1];
    KokkosBlas::gemm("T", "N", 1, layer.weight.value, delta, 0, batch_of(below.output_gradient));
    Kokkos::parallel_for("rectifier_backward", batch_size_,
                         RectifierBackward{below.output, below.output_gradient});
  }
}

Score Network::take_score() {
  const auto host = Kokkos::create_mirror_view(scores_);
  Kokkos::deep_copy(host, scores_);
  Score total;
  for (std::size_t i = 0; i < host.size(); ++i) {
    total.loss += host(i).loss;
    total.correct += host(i).correct;
    host(i) = {};
  }
  Kokkos::deep_copy(scores_, host);
  return total;
}

}  // namespace example
