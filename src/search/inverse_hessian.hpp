// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "search/numbers.hpp"
#include "search/sweeps.hpp"

#include <memory>
#include <span>
#include <string_view>
#include <vector>

namespace fusestep::detail {

/// An array of doubles that belongs to a search as a whole.
struct SearchArray {
  std::string_view name;
  std::vector<std::int64_t> shape;
  double* data;  ///< the first of the owned elements
  Range owned;
  /// Then each rank has a part in device memory. Otherwise each has all of it, on the host.
  bool is_divided = false;
};

/// How a rule forms its direction. While SearchNumbers::pairs is 0 it knows nothing, and the
/// direction is minus `scale` times the gradient.
class InverseHessian {
 public:
  struct Direction {
    double of_gradient = 0;
    std::vector<Pair> pairs{};
  };

  InverseHessian() = default;
  InverseHessian(const InverseHessian&) = delete;
  InverseHessian& operator=(const InverseHessian&) = delete;
  virtual ~InverseHessian() = default;

  /// The pairs whose products with the gradient it needs, from the oldest.
  [[nodiscard]] virtual std::vector<Pair> pairs(const SearchNumbers& numbers) const = 0;
  [[nodiscard]] virtual std::int64_t spare_slot(const SearchNumbers& numbers) const = 0;
  /// Takes the evaluation that has just been accepted, with or without its pair. If a whole step
  /// along the new direction d is often too long, it returns -g.d, and otherwise 0. Collective.
  virtual double update(const OptimizerState& state, SearchNumbers& numbers,
                        const Evaluation& evaluation, bool keeps_pair) = 0;
  /// From the accepted point.
  [[nodiscard]] virtual Direction direction(const SearchNumbers& numbers) const = 0;
  [[nodiscard]] virtual std::vector<SearchArray> arrays() = 0;
};

std::unique_ptr<InverseHessian> make_lbfgs(std::int64_t history);

/// Throws on all ranks unless each has the memory for its part of the matrix. Collective.
void check_matrix_fits(const OptimizerState& state, const TensorList& list);
std::unique_ptr<InverseHessian> make_broyden(const OptimizerState& state, const TensorList& list,
                                             std::span<const TensorRecord> records);

}  // namespace fusestep::detail
