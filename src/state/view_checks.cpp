// SPDX-License-Identifier: Apache-2.0
#include "state/view_checks.hpp"

#include "formats/numbers.hpp"
#include "state/address_map.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>
#include <string>
#include <tuple>

namespace fusestep::detail {
namespace {

[[noreturn]] void refuse(std::string_view what, const std::string& found,
                         const std::string& expected) {
  throw Error(std::string(what) + " " + found + ", expected " + expected);
}

std::uintptr_t address_of(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }

std::string form_text(const ViewRecord& view) {
  const int axes = view.rank - (view.is_complex ? 1 : 0);
  std::vector<std::int64_t> strides(view.strides.begin(), view.strides.begin() + axes);
  for (std::int64_t& stride : strides) stride /= view.is_complex ? 2 : 1;
  return "it has shape " +
         shape_text({view.extents.begin(), view.extents.begin() + view.rank}, view.is_complex) +
         " and strides " + to_text(strides);
}

}  // namespace

std::string to_text(DataType type) {
  constexpr std::array names{"fp32",  "fp64",   "fp16",  "bf16",   "int8",  "uint8",
                             "int16", "uint16", "int32", "uint32", "int64", "uint64"};
  return names.at(static_cast<std::size_t>(type));
}

Layout layout_of(const ViewRecord& view, std::string_view what) {
  if (!view.given) throw Error(std::string(what) + " is missing, expected an array");
  Layout layout{.extents = {view.extents.begin(), view.extents.begin() + view.rank},
                .is_complex = view.is_complex};
  const auto pace = [&](int axis) {
    return std::tuple(std::abs(view.strides[axis]), view.extents[axis]);
  };
  std::iota(layout.order.begin(), layout.order.end(), std::uint8_t{0});
  // Axes of extent 1 can tie on their strides. Ties follow the direction of the other axes.
  const int last = view.rank - (view.is_complex ? 2 : 1);
  if (last > 0 && pace(0) < pace(last)) {
    std::reverse(layout.order.begin(), layout.order.begin() + last + 1);
  }
  std::stable_sort(layout.order.begin(), layout.order.begin() + view.rank,
                   [&](int a, int b) { return pace(a) > pace(b); });
  if (view.data == nullptr && layout.size() > 0) {
    throw Error(std::string(what) + " has no memory, expected an allocated array");
  }
  return layout;
}

Strides strides_of(const ViewRecord& view, const Layout& layout) {
  Strides strides;
  if (layout.size() == 0) return strides;
  for (std::size_t place = layout.extents.size(); place-- > 0;) {
    const std::size_t axis = layout.order[place];
    strides.append(layout.extents[axis], view.strides[axis]);
  }
  return strides;
}

void check_reachable(const Device& device, const ViewRecord& view, std::string_view what) {
  if (!device.reaches(view)) {
    refuse(what, std::string("is in ") + view.space + " memory",
           std::string("memory that the execution space ") + device.name() + " can reach");
  }
  if (const std::optional<int> gpu = device.gpu(); gpu && view.gpu >= 0 && view.gpu != *gpu) {
    refuse(what, "is on GPU " + std::to_string(view.gpu),
           "GPU " + std::to_string(*gpu) + ": an optimizer serves one GPU");
  }
  if (address_of(view.data) % static_cast<std::uintptr_t>(size_of(view.type)) != 0) {
    refuse(what, "is misaligned", "an address that is a multiple of its element size");
  }
}

void check_writable(const ViewRecord& view, std::string_view what) {
  if (!view.writable) refuse(what, "is const or read-only", "an array that can be written");
}

void check_type(const ViewRecord& view, DataType expected, std::string_view what) {
  if (view.type != expected) refuse(what, "has type " + to_text(view.type), to_text(expected));
}

void check_extents(const Layout& found, const Layout& expected, std::string_view what) {
  if (found.extents != expected.extents) {
    refuse(what, "has shape " + shape_text(found.extents, found.is_complex),
           shape_text(expected.extents, expected.is_complex));
  }
}

void check_distinct(const ViewRecord& view, const Layout& layout, std::string_view what) {
  if (!layout.is_ordered_as(view.strides) && repeats_elements(strides_of(view, layout))) {
    refuse(what, "repeats an element: " + form_text(view), "an element for each index");
  }
}

void check_contiguous(const ViewRecord& view, const Layout& layout, std::string_view what) {
  if (layout.is_ordered_as(view.strides)) return;
  const Layout own = layout_of(view, what);
  const bool is_dense = own.is_ordered_as(view.strides);
  refuse(
      what,
      (is_dense ? "has another element order (layout): " : "is not contiguous: ") + form_text(view),
      order_text(layout));
}

Layout check_weight(const Device& device, const ViewRecord& view, std::string_view what) {
  Layout layout = layout_of(view, what);
  if (view.type != arithmetic_type(view.type) && !is_16_bit_float(view.type)) {
    refuse(what, "has type " + to_text(view.type), "fp64, fp32, fp16 or bf16");
  }
  check_writable(view, what);
  check_distinct(view, layout, what);
  check_reachable(device, view, what);
  return layout;
}

void check_alike(const Device& device, const ViewRecord& view, const Layout& layout,
                 std::string_view what) {
  const bool has_shape = std::equal(layout.extents.begin(), layout.extents.end(),
                                    view.extents.begin(), view.extents.begin() + view.rank);
  if (!view.given || !has_shape || view.data == nullptr) {
    check_extents(layout_of(view, what), layout, what);
  }
  check_reachable(device, view, what);
}

void check_companion_type(const ViewRecord& view, DataType weight_type, std::string_view what) {
  if (view.type == weight_type || view.type == arithmetic_type(weight_type)) return;
  refuse(what, "has type " + to_text(view.type),
         to_text(weight_type) + (is_16_bit_float(weight_type) ? " or fp32" : ""));
}

void check_scalar(const Device& device, const ViewRecord& view, bool may_be_integer,
                  std::string_view what) {
  if (!view.given) return;
  std::int64_t size = 1;
  for (int axis = 0; axis < view.rank; ++axis) size *= view.extents[axis];
  if (view.data == nullptr) size = 0;
  if (size != 1) refuse(what, "has " + std::to_string(size) + " elements", "1");
  if (view.type != arithmetic_type(view.type) &&
      (!may_be_integer || view.type != DataType::int32)) {
    refuse(what, "has type " + to_text(view.type),
           may_be_integer ? "fp32, fp64 or int32" : "fp32 or fp64");
  }
  check_reachable(device, view, what);
}

Device device_for(const ViewRecord& view, const Device& own) {
  if (!view.on_device) return Device(Kokkos::DefaultHostExecutionSpace{}, Tuning{});
  if (own.is_host()) return Device(Kokkos::DefaultExecutionSpace{}, Tuning{});
  return own;
}

}  // namespace fusestep::detail
