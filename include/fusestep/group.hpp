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

// begin generated in_cpp.declarations: Decay Schedule Master Moments Matrices Average GroupOptions
/// The curve along which a schedule lowers the learning rate.
enum class Decay : std::uint8_t {
  constant,
  linear,
  cosine,
  polynomial,
};

/// A factor on the rule's `lr` that changes over time. It has three phases, and follows n, the
/// number of steps that the optimizer has applied so far.
///
/// During warm-up the factor is `(n + 1) / warmup_steps`. It is then 1 for `stable_steps` steps.
/// Last it decays as `final_factor + (1 - final_factor) * d`, while x goes from 0 to 1, which it
/// reaches at `total_steps`. d is 1 for constant, `1 - x` for linear, `(1 + cos(pi * x)) / 2` for
/// cosine and `(1 - x)^power` for polynomial decay.
struct Schedule {
  Decay decay = Decay::constant;
  std::int64_t warmup_steps = 0;
  /// The length of all three phases. Unless the decay is constant, it must exceed the first two.
  std::int64_t total_steps = 0;
  /// The factor at the end, in [0, 1].
  double final_factor = 0;
  /// The exponent of polynomial decay, above 0.
  double power = 1;
  std::int64_t stable_steps = 0;
};

/// How 16-bit weights keep updates that are too small for 16 bits. A master is a full-precision
/// copy of the weight, which the rule updates. fp32 and fp64 weights ignore this choice.
enum class Master : std::uint8_t {
  /// An fp32 copy, which the weight is rounded from.
  float32,
  /// For bf16: 16 more bits that rebuild the fp32 master exactly.
  remainder,
  /// For bf16: no master, and the update is rounded at random.
  stochastic_rounding,
  /// No master, and the update is rounded to nearest.
  none,
};

/// The precision in which a rule's moments are stored.
enum class Moments : std::uint8_t {
  /// fp32, or fp64 for fp64 weights.
  full,
  /// 8-bit codes. Tensors under 4,096 elements and fp64 tensors keep full moments.
  int8,
  /// bf16, rounded at random. fp64 tensors keep full moments.
  bfloat16,
};

/// How Muon and SOAP see a tensor of three axes or more.
enum class Matrices : std::uint8_t {
  /// Four axes or more are a filter. Three are refused.
  automatic,
  /// The last two axes are a matrix, and the others count the matrices.
  stack,
  /// One matrix: the first axis against all the others.
  filter,
  /// The stack's axes come last, as is usual in Fortran. The first two are a matrix.
  stack_last,
};

/// An exponential moving average e of each weight p. It equals the weight until a tensor's first
/// update, and after the n-th it becomes `d * e + (1 - d) * p`.
struct Average {
  /// The average's decay d, in [0, 1].
  double decay = 0.999;
  /// Limits that decay to (1 + n) / (10 + n) at the n-th update, so early averages move faster.
  bool warmup = false;
};

/// A group's settings apart from its rule.
struct GroupOptions {
  Schedule schedule{};
  /// Each updated weight is clamped to at least this, before any rounding to 16 bits.
  double lower_bound = -std::numeric_limits<double>::infinity();
  /// Each updated weight is clamped to at most this, before any rounding to 16 bits.
  double upper_bound = std::numeric_limits<double>::infinity();
  /// How 16-bit weights keep small updates. It cannot change in a live optimizer.
  Master master = Master::float32;
  /// The precision of the rule's moments. It cannot change in a live optimizer.
  Moments moments = Moments::full;
  /// Keeps an average of each weight. It cannot be turned on or off once the group is in an
  /// optimizer.
  std::optional<Average> average{};
  /// Where a master no longer rounds to its 16-bit weight, a step restarts it from the weight.
  /// Without this, a step undoes your edits instead. It cannot change in a live optimizer.
  bool master_follows_weight = true;
};

// end generated

/// This rank's block of a tensor that you have divided among ranks. The blocks must cover the
/// tensor without gaps or partial overlaps. A block may be empty, and several ranks may hold the
/// same block.
struct Piece {
  std::vector<std::int64_t> global_shape{};  ///< the shape of the whole tensor
  /// The global index of the block's first row, if only the first axis is divided.
  std::int64_t offset = 0;
  /// The global index of the block's first element on each axis. Give this or `offset`.
  std::vector<std::int64_t> offsets{};
};

// begin generated in_cpp.declarations: TensorOptions
/// The settings of one tensor. The bounds and `step_factor` are optional arrays of the weight's
/// shape, with any type that its gradient may have; `step_factor` may also hold bools or integers.
/// Every step reads their current values.
struct TensorOptions {
  /// Turn it off to exempt the tensor from its rule's decay.
  bool use_weight_decay = true;
  /// Turn it off to make LAMB's ratio 1.
  bool use_trust_ratio = true;
  /// Set it if the array is one block of a larger tensor.
  std::optional<Piece> piece{};
  /// A lower bound for each cell, applied after the group's bounds.
  AnyView lower_bound{};
  /// An upper bound for each cell, applied after the group's bounds.
  AnyView upper_bound{};
  /// Multiplies each cell's update, or in a search preconditions it. 0 freezes the cell, and hides
  /// its gradient.
  AnyView step_factor{};
  /// For Muon and SOAP: whether three axes or more are a stack of matrices or a filter.
  Matrices matrices = Matrices::automatic;
};

// end generated

namespace detail {
struct GroupDescription {
  struct Tensor {
    std::string name;
    AnyView weight;
    AnyView gradient;
    TensorOptions options;
    /// The names of the arrays that the caller offers to hold; see src/state/callers_state.hpp.
    std::optional<std::vector<std::string>> callers_arrays{};
  };
  std::string name;
  Rule rule;
  GroupOptions options;
  std::vector<Tensor> tensors{};
};
}  // namespace detail

/// Named tensors that share one rule and its settings. A group is only a description. It is checked
/// when an optimizer copies it in, so that all ranks of a sharded optimizer raise the same error.
class Group {
 public:
  /// Makes an empty group. `rule` is a rule's settings, such as `Adam{.lr = 0.01}`.
  Group(std::string name, const Rule& rule, const GroupOptions& options = {})
      : description_{.name = std::move(name), .rule = rule, .options = options} {}

  /// Adds a tensor. `weight` and `gradient` are Views of the same shape, with any strides. The
  /// gradient has the weight's type, or may be fp32 for 16-bit weights. With `{}` for the gradient,
  /// the tensor has none until Optimizer::rebind gives it one, which must have the weight's type.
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
