// SPDX-License-Identifier: Apache-2.0
#include "model.hpp"

#include "device/cpu_walk.hpp"
#include "device/device.hpp"
#include "formats/numbers.hpp"

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>

namespace bench {
namespace {

using fusestep::detail::Numbers;

template <class T>
fusestep::AnyView view_of(std::int64_t size) {
  return Kokkos::View<T*>(Kokkos::view_alloc(Kokkos::WithoutInitializing, "tensor"), size);
}

fusestep::AnyView random_view(std::int64_t size, DataType type) {
  fusestep::AnyView view = type == DataType::float32   ? view_of<float>(size)
                           : type == DataType::float64 ? view_of<double>(size)
                           : type == DataType::float16 ? view_of<fusestep::Float16>(size)
                                                       : view_of<fusestep::BFloat16>(size);
  fill_randomly(view.impl_record().data, size, type);
  return view;
}

constexpr std::int64_t period = 1 << 20;

void fill_from(void* data, std::int64_t size, DataType type, const std::vector<float>& values) {
  const auto count = static_cast<int>(std::min(size, period));
  std::vector<double> converted(values.begin(), values.begin() + count);
  if (type == DataType::uint8) {
    auto* bytes = reinterpret_cast<std::uint8_t*>(converted.data());
    for (int i = 0; i < count; ++i) bytes[i] = i % 16 != 0 && values[i] != 0 ? 1 : 0;
  } else if (type != DataType::float64) {
    fusestep::detail::store<fusestep::detail::HostWalk>({converted.data(), type}, 0, count,
                                                        values.data());
  }
  const fusestep::detail::Device device{Space{}};
  for (std::int64_t done = 0; done < size; done += period) {
    device.upload(Numbers{data, type}.from(done).data, converted.data(),
                  std::min(period, size - done) * size_of(type));
  }
}

}  // namespace

Sizes many_small_tensors() {
  std::mt19937 random(1);
  Sizes sizes(10'000);
  for (std::int64_t& size : sizes) size = 1 + static_cast<std::int64_t>(random() % 512);
  return sizes;
}

Sizes small_network() {
  Sizes sizes{4 * 128, 128};
  for (int layer = 0; layer < 8; ++layer) sizes.insert(sizes.end(), {128 * 128, 128});
  sizes.insert(sizes.end(), {128 * 4, 4});
  return sizes;
}

std::int64_t total(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
}

void fill_randomly(void* data, std::int64_t size, DataType type) {
  static const std::vector<float> values = [] {
    std::mt19937 random(2);
    std::normal_distribution<float> normal(0, 0.02F);
    std::vector<float> drawn(period);
    for (float& value : drawn) value = normal(random);
    return drawn;
  }();
  fill_from(data, size, type, values);
}

void fill_with(void* data, std::int64_t size, DataType type, float value) {
  fill_from(data, size, type, std::vector(std::min(size, period), value));
}

Model::Model(Sizes tensor_sizes, DataType number_type)
    : sizes(std::move(tensor_sizes)), type(number_type) {
  for (const std::int64_t size : sizes) weights.push_back(random_view(size, type));
  for (const std::int64_t size : sizes) gradients.push_back(random_view(size, type));
}

void Model::add_cell_limits() {
  for (std::size_t k = 0; k < sizes.size(); ++k) {
    const auto filled = [&](fusestep::AnyView view, float value) {
      fill_with(view.impl_record().data, sizes[k], view.impl_record().type, value);
      return view;
    };
    tensor_options[k] = {.lower_bound = filled(view_of<float>(sizes[k]), -1),
                         .upper_bound = filled(view_of<float>(sizes[k]), 1),
                         .step_factor = filled(view_of<std::uint8_t>(sizes[k]), 1)};
  }
}

fusestep::Group Model::group(const fusestep::Rule& rule,
                             const fusestep::GroupOptions& options) const {
  fusestep::Group all("all", rule, options);
  for (std::size_t k = 0; k < sizes.size(); ++k)
    all.add(name_of(k), weights[k], gradients[k], tensor_options[k]);
  return all;
}

}  // namespace bench
