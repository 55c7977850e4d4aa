// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "checkpoint/catalog.hpp"
#include "checkpoint/ranks.hpp"
#include "checkpoint/slice.hpp"
#include "step/state_access.hpp"

#include <fusestep/checkpoint.hpp>

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

// What saving and loading share: an optimizer's parts in the terms of src/checkpoint.

namespace fusestep::detail {

/// The name in a file of each Array.
std::string_view kind_name(Array array);
inline constexpr std::array moment_arrays{Array::first_moment, Array::second_moment,
                                          Array::max_second_moment};

// The attributes of a tensor's weight, and of a group.
inline constexpr const char* group_attribute = "group";
inline constexpr const char* steps_attribute = "steps";
inline constexpr const char* rule_attribute = "rule";
/// On a tensor with 8-bit moments: the element order in which their groups were formed.
inline constexpr const char* coded_attribute = "coded_in";
std::string code_order_of(const TensorEntry& tensor);
/// The tensor's place in the program, which a load cannot change.
checkpoint::Attributes membership_of(const Engine& engine, const TensorEntry& tensor);

/// Checks the optimizers, and that all ranks make this call with the same `location` and the same
/// lines from `describe`, which may throw. Then waits for the optimizers' work. Collective.
std::shared_ptr<const checkpoint::Ranks> start_checkpoint(
    std::string_view call, const Optimizers& optimizers, const Location& location,
    const std::function<std::string()>& describe);

/// The whole tensor, of which this rank may have a piece, with elements of `type`.
checkpoint::Array array_of(const TensorEntry& tensor, DataType type);
/// This rank's share of the tensor, without the means to reach it.
checkpoint::Slice slice_of(const StateAccess& access, std::string path);

/// Between floating-point types; `to` is fp32 or fp64.
void convert(Numbers to, Numbers from, std::int64_t count);

/// One of the caller's own Views.
class EntryView {
 public:
  /// Throws unless it is contiguous, within reach and, to be loaded, writable.
  EntryView(const Optimizers& optimizers, const std::string& name, const AnyView& view,
            bool is_loaded);

  [[nodiscard]] const std::string& context() const { return context_; }
  [[nodiscard]] const checkpoint::Array& array() const { return array_; }
  /// All of it.
  [[nodiscard]] const checkpoint::Slice& slice() const { return slice_; }

 private:
  std::string context_;
  checkpoint::Array array_;
  checkpoint::Slice slice_;
};

/// A line for each View. Checks them, and waits for the work that may use them.
std::string describe_views(const Optimizers& optimizers,
                           const std::map<std::string, AnyView>& views, bool are_loaded);

}  // namespace fusestep::detail
