// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/any_view.hpp>
#include <fusestep/rules.hpp>

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace fusestep {

// Checkpoints hold the numbers of the enumerators in this file.

enum class Decay : std::uint8_t { constant = 0, linear = 1, cosine = 2, polynomial = 3 };

/// A factor on a rule's `lr`, from n, the number of steps the optimizer has applied before this
/// one. It is (n + 1) / warmup_steps during warm-up, and 1 for the next `stable_steps`. Then x goes
/// from 0 to 1 until `total_steps`, and the factor is final_factor + (1 - final_factor) * d, where
/// d is 1, 1 - x, (1 + cos(pi x)) / 2 or (1 - x)^power.
struct Schedule {
  Decay decay = Decay::constant;
  std::int64_t warmup_steps = 0;
  std::int64_t total_steps = 0;  ///< of all three phases; above the first two unless constant
  double final_factor = 0;       ///< in [0, 1]
  double power = 1;              ///< above 0
  std::int64_t stable_steps = 0;
};

/// What stands behind 16-bit weights. fp32 and fp64 weights ignore it.
enum class Master : std::uint8_t {
  float32 = 0,              ///< an fp32 copy, which the weight is rounded from
  remainder = 1,            ///< bf16 only: 16 more bits that rebuild the fp32 master exactly
  stochastic_rounding = 2,  ///< bf16 only: no master; the update is rounded at random
  none = 3                  ///< no master; the update is rounded to nearest
};

/// How a rule's moments are held.
enum class Moments : std::uint8_t {
  full = 0,     ///< fp32, or fp64 for fp64 weights
  int8 = 1,     ///< 8-bit codes; tensors under 4,096 elements and fp64 tensors keep full moments
  bfloat16 = 2  ///< rounded at random; fp64 tensors keep full moments
};

/// An exponential moving average e of each weight p. It starts as the weight, and after a tensor's
/// n-th update it becomes d * e + (1 - d) * p.
struct Average {
  double decay = 0.999;  ///< d, in [0, 1]
  bool warmup = false;   ///< d is at most (1 + n) / (10 + n)
};

struct GroupOptions {
  Schedule schedule{};
  /// An updated weight is clamped to these before any rounding to 16 bits.
  double lower_bound = -std::numeric_limits<double>::infinity();
  double upper_bound = std::numeric_limits<double>::infinity();
  Master master = Master::float32;   ///< fixed once the group is in an optimizer
  Moments moments = Moments::full;   ///< likewise
  std::optional<Average> average{};  ///< whether there is one is fixed too
  /// Lets the caller edit 16-bit weights between steps. A master is then kept only where it still
  /// rounds to its weight, and elsewhere starts again from the weight. Fixed too.
  bool master_follows_weight = false;
};

/// This rank's block of a tensor that the caller has divided among ranks. The blocks must cover the
/// tensor once, and may be empty. Several ranks may hold the very same block.
struct Piece {
  std::vector<std::int64_t> global_shape{};
  std::int64_t offset = 0;  ///< of its first row, if only the first axis is divided
  /// In place of `offset`: the global index of its first element, on each axis.
  std::vector<std::int64_t> offsets{};
};

struct TensorOptions {
  bool use_weight_decay = true;  ///< false exempts the tensor from its rule's decay
  bool use_trust_ratio = true;   ///< false makes LAMB's ratio 1
  std::optional<Piece> piece{};

  // Views of the weight's shape, with a gradient's type. Every step reads them anew.

  AnyView lower_bound{};  ///< of each cell, applied after the group's bounds
  AnyView upper_bound{};
  AnyView step_factor{};  ///< on each cell's step; 0 leaves the cell exactly as it is
};

namespace detail {
struct GroupDescription {
  struct Tensor {
    std::string name;
    AnyView weight;
    AnyView gradient;
    TensorOptions options;
    std::uint8_t callers_arrays = 0;  ///< see src/state/callers_state.hpp
  };
  std::string name;
  Rule rule;
  GroupOptions options;
  std::vector<Tensor> tensors{};
};
}  // namespace detail

/// Named tensors that share one rule and its settings. A group is only a description: it is checked
/// when an optimizer copies it in, so that all ranks of a sharded one raise the same error.
class Group {
 public:
  Group(std::string name, const Rule& rule, const GroupOptions& options = {})
      : description_{.name = std::move(name), .rule = rule, .options = options} {}

  /// `weight` and `gradient` are Views of one shape, each with any strides. The gradient has
  /// the weight's type, or is fp32 for 16-bit weights. With `{}` for the gradient, the tensor has
  /// none until `rebind` gives it one, of the weight's type.
  Group& add(std::string name, AnyView weight, AnyView gradient, TensorOptions options = {}) {
    description_.tensors.push_back({.name = std::move(name),
                                    .weight = std::move(weight),
                                    .gradient = std::move(gradient),
                                    .options = std::move(options)});
    return *this;
  }

  // These serve the library and are not part of the interface.
  [[nodiscard]] const detail::GroupDescription& impl_description() const { return description_; }
  [[nodiscard]] detail::GroupDescription& impl_description() { return description_; }

 private:
  detail::GroupDescription description_;
};

}  // namespace fusestep
