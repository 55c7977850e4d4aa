// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "gpt2.hpp"

#include <fusestep/fusestep.hpp>

#include <Kokkos_Core.hpp>

#include <cstdint>
#include <string>
#include <vector>

namespace bench {

using Space = Kokkos::DefaultExecutionSpace;
using fusestep::detail::DataType;

/// 10,000 tensors of 1 to 512 elements.
Sizes many_small_tensors();
/// Ten dense layers with biases: 20 tensors, 133k weights.
Sizes small_network();
std::int64_t total(const Sizes& sizes);

/// Fills device memory with small random numbers.
void fill_randomly(void* data, std::int64_t size, DataType type);
/// The same with one value. For a mask of bytes, every sixteenth is 0.
void fill_with(void* data, std::int64_t size, DataType type, float value);

/// Weights and gradients of one type, each in a View of its own, as a training code has them.
struct Model {
  Sizes sizes;
  DataType type;
  std::vector<fusestep::AnyView> weights;
  std::vector<fusestep::AnyView> gradients;
  std::vector<fusestep::TensorOptions> tensor_options{sizes.size()};

  explicit Model(Sizes tensor_sizes, DataType number_type = DataType::float32);

  /// Gives each cell two bounds, and a byte of a mask.
  void add_cell_limits();

  [[nodiscard]] fusestep::Group group(const fusestep::Rule& rule,
                                      const fusestep::GroupOptions& options = {}) const;
  [[nodiscard]] static std::string name_of(std::size_t tensor) { return std::to_string(tensor); }
};

}  // namespace bench
