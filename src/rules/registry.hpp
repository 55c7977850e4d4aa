// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "rules/fields.hpp"

#include <fusestep/rules.hpp>

#include <cstddef>
#include <span>
#include <string_view>

namespace fusestep::detail {

class Device;
struct Batch;
struct Matrix;
struct Tables;

/// A rule as the rest of the library sees it: its settings, its state and its kernels.
struct RuleKind {
  using Launch = void (*)(const Device&, const Tables&, const Batch&);

  std::string_view name;
  Fields fields;
  std::size_t lr_offset = 0;
  int moment_count = 0;
  bool (*serves)(const Rule&) = nullptr;
  Launch prepare = nullptr;
  Launch find_directions = nullptr;  ///< only for a rule with trust ratios
  Launch update = nullptr;
  /// In place of `update`, for a rule that works on whole matrices.
  void (*update_matrix)(const Device&, const Tables&, const Matrix&, const Rule&,
                        void* workspace) = nullptr;
};

std::span<const RuleKind> rule_kinds();

/// The index in `rule_kinds` of the kind that runs these settings.
int kind_of(const Rule& rule);

}  // namespace fusestep::detail
