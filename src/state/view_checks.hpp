// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "plan/layout.hpp"

#include <fusestep/any_view.hpp>

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

// Each check throws an Error that begins with `what`.

namespace fusestep::detail {

std::string to_text(DataType type);

/// Throws unless the View is given and contiguous.
Layout layout_of(const ViewRecord& view, std::string_view what);
/// Whether the View has these extents and this element order.
bool has_layout(const ViewRecord& view, const Layout& layout);

void check_reachable(const Device& device, const ViewRecord& view, std::string_view what);
void check_writable(const ViewRecord& view, std::string_view what);
void check_type(const ViewRecord& view, DataType expected, std::string_view what);
void check_extents(const Layout& found, const Layout& expected, std::string_view what);

/// Floating-point, writable, contiguous and within the device's reach.
Layout check_weight(const Device& device, const ViewRecord& view, std::string_view what);
/// Within reach, with this shape and element order.
void check_alike(const Device& device, const ViewRecord& view, const Layout& layout,
                 std::string_view what);
/// For a gradient or a moment: the weight's type, or fp32 beside 16-bit weights.
void check_companion_type(const ViewRecord& view, DataType weight_type, std::string_view what);
/// One float or double within reach, or if `may_be_integer` one int32. No View passes.
void check_scalar(const Device& device, const ViewRecord& view, bool may_be_integer,
                  std::string_view what);

/// What copies a caller's View: the space in which it lives. On a device that is the optimizer's
/// `own` instance if it can be, so that the copy follows the caller's work there.
Device device_for(const ViewRecord& view, const Device& own);

/// Which memory the arrays that are written take up, so that no two share any.
class AddressMap {
 public:
  /// The owner of some array that overlaps these bytes.
  [[nodiscard]] std::optional<std::int32_t> overlap(const void* data, std::int64_t bytes) const;
  void insert(const void* data, std::int64_t bytes, std::int32_t owner);
  void erase(const void* data, std::int64_t bytes);

 private:
  struct Span {
    std::uintptr_t end;
    std::int32_t owner;
  };
  std::map<std::uintptr_t, Span> spans_;
};

}  // namespace fusestep::detail
