// SPDX-License-Identifier: Apache-2.0
#pragma once

// state/callers_state.hpp for fusestep.torch, which checks its tensors and passes their addresses.

#include "bindings/python/handle.hpp"
#include "state/callers_state.hpp"
#include "state/state_access.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include <cstdint>
#include <map>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

namespace fusestep::detail {

/// The addresses of a tensor's arrays (by name) and step count, and whether the count is a double.
using StateAddresses = std::tuple<std::map<std::string, std::uintptr_t>, std::uintptr_t, bool>;
/// The number of tensors in a group, and the address of the group's step count.
using GroupAddress = std::pair<std::int64_t, std::uintptr_t>;

struct TorchRun {
  std::shared_ptr<Lineage> lineage = std::make_shared<Lineage>();
};

inline void bind_addresses(Handle& self, const std::vector<StateAddresses>& tensors,
                           const std::vector<GroupAddress>& groups) {
  std::vector<StateBinding> bindings;
  for (const auto& [arrays, count, is_double] : tensors) {
    StateBinding& binding = bindings.emplace_back();
    for (const auto& [name, array] : arrays) binding.arrays[name] = reinterpret_cast<void*>(array);
    binding.count = {reinterpret_cast<void*>(count),
                     static_cast<std::int64_t>(is_double ? DataType::float64 : DataType::float32)};
  }
  std::vector<GroupCount> counts;
  for (const auto& [size, count] : groups) {
    const std::int64_t first = counts.empty() ? 0 : counts.back().tensors.end;
    counts.push_back({{first, first + size}, reinterpret_cast<std::int64_t*>(count)});
  }
  self.on_state([&](OptimizerState& state) { bind_state(state, bindings, counts); });
}

/// For each tensor from `first` on: the elements that this rank owns, and the bits of a moment.
inline std::vector<std::tuple<std::int64_t, std::int64_t, std::int64_t>> shards_from(
    Handle& self, std::size_t first) {
  return self.on_state([&](const OptimizerState& state) {
    std::vector<std::tuple<std::int64_t, std::int64_t, std::int64_t>> all;
    const std::vector<TensorRecord> records = state.tables.tensors.read(state.device);
    for (const TensorRecord& tensor : std::span(records).subspan(first))
      all.emplace_back(tensor.owned.begin, tensor.owned.end, 8 * size_of(tensor.moment_type));
    return all;
  });
}

/// A shape, the order of its axes in memory, and the elements that this rank owns.
using BlockArray =
    std::tuple<std::vector<std::int64_t>, std::vector<int>, std::int64_t, std::int64_t>;

/// A tensor's arrays that have the extents of blocks, by name.
inline std::map<std::string, BlockArray> block_arrays(Handle& self, const std::string& tensor) {
  return self.on_state([&](const OptimizerState& state) {
    std::map<std::string, BlockArray> all;
    const StateAccess access(state, state.list.find_tensor(tensor));
    for (const ArrayRow& row : access.table().rows) {
      if (!is_of_blocks(row.extent)) continue;
      const Layout layout = access.entry().layout_of(row.extent);
      const Range owned = access.owned(row.array);
      all[row.name] = {layout.extents,
                       {layout.order.begin(), layout.order.begin() + std::ssize(layout.extents)},
                       owned.begin,
                       owned.end};
    }
    return all;
  });
}

/// `allocate(bytes)` returns an object that holds the memory, and its address.
inline void allocate_with(Handle& self, nb::object allocate) {
  const auto allocator = [function = shared(std::move(allocate))](std::int64_t bytes) {
    return in_python([&] {
      const nb::object result = (*function)(bytes);
      return Buffer(shared(result[0]),
                    reinterpret_cast<std::byte*>(nb::cast<std::uintptr_t>(result[1])));
    });
  };
  self.on_state([&](OptimizerState& state) { state.device.allocate_with(allocator); });
}

/// Converts an 8-bit moment, in host memory, to floats or from them.
inline void convert_moment(std::uintptr_t codes, std::uintptr_t floats, std::int64_t count,
                           bool is_signed, bool encodes) {
  const ReleasedGil release;
  convert_coded(
      CodedMoment::at(reinterpret_cast<void*>(codes), CodedMoment::groups_of(count), 0, is_signed),
      reinterpret_cast<float*>(floats), {.end = count}, encodes);
}

/// One member of each record of the table that `table_of` picks.
template <class Table, class Member>
std::vector<std::int64_t> read_column(Handle& self, Table table_of, Member member) {
  return self.on_state([&](const OptimizerState& state) {
    std::vector<std::int64_t> column;
    for (const auto& record : table_of(state).read(state.device))
      column.push_back(static_cast<std::int64_t>(record.*member));
    return column;
  });
}

inline void bind_callers_state(nb::module_& native, nb::class_<Handle>& handle) {
  using Held = const OptimizerState&;
  // A PyTorch optimizer is one run, however often it builds a new engine. It accepts tiny
  // gradients, as PyTorch's classes do.
  nb::class_<TorchRun>(native, "Run").def(nb::init<>());
  handle.def("join", [](Handle& self, const TorchRun& run) {
    self.on_state([&](OptimizerState& state) {
      state.lineage = run.lineage;
      state.watches_gradients = false;
    });
  });
  handle.def("bind_state", &bind_addresses)
      .def("take_counts", [](Handle& self) { self.on_state(&take_counts); })
      .def("show_counts", [](Handle& self) { self.on_state(&show_counts); })
      .def("counts_can_rise", [](Handle& self) { return self.on_state(&counts_can_rise); });

  native.def("convert_moment", &convert_moment);
  handle.def("shards_from", &shards_from)
      .def("block_arrays", &block_arrays)
      .def("allocate_with", &allocate_with)
      .def("step_counts",
           [](Handle& self) {
             return read_column(
                 self, [](Held state) { return state.tables.progress; }, &Progress::steps);
           })
      .def("group_counts",
           [](Handle& self) {
             return read_column(
                 self, [](Held state) { return state.callers_counts.of_groups; },
                 &GroupCount::largest);
           })
      .def("noise_keys",
           [](Handle& self) {
             return read_column(
                 self, [](Held state) { return state.tables.progress; }, &Progress::noise_key);
           })
      .def("set_noise_keys",
           [](Handle& self, std::size_t first, const std::vector<std::int64_t>& keys) {
             self.on_state([&](Held state) {
               std::vector<Progress> all = state.tables.progress.read(state.device);
               for (std::size_t k = 0; k < keys.size(); ++k)
                 all.at(first + k).noise_key = static_cast<std::uint64_t>(keys[k]);
               state.tables.progress.write(state.device, 0, all);
             });
           })
      .def("group_total", [](Handle& self) {
        return self.on_state([](Held state) { return state.list.groups().size(); });
      });
}

}  // namespace fusestep::detail
