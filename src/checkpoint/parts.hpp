// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"
#include "hdf5/catalog.hpp"
#include "hdf5/slice.hpp"
#include "state/state_access.hpp"
#include "step/engine.hpp"

#include <fusestep/checkpoint.hpp>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

// What saving and loading share: an optimizer's parts in the terms of src/hdf5.

namespace fusestep::detail {

// The attributes of a tensor's weight, and of a group.
inline constexpr const char* group_attribute = "group";
inline constexpr const char* steps_attribute = "steps";
inline constexpr const char* rule_attribute = "rule";
/// On a tensor with 8-bit moments: the element order in which their groups were formed.
inline constexpr const char* coded_attribute = "coded_in";
std::string code_order_of(const TensorEntry& tensor);
/// The tensor's place in the program, which a load cannot change.
hdf5::Attributes membership_of(const OptimizerState& state, const TensorEntry& tensor);

/// Checks the optimizers, and that all ranks make this call with the same `location` and the same
/// lines from `describe`, which may throw. Then waits for the optimizers' work. Collective.
std::shared_ptr<const Channel> start_checkpoint(std::string_view call, const Optimizers& optimizers,
                                                const Location& location,
                                                const std::function<std::string()>& describe);

/// The whole tensor, of which this rank may have a piece, with elements of `type`.
hdf5::ArrayType array_of(const TensorEntry& tensor, DataType type);
/// This rank's share of the tensor, without the means to reach it.
hdf5::Slice slice_of(const StateAccess& access, std::string path);

/// Between floating-point types; `to` is fp32 or fp64.
void convert(Numbers to, Numbers from, std::int64_t count);

/// One of the caller's own Views.
class EntryView {
 public:
  /// Throws unless it is within reach and, to be loaded, writable.
  EntryView(const Optimizers& optimizers, const std::string& name, const AnyView& view,
            bool is_loaded);

  [[nodiscard]] const std::string& context() const { return context_; }
  [[nodiscard]] const hdf5::ArrayType& array() const { return array_; }
  /// All of it.
  [[nodiscard]] const hdf5::Slice& slice() const { return slice_; }

 private:
  std::string context_;
  hdf5::ArrayType array_;
  hdf5::Slice slice_;
};

/// A line for each View. Checks them, and waits for the work that may use them.
std::string describe_views(const Optimizers& optimizers,
                           const std::map<std::string, AnyView>& views, bool are_loaded);

}  // namespace fusestep::detail
