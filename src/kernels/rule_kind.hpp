// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../rules/search_settings.hpp"
#include "../settings/fields.hpp"
#include "tables.hpp"

#include <fusestep/rules.hpp>

#include <cstddef>
#include <cstdint>
#include <span>

// A rule with its types hidden, as the rest of the library sees it.

namespace fusestep::detail {

class Device;
struct RuleForm;

/// Room in the type of the arithmetic. A tensor's element i lies at its MatrixRecord::in_workspace,
/// plus i, minus `first`.
struct Workspace {
  void* data = nullptr;
  std::int64_t size = 0;
  std::int64_t first = 0;
};

/// How many elements further on than usual a CPU prefetches the state.
struct StateLead {
  std::int32_t of_all = 0;
  /// With CachedPasses, a pass without the gradient finds its own state in the cache. It asks for
  /// the first array of the next tensors instead.
  std::int32_t to_next = 0;
};

/// The tensors that one launch serves: those of one form, arithmetic type and kind of moments. For
/// a form with a pass over whole matrices, they also share a group and a shape.
struct Batch {
  const RuleForm* form = nullptr;
  DataType arithmetic{};
  bool has_coded_moments = false;
  Range members{};               ///< in Tables::members
  Range chunks{};                ///< in Tables::chunks
  std::int64_t most_chunks = 0;  ///< of any one tensor
  Span<SumPair> totals{};        ///< the latest pass's sums, for each member
  LineSums line_sums{};
  Workspace workspace{};
  StateLead lead{};
};

/// A MatrixPass.
struct MatrixKind {
  void (*run)(const Device&, DataType arithmetic, const MatrixBatch&);
  std::int64_t (*scratch_bytes)(DataType arithmetic, std::int64_t rows, std::int64_t columns);
  std::int64_t (*max_block_size)(const SettingsBytes&);
  double (*cost)(double short_side, double long_side);
  bool waits_for_device;
};

struct PassKind {
  using Launch = void (*)(const Device&, const Tables&, const Batch&);

  Pass pass{};
  Launch apply = nullptr;
  Launch finish = nullptr;
  bool is_on_matrices = false;  ///< it is the form's `matrices`

  [[nodiscard]] bool is_sweep() const { return apply != nullptr && pass.over == Extent::weight; }
};

/// The state and the kernels that a rule has for some tensors.
struct RuleForm {
  std::span<const StateArray> state{};
  std::int64_t step_bytes = 0;  ///< room for its Step in either arithmetic
  PassKind::Launch prepare = nullptr;
  std::span<const PassKind> passes{};
  PassKind::Launch evaluate = nullptr;  ///< puts the rule's own averages in the weights' place
  bool has_trust_ratio = false;
  bool has_lines = false;                ///< it has state or sums for rows or columns
  const MatrixKind* matrices = nullptr;  ///< if it works on whole matrices or blocks
  bool needs_shape = false;              ///< its tensors need a MatrixRecord
};

struct RuleKind {
  std::string_view name{};
  Fields fields{};
  std::size_t lr_offset = 0;
  const RuleForm& (*form_for)(const SettingsBytes&, const TensorShape&) = nullptr;
  /// Gradients below the result hardly move the weights, because of an `eps` that the user has left
  /// at its default. It is 0 if there are no such gradients.
  double (*tiny_gradient)(const SettingsBytes&) = nullptr;
  bool has_own_average = false;
  /// Settings that earlier releases lacked, with the values that those behaved as having.
  NamedNumbers (*former_settings)() = nullptr;
  SearchSettings (*search)(const SettingsBytes&) =
      nullptr;  ///< if it searches; it then has no `lr`
};

/// The one form of all rules that search.
const RuleForm& form_for_search(const SettingsBytes& settings, const TensorShape& shape);

/// The kind that runs these settings. Throws if this build has none.
const RuleKind& kind_of(const Rule& rule);

}  // namespace fusestep::detail
