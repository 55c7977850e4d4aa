// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"
#include "hdf5/bytes/slice.hpp"
#include "hdf5/catalog.hpp"
#include "search/search.hpp"
#include "state/state_access.hpp"
#include "step/engine.hpp"

#include <fusestep/checkpoint.hpp>

#include <functional>
#include <memory>
#include <string>
#include <string_view>

// What saving and loading share: an optimizer's parts in the terms of src/hdf5.

namespace fusestep::detail {

// The attributes of a tensor's weight, and of a group.
inline constexpr const char* group_attribute = "group";
inline constexpr const char* steps_attribute = "steps";
inline constexpr const char* noise_attribute = "noise_key";
inline constexpr const char* rule_attribute = "rule";
/// On an array that still stands for the weight; see Progress::following.
inline constexpr const char* follows_attribute = "follows_weight";
/// On a tensor with 8-bit moments: the element order in which their groups were formed.
inline constexpr const char* coded_attribute = "coded_in";
inline constexpr const char* matrices_attribute = "matrices";
std::string code_order_of(const TensorEntry& tensor);
/// The tensor's group and its flags for weight decay and trust ratio, which no load can change.
hdf5::Attributes membership_of(const OptimizerState& state, const TensorEntry& tensor);

/// Checks the optimizers, and that all ranks make this call with the same `location` and the same
/// lines from `describe`, which may throw. Then waits for the optimizers' work. Collective.
std::shared_ptr<const Channel> start_checkpoint(std::string_view call, const Optimizers& optimizers,
                                                const Location& location,
                                                const std::function<std::string()>& describe);

/// A whole array of the tensor, of which this rank may have a piece, with elements of `type`.
hdf5::ArrayType array_of(const SearchArray& array);
/// This rank's part of the array, to save or else to load.
hdf5::Slice slice_of(const OptimizerState& state, const SearchArray& array, bool saves);

hdf5::ArrayType array_of(const TensorEntry& tensor, Extent extent, DataType type);

/// Where a block of this layout lies in its array. Without a `piece`, it is the whole array.
std::shared_ptr<const hdf5::BlockLayout> block_layout_of(const Layout& layout,
                                                         const PieceEntry* piece);
std::shared_ptr<const hdf5::BlockLayout> block_layout_of(const TensorEntry& tensor, Extent extent);
/// The owned elements of `array`, if a slice may use them where they lie; or null.
std::byte* data_of(const StateAccess& access, TensorArray array);

/// Between floating-point types; `to` is fp32 or fp64.
void convert(Numbers to, Numbers from, std::int64_t count);

}  // namespace fusestep::detail
