// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/data_type.hpp>
#include <fusestep/group.hpp>

#include <cstdint>
#include <random>
#include <string>
#include <vector>

namespace bench {

using fusestep::detail::DataType;

/// How a field of three axes lies in memory.
enum class Lie : std::uint8_t {
  absent,
  dense,
  in_ghost_cells,
  one_of_three,  ///< a component of a vector field
  transposed,    ///< the first index runs fastest
  along_slowest_axis,
  along_fastest_axis  ///< a profile, as the one before
};

enum class Shape : std::uint8_t {
  box,
  short_rows,
  tiny_blocks,
  matrix,
  power_of_two,  ///< a matrix whose rows and columns all meet in a few sets of the cache
  many_tensors
};

/// One way to use an element-wise rule. It starts as plain AdamW.
struct Use {
  std::string name{};
  std::string rule = "adamw";  ///< or adam_l2, amsgrad, tiny_eps, lion, sgd, lamb, schedule_free
  DataType type = DataType::float32;
  bool is_complex = false;
  fusestep::Master master = fusestep::Master::float32;
  fusestep::Moments moments = fusestep::Moments::full;
  Shape shape = Shape::box;
  Lie weight = Lie::dense;
  Lie gradient = Lie::dense;
  Lie bounds = Lie::absent;
  Lie factor = Lie::absent;
  bool factor_is_mask = false;
  bool has_group_bounds = false;
  bool clips = false;
  bool scales_loss = false;
  bool averages = false;
  bool zeroes_gradients = false;
  bool takes_norms = false;
  int calls = 1;  ///< in an accumulation window
};

// The values that every interface gives to those options.
inline constexpr double use_rate = 1e-6, use_decay = 0.01, use_tiny_eps = 1e-20, use_bound = 1;
inline constexpr double use_loss_scale = 8;

/// Returns the likely pairs of rules and options, and `drawn_pairs` others. With `singles`, it
/// begins with each rule and option alone.
std::vector<Use> list_uses(bool singles, int drawn_pairs, std::mt19937& random);

}  // namespace bench
