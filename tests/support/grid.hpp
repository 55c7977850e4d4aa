// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "support/problem.hpp"
#include "support/verdict.hpp"

#include <array>
#include <cstdint>
#include <string>

namespace fusestep::test {

/// One rank's view of fields that are divided into uneven blocks. Rank r holds block r modulo the
/// number of blocks. A field is a tensor whose name ends in ".0"; other tensors are replicated.
class Grid {
 public:
  static constexpr std::array<std::int64_t, 3> shape{5, 3, 7};
  static constexpr std::size_t size = 105;

  /// `parts` is the number of blocks along each axis.
  Grid(std::array<int, 3> parts, int rank);

  [[nodiscard]] static bool is_field(const std::string& name);
  [[nodiscard]] bool holds(std::size_t cell) const;

  // Each `mine` returns this rank's part of its argument.
  [[nodiscard]] Problem mine(Problem whole) const;
  [[nodiscard]] Values mine(const Values& field) const;
  /// Also takes Gradients, which is the same type.
  [[nodiscard]] Readout mine(Readout arrays) const;

 private:
  Shape offsets_;
  Shape extents_;
};

/// Gives the problem's fields their shape.
Problem with_fields(Problem problem);

}  // namespace fusestep::test
