// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../rules/fields.hpp"

#include <fusestep/rules.hpp>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

namespace fusestep::detail {

class Device;
struct Batch;
struct Matrix;
struct Tables;

/// A rule as the rest of the library sees it: its settings, its state and its kernels.
struct RuleKind {
  using Launch = void (*)(const Device&, const Tables&, const Batch&);
  /// Calls a function that changes the weights of that matrix.
  using AroundUpdate = std::function<void(const Matrix&, const std::function<void()>&)>;
  /// For matrices of one group, shape and arithmetic.
  using MatrixLaunch = void (*)(const Device&, const Tables&, std::span<const Matrix>, const Rule&,
                                void* workspace, const AroundUpdate&);

  std::string_view name{};
  Fields fields{};
  std::span<const StateArray> state{};
  std::size_t lr_offset = 0;
  std::int64_t step_bytes = 0;  ///< room for its Step in either arithmetic
  Launch prepare = nullptr;
  Launch find_directions = nullptr;  ///< only for a rule with trust ratios
  Launch update = nullptr;
  /// In place of `update`, for a rule that works on whole matrices.
  MatrixLaunch update_matrices = nullptr;
  /// Gradients below the result hardly move the weights, because of an `eps` that the user has left
  /// at its default. It is 0 if there are no such gradients.
  double (*tiny_gradient)(const SettingsBytes&) = nullptr;
};

/// The kind that runs these settings. Throws if this build has none.
const RuleKind& kind_of(const Rule& rule);

}  // namespace fusestep::detail
