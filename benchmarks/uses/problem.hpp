// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "uses/use.hpp"

#include <Kokkos_Core.hpp>

#include <array>
#include <cstdint>
#include <iosfwd>
#include <optional>
#include <random>
#include <vector>

namespace bench {

using Triple = std::array<std::int64_t, 3>;

struct Array {
  std::byte* data;
  DataType type;  ///< uint8 for a mask
  bool is_complex;
  Triple shape;
  Triple strides;  ///< in elements

  [[nodiscard]] std::int64_t element_bytes() const;
  /// The size of the cache lines that hold its elements.
  [[nodiscard]] double bytes_in_lines() const;
};

/// The caller's arrays of one tensor: its weight, gradient, lower and upper bound, and factor.
using Tensor = std::array<std::optional<Array>, 5>;
inline constexpr std::array array_roles{"weight", "gradient", "lower_bound", "upper_bound",
                                        "step_factor"};

/// The memory of every problem in turn. Fresh pages would take longer than the timing.
using Arena = Kokkos::View<std::byte*>;

/// The bytes of an Arena for problems of about so many weights.
std::int64_t arena_bytes(std::int64_t weights);

/// A use, with arrays whose shapes are drawn at random.
struct Problem {
  Use use;
  std::vector<Tensor> tensors;
  std::int64_t weights = 0;  ///< a complex number counts as two

  Problem(Use its_use, std::int64_t about, const Arena& arena, std::mt19937& random);

  /// What one update must read and write, counting whole cache lines.
  [[nodiscard]] double traffic() const;
  /// One line, from which benchmarks/peers/uses.py makes the same problem.
  void write_json(std::ostream& out, const Arena& arena, bool is_large) const;
};

}  // namespace bench
