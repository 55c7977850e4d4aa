// SPDX-License-Identifier: Apache-2.0
#include "state/view_checks.hpp"

#include "formats/numbers.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <array>
#include <iterator>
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

}  // namespace

std::string to_text(DataType type) {
  constexpr std::array names{"fp32",  "fp64",   "fp16",  "bf16",   "int8",  "uint8",
                             "int16", "uint16", "int32", "uint32", "int64", "uint64"};
  return names.at(static_cast<std::size_t>(type));
}

Layout layout_of(const ViewRecord& view, std::string_view what) {
  if (!view.given) throw Error(std::string(what) + " is missing, expected a View");
  Layout layout{.extents = {view.extents.begin(), view.extents.begin() + view.rank}};
  std::iota(layout.order.begin(), layout.order.end(), std::uint8_t{0});
  std::stable_sort(layout.order.begin(), layout.order.begin() + view.rank, [&](int a, int b) {
    return std::tie(view.strides[a], view.extents[a]) > std::tie(view.strides[b], view.extents[b]);
  });
  if (!layout.is_ordered_as(view.strides)) {
    throw Error(
        std::string(what) + " is not contiguous: it has shape " + to_text(layout.extents) +
        " and strides " +
        to_text(std::vector<std::int64_t>(view.strides.begin(), view.strides.begin() + view.rank)) +
        ", expected " + order_text(layout));
  }
  if (view.data == nullptr && layout.size() > 0) {
    throw Error(std::string(what) + " has no memory, expected an allocated View");
  }
  return layout;
}

bool has_layout(const ViewRecord& view, const Layout& layout) {
  return std::equal(layout.extents.begin(), layout.extents.end(), view.extents.begin(),
                    view.extents.begin() + view.rank) &&
         layout.is_ordered_as(view.strides) && (view.data != nullptr || layout.size() == 0);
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
  if (!view.writable) refuse(what, "is const", "a View that can be written");
}

void check_type(const ViewRecord& view, DataType expected, std::string_view what) {
  if (view.type != expected) refuse(what, "has type " + to_text(view.type), to_text(expected));
}

void check_extents(const Layout& found, const Layout& expected, std::string_view what) {
  if (found.extents != expected.extents) {
    refuse(what, "has shape " + to_text(found.extents), to_text(expected.extents));
  }
}

Layout check_weight(const Device& device, const ViewRecord& view, std::string_view what) {
  Layout layout = layout_of(view, what);
  if (view.type != arithmetic_type(view.type) && !is_16_bit_float(view.type)) {
    refuse(what, "has type " + to_text(view.type), "fp64, fp32, fp16 or bf16");
  }
  check_writable(view, what);
  check_reachable(device, view, what);
  return layout;
}

void check_alike(const Device& device, const ViewRecord& view, const Layout& layout,
                 std::string_view what) {
  if (!view.given || !has_layout(view, layout)) {
    const Layout found = layout_of(view, what);
    check_extents(found, layout, what);
    refuse(what, "has another element order (layout): " + order_text(found), order_text(layout));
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

std::optional<std::int32_t> AddressMap::overlap(const void* data, std::int64_t bytes) const {
  if (bytes == 0) return std::nullopt;
  const auto after = spans_.lower_bound(address_of(data) + static_cast<std::uintptr_t>(bytes));
  if (after == spans_.begin()) return std::nullopt;
  const Span& last = std::prev(after)->second;
  return last.end > address_of(data) ? std::optional(last.owner) : std::nullopt;
}

void AddressMap::insert(const void* data, std::int64_t bytes, std::int32_t owner) {
  if (bytes == 0) return;
  spans_[address_of(data)] = {.end = address_of(data) + static_cast<std::uintptr_t>(bytes),
                              .owner = owner};
}

void AddressMap::erase(const void* data, std::int64_t bytes) {
  if (bytes > 0) spans_.erase(address_of(data));
}

}  // namespace fusestep::detail
