// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/rule_declaration.hpp>

#include <cstdint>

// A rule with a member `search()` has no passes. All its tensors share one line search.

namespace fusestep::detail {

/// The state of each tensor in a search. All but the first hold numbers in the search's units.
struct SearchArrays {
  static constexpr int accepted = 0;   ///< the weights from which the line search starts
  static constexpr int gradients = 1;  ///< there and at the latest trial
  static constexpr int steps = 2;
  static constexpr int changes = 3;  ///< of the gradient, over each step
  static constexpr StateArray state[] = {{.name = "accepted_weight", .starts_as_weight = true},
                                         {.name = "gradient"},
                                         {.name = "step"},
                                         {.name = "gradient_change"}};
};

struct SearchSettings {
  std::int64_t history = 1;
  bool is_narrow = false;
  bool is_dense = false;  ///< it keeps the inverse Hessian itself
  double tolerance = 0;
  std::int64_t max_evaluations = 0;

  /// One pair is spare, so that a trial that is rejected destroys nothing.
  [[nodiscard]] std::int64_t copies_of(int array) const {
    return array == SearchArrays::accepted ? 1 : array == SearchArrays::gradients ? 2 : history + 1;
  }
  bool operator==(const SearchSettings&) const = default;
};

template <class Rule>
concept Searches = requires(const Rule rule) { rule.search(); };

}  // namespace fusestep::detail
