// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../rules/fields.hpp"

#include <fusestep/rules.hpp>

#include <cstddef>
#include <cstdint>
#include <span>

namespace fusestep::detail {

class Device;
struct Batch;
struct Matrix;
struct Tables;

/// A rule as the rest of the library sees it: its settings, its state and its kernels.
struct RuleKind {
  using Launch = void (*)(const Device&, const Tables&, const Batch&);
  using MatrixLaunch = void (*)(const Device&, const Tables&, const Matrix&, const Rule&,
                                void* workspace);

  std::string_view name{};
  Fields fields{};
  std::span<const StateArray> state{};
  std::size_t lr_offset = 0;
  std::int64_t step_bytes = 0;  ///< room for its Step in either arithmetic
  Launch prepare = nullptr;
  Launch find_directions = nullptr;  ///< only for a rule with trust ratios
  Launch update = nullptr;
  /// In place of `update`, for a rule that works on whole matrices.
  MatrixLaunch update_matrix = nullptr;
};

/// The kind that runs these settings. Throws if this build has none.
const RuleKind& kind_of(const Rule& rule);

}  // namespace fusestep::detail
