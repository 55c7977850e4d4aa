// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "kernels/rule_kind.hpp"
#include "kernels/tables.hpp"
#include "state/settings.hpp"

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// The table of a tensor's arrays. Allocation, sharding, checkpoints and the bindings read it, and
// so know no rule.

namespace fusestep::detail {

/// Whose memory holds an array.
enum class Home : std::uint8_t {
  library,
  window,  ///< the library's too, but only while it accumulates; see state/window.hpp
  caller
};

struct ArrayRow {
  TensorArray array = TensorArray::weight;
  std::string name{};
  Extent extent = Extent::weight;
  /// As it is stored. int8 stands for a CodedMoment, and int16 for a remainder.
  DataType format{};
  /// As a file and `read_state` have it.
  DataType plain_type{};
  bool starts_as_weight = false;  ///< or else as zeros
  Home home = Home::library;
  /// The copies of an array are consecutive rows, and lie `copy_stride` apart. Their names end in
  /// their numbers.
  std::int64_t copy = 0;
  std::int64_t copies = 1;

  [[nodiscard]] bool is_of_rule() const { return array < TensorArray::master; }
  bool operator==(const ArrayRow&) const = default;
};

/// Many tensors share one.
struct ArrayTable {
  const RuleForm* form = nullptr;
  DataType moment_type{};  ///< of the rule's arrays of the weight's extent that start as zeros
  Master master = Master::none;
  bool callers_count = false;  ///< the caller keeps the count of updates too
  std::vector<ArrayRow> rows{};

  /// Both return null for an array that the tensor lacks. The first finds its first copy.
  [[nodiscard]] const ArrayRow* find(TensorArray array) const;
  [[nodiscard]] const ArrayRow* find(std::string_view name) const;
  bool operator==(const ArrayTable&) const = default;
};

/// The name of an array that is not a rule's.
std::string_view name_beside_state(TensorArray array);

/// `of_caller` names the arrays that the caller holds.
ArrayTable make_array_table(const GroupEntry& group, DataType weight_type, const TensorShape& shape,
                            const std::optional<std::vector<std::string>>& of_caller);

}  // namespace fusestep::detail
