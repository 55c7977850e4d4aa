// SPDX-License-Identifier: Apache-2.0
#include "uses/problem.hpp"

#include "model.hpp"

#include "formats/weights.hpp"
#include "plan/range.hpp"
#include "state/view_checks.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <iomanip>
#include <ostream>
#include <stdexcept>
#include <utility>

namespace bench {
namespace {

namespace detail = fusestep::detail;

constexpr std::int64_t line_bytes = 64;
constexpr std::int64_t ghost_layers = 2;

std::vector<Triple> draw_shapes(Shape shape, std::int64_t cells, std::mt19937& random) {
  const auto near = [&](double size) {
    const double factor = std::uniform_real_distribution(0.7, 1.4)(random);
    return std::max<std::int64_t>(2, std::llround(size * factor));
  };
  const auto ending_in = [&](std::int64_t middle, std::int64_t last) {
    return Triple{std::max<std::int64_t>(2, cells / (middle * last)), middle, last};
  };
  if (shape == Shape::many_tensors) {
    std::vector<Triple> all;
    for (std::int64_t left = cells; left > 0; left -= all.back()[2])
      all.push_back({1, 1, 1 + static_cast<std::int64_t>(random() % 4096)});
    return all;
  }
  if (shape == Shape::tiny_blocks) return {ending_in(3, 3)};
  if (shape == Shape::matrix) return {ending_in(1, near(std::sqrt(cells)))};
  if (shape == Shape::power_of_two) {
    const auto all = std::bit_floor(static_cast<std::uint64_t>(cells * 7 / 5));
    const auto side = static_cast<std::int64_t>(std::uint64_t{1} << (std::bit_width(all) / 2));
    return {{static_cast<std::int64_t>(all) / side, 1, side}};
  }
  const std::int64_t last = shape == Shape::short_rows ? 4 : near(std::cbrt(cells));
  return {ending_in(near(std::sqrt(cells / last)), last)};
}

/// Hands out parts of an arena, and fills them.
class Allocator {
 public:
  explicit Allocator(const Arena& arena) : arena_(arena) {}

  /// Without a `value`, the array gets small random numbers.
  std::optional<Array> make(Lie lie, const Triple& shape, DataType type, bool is_complex,
                            std::optional<float> value = {}) {
    if (lie == Lie::absent) return std::nullopt;
    Array array{arena_.data() + used_, type, is_complex, shape, strides_for(lie, shape)};
    std::int64_t before = 0;
    std::int64_t span = 1;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (lie == Lie::in_ghost_cells) before += ghost_layers * array.strides.at(axis);
      span += (shape.at(axis) - 1) * array.strides.at(axis);
    }
    array.data += before * array.element_bytes();
    // The gap is that of a View's header.
    used_ += detail::round_up((before + span) * array.element_bytes(), line_bytes) + 2 * line_bytes;
    if (std::cmp_greater(used_, arena_.size())) throw std::logic_error("the arena is too small");
    const std::int64_t numbers = span * (is_complex ? 2 : 1);
    if (!value) {
      fill_randomly(array.data, numbers, type);
    } else {
      fill_with(array.data, numbers, type, *value);
    }
    return array;
  }

 private:
  static Triple strides_for(Lie lie, const Triple& shape) {
    const auto [first, middle, last] = shape;
    switch (lie) {
      case Lie::in_ghost_cells:
        return {(middle + 2 * ghost_layers) * (last + 2 * ghost_layers), last + 2 * ghost_layers,
                1};
      case Lie::one_of_three: return {3 * middle * last, 3 * last, 3};
      case Lie::transposed: return {1, first, first * middle};
      case Lie::along_slowest_axis: return {1, 0, 0};
      case Lie::along_fastest_axis: return {0, 0, 1};
      default: return {middle * last, last, 1};
    }
  }

  const Arena& arena_;
  std::int64_t used_ = 0;
};

double traffic_of(const Use& use, const Tensor& tensor) {
  const auto bytes = [&](std::size_t role) {
    return tensor.at(role) ? tensor.at(role)->bytes_in_lines() : 0;
  };
  const Triple& shape = tensor[0]->shape;
  const auto count = static_cast<double>(shape[0] * shape[1] * shape[2] * (use.is_complex ? 2 : 1));
  const bool is_double = use.type == DataType::float64;
  const double full = count * (is_double ? 8 : 4);
  const double moment = is_double                                                 ? full
                        : use.moments == fusestep::Moments::bfloat16              ? 2 * count
                        : use.moments == fusestep::Moments::int8 && count >= 4096 ? count * 17 / 16
                                                                                  : full;
  const double state = use.rule == "lion" || use.rule == "sgd" ? moment
                       : use.rule == "schedule_free"           ? moment + full
                       : use.rule == "amsgrad"                 ? 3 * moment
                                                               : 2 * moment;
  const bool is_narrow = detail::is_16_bit_float(use.type);
  const double weight =
      bytes(0) + (is_narrow ? count * static_cast<double>(detail::master_bytes(use.master)) : 0);
  const double gradient = use.calls > 1 ? full : bytes(1);

  double all = gradient + 2 * (weight + state) + bytes(2) + bytes(3) + bytes(4);
  if (use.calls > 1) all += use.calls * (bytes(1) + 2 * full);
  if (use.zeroes_gradients) all += use.calls * bytes(1);
  if (use.clips || use.scales_loss) all += gradient + bytes(4);
  if (use.averages) all += 2 * full;
  if (use.rule == "lamb") all += weight + state + bytes(4);
  return all;
}

}  // namespace

