// SPDX-License-Identifier: Apache-2.0
#include "state/flat_buffers.hpp"

#include "formats/numbers.hpp"
#include "plan/range.hpp"
#include "rules/fields.hpp"
#include "state/view_checks.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <bit>
#include <limits>
#include <memory>
#include <utility>

namespace fusestep {
namespace detail {
namespace {

std::string context_of(std::string_view name) { return "flat storage: tensor " + quote(name); }

std::int64_t checked_size(const FlatTensor& tensor) {
  double size = 1;
  for (const std::int64_t extent : tensor.shape) {
    size *= extent < 0 ? std::numeric_limits<double>::infinity() : static_cast<double>(extent);
  }
  if (tensor.shape.size() > max_rank || !(size <= 0x1p48)) {
    throw Error(context_of(tensor.name) + " has shape " + to_text(tensor.shape) +
                ", expected at most 8 extents, none negative, and at most 2^48 elements");
  }
  return static_cast<std::int64_t>(size);
}

}  // namespace

FlatBuffers::FlatBuffers(const Device& device, const std::vector<FlatTensor>& tensors,
                         std::int64_t alignment)
    : alignment_(alignment), on_host_(device.is_host()) {
  if (alignment < 1 || alignment > (1 << 30) ||
      !std::has_single_bit(static_cast<std::uint64_t>(alignment))) {
    throw Error("flat storage: alignment is " + to_text(alignment) +
                ", expected a power of two up to 2^30");
  }
  std::map<std::pair<DataType, DataType>, std::vector<Slot*>> runs;
  for (const FlatTensor& tensor : tensors) {
    const std::int64_t size = checked_size(tensor);
    const auto [place, is_new] = slots_.try_emplace(
        tensor.name, Slot{.tensor = tensor,
                          .index = slots_.size(),
                          .size = size,
                          .padded_size = round_up(size, alignment_of(tensor.weight_type))});
    if (!is_new) throw Error(context_of(tensor.name) + " is repeated, expected a unique name");
    check_companion_type({.type = tensor.gradient_type}, tensor.weight_type,
                         context_of(tensor.name) + ": the gradient");
    runs[{tensor.weight_type, tensor.gradient_type}].push_back(&place->second);
  }

  const auto lay_out = [&](const std::vector<Slot*>& run, DataType type, std::byte* Slot::* array) {
    std::int64_t bytes = alignment;
    for (const Slot* slot : run) bytes += slot->padded_size * size_of(type);
    void* start = buffers_.emplace_back(device.allocate("FuseStep::FlatStorage", bytes)).get();
    auto space = static_cast<std::size_t>(bytes);
    auto* next =
        static_cast<std::byte*>(std::align(static_cast<std::size_t>(alignment), 0, start, space));
    for (Slot* slot : run) {
      slot->*array = next;
      if (slot->size > 0) by_address_[next] = slot;
      next += slot->padded_size * size_of(type);
    }
  };
  for (const auto& [types, run] : runs) {
    lay_out(run, types.first, &Slot::weight);
    lay_out(run, types.second, &Slot::gradient);
  }
  device.wait("FuseStep::FlatStorage::zeroed");
}

std::int64_t FlatBuffers::alignment_of(DataType weight_type) const {
  return std::max<std::int64_t>(1, alignment_ / size_of(weight_type));
}

ViewRecord FlatBuffers::find(std::string_view name, bool gradient, const ViewRecord& wanted) const {
  const auto found = slots_.find(name);
  if (found == slots_.end()) throw Error("flat storage has no tensor " + quote(name));
  const Slot& slot = found->second;
  const std::string what = context_of(name) + ": the View asked for";
  check_type(wanted, gradient ? slot.tensor.gradient_type : slot.tensor.weight_type, what);
  if (std::cmp_not_equal(wanted.rank, slot.tensor.shape.size())) {
    throw Error(what + " has rank " + std::to_string(wanted.rank) + ", expected that of shape " +
                to_text(slot.tensor.shape));
  }
  if (on_host_ ? !wanted.host_reaches : !wanted.device_reaches) {
    throw Error(what + " is of " + wanted.space + " memory, expected the storage's memory space");
  }
  ViewRecord record = wanted;
  record.data = gradient ? slot.gradient : slot.weight;
  std::copy(slot.tensor.shape.begin(), slot.tensor.shape.end(), record.extents.begin());
  return record;
}

const FlatBuffers::Slot* FlatBuffers::slot_at(const void* data, std::int64_t size,
                                              DataType type) const {
  const auto found = by_address_.find(data);
  if (found == by_address_.end()) return nullptr;
  const Slot* slot = found->second;
  const DataType held =
      data == slot->weight ? slot->tensor.weight_type : slot->tensor.gradient_type;
  return slot->size == size && held == type ? slot : nullptr;
}

}  // namespace detail

FlatStorage::FlatStorage(const Execution& execution, const FlatLayout& layout,
                         std::int64_t alignment)
    : buffers_(std::make_shared<const detail::FlatBuffers>(detail::Device(execution),
                                                           layout.impl_tensors(), alignment)) {}

detail::ViewRecord FlatStorage::find(std::string_view tensor, bool gradient,
                                     const detail::ViewRecord& wanted) const {
  return buffers_->find(tensor, gradient, wanted);
}

}  // namespace fusestep
