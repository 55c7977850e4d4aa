// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "formats/strides.hpp"
#include "plan/layout.hpp"

#include <fusestep/any_view.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

// Each check throws an Error that begins with `what`.

namespace fusestep::detail {

std::string to_text(DataType type);

/// Throws unless the View is given.
Layout layout_of(const ViewRecord& view, std::string_view what);
/// Where a View of the layout's extents has its elements, in the layout's order.
Strides strides_of(const ViewRecord& view, const Layout& layout);

void check_reachable(const Device& device, const ViewRecord& view, std::string_view what);
void check_writable(const ViewRecord& view, std::string_view what);
void check_type(const ViewRecord& view, DataType expected, std::string_view what);
void check_extents(const Layout& found, const Layout& expected, std::string_view what);

/// No two indices lead to one element.
void check_distinct(const ViewRecord& view, const Layout& layout, std::string_view what);
/// The View must be dense, in the layout's element order.
void check_contiguous(const ViewRecord& view, const Layout& layout, std::string_view what);

/// The View must be floating-point, writable and within the device's reach, and repeat no element.
Layout check_weight(const Device& device, const ViewRecord& view, std::string_view what);
/// The View must have this layout's shape and be within the device's reach.
void check_alike(const Device& device, const ViewRecord& view, const Layout& layout,
                 std::string_view what);
/// For a gradient or a moment: the weight's type, or fp32 beside 16-bit weights.
void check_companion_type(const ViewRecord& view, DataType weight_type, std::string_view what);
/// The View must be one float or double within reach, or with `may_be_integer` one int32. A View
/// that is not given passes.
void check_scalar(const Device& device, const ViewRecord& view, bool may_be_integer,
                  std::string_view what);

/// The Device that copies a caller's View, which is the space where the View lives. For device
/// memory it is the optimizer's `own` instance if possible, so the copy follows the caller's work.
Device device_for(const ViewRecord& view, const Device& own);

/// What the library keeps of a View beside its address.
struct ViewOwner {
  std::shared_ptr<const void> owner{};
  decltype(ViewRecord::use_device_side) use_device_side = nullptr;

  ViewOwner() = default;
  explicit ViewOwner(const ViewRecord& view)
      : owner(view.owner), use_device_side(view.use_device_side) {}

  /// Comes before each use of the View. It matters only to a DualView.
  void use(bool writes) const {
    if (use_device_side != nullptr) use_device_side(owner.get(), writes);
  }
};

}  // namespace fusestep::detail