std::int64_t Array::element_bytes() const { return size_of(type) * (is_complex ? 2 : 1); }

double Array::bytes_in_lines() const {
  std::array<std::size_t, 3> axes{0, 1, 2};
  std::ranges::sort(axes, {}, [&](std::size_t axis) { return strides.at(axis); });
  std::int64_t run = element_bytes();
  std::int64_t runs = 1;
  for (const std::size_t axis : axes) {
    const std::int64_t step = strides.at(axis) * element_bytes();
    if (runs == 1 && step < run + line_bytes) {
      run += step * (shape.at(axis) - 1);
    } else if (step > 0) {
      runs *= shape.at(axis);
    }
  }
  return static_cast<double>(runs * (run + line_bytes - element_bytes()));
}

std::int64_t arena_bytes(std::int64_t weights) { return 64 * weights + (std::int64_t{1} << 20); }

Problem::Problem(Use its_use, std::int64_t about, const Arena& arena, std::mt19937& random)
    : use(std::move(its_use)) {
  const std::int64_t parts = use.is_complex ? 2 : 1;
  const DataType real = detail::arithmetic_type(use.type);
  const std::vector<Triple> shapes = draw_shapes(use.shape, about / parts, random);
  // A program gives all its dense arrays the weight's layout.
  const auto like_weight = [&](Lie lie) {
    return lie == Lie::dense && use.weight == Lie::transposed ? Lie::transposed : lie;
  };
  Allocator allocator(arena);
  for (const Triple& shape : shapes) {
    tensors.push_back({allocator.make(use.weight, shape, use.type, use.is_complex),
                       allocator.make(use.gradient, shape, use.type, use.is_complex),
                       allocator.make(like_weight(use.bounds), shape, real, false, -use_bound),
                       allocator.make(like_weight(use.bounds), shape, real, false, use_bound),
                       allocator.make(like_weight(use.factor), shape,
                                      use.factor_is_mask ? DataType::uint8 : real, false, 1)});
    weights += shape[0] * shape[1] * shape[2] * parts;
  }
}

double Problem::traffic() const {
  double all = 0;
  for (const Tensor& tensor : tensors) all += traffic_of(use, tensor);
  return all;
}

void Problem::write_json(std::ostream& out, const Arena& arena, bool is_large) const {
  const auto field = [&](const char* key, const auto& value) {
    out << std::quoted(key) << ": " << value << ", ";
  };
  const auto triple = [&](const char* key, const Triple& values) {
    out << std::quoted(key) << ": [" << values[0] << ", " << values[1] << ", " << values[2]
        << "], ";
  };
  out << std::boolalpha << '{';
  field("name", std::quoted(use.name));
  field("rule", std::quoted(use.rule));
  field("is_large", is_large);
  field("weights", weights);
  field("traffic", traffic());
  field("master", static_cast<int>(use.master));
  field("moments", static_cast<int>(use.moments));
  field("has_group_bounds", use.has_group_bounds);
  field("clips", use.clips);
  field("scales_loss", use.scales_loss);
  field("averages", use.averages);
  field("zeroes_gradients", use.zeroes_gradients);
  field("takes_norms", use.takes_norms);
  field("calls", use.calls);
  out << "\"tensors\": [";
  for (const Tensor& tensor : tensors) {
    out << (&tensor == tensors.data() ? "{" : ", {");
    for (std::size_t role = 0; role < tensor.size(); ++role) {
      if (!tensor.at(role)) continue;
      const Array& array = *tensor.at(role);
      out << (role == 0 ? "" : ", ") << std::quoted(array_roles.at(role)) << ": {";
      triple("shape", array.shape);
      triple("strides", array.strides);
      field("offset", array.data - arena.data());
      out << "\"type\": "
          << std::quoted(array.is_complex ? "complex64" : detail::to_text(array.type)) << '}';
    }
    out << '}';
  }
  out << "]}\n";
}

}  // namespace bench
