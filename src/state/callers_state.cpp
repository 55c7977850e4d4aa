// SPDX-License-Identifier: Apache-2.0
#include "state/callers_state.hpp"

#include "kernels/kernels.hpp"
#include "state/optimizer_state.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <vector>

namespace fusestep::detail {
namespace {

constexpr int master_bit = static_cast<int>(State::master);
constexpr int average_bit = static_cast<int>(State::average);

void apply_binding(const StateBinding& binding, unsigned bits, TensorRecord& record) {
  record.awaits_state = binding.count.address == nullptr;
  for (int k = 0; k < master_bit; ++k) {
    if (has_bit(bits, k)) record.state[k] = binding.arrays.at(k);
  }
  if (has_bit(bits, average_bit)) record.average = binding.arrays[average_bit];
  if (has_bit(bits, master_bit)) {
    record.master_data = binding.arrays[master_bit];
    record.master = record.awaits_state ? Master::none : Master::float32;
  }
}

void exchange_counts(const OptimizerState& state, bool takes_edits) {
  const auto& [of_tensors, of_groups] = state.callers_counts;
  launch_show_counts(
      state.device, state.tables.progress.data(),
      {of_tensors.data(), of_groups.data(), static_cast<std::int64_t>(of_groups.size())},
      takes_edits);
}

}  // namespace

std::uint8_t callers_arrays_of(const TensorRecord& record, std::uint8_t wanted) {
  unsigned granted = wanted;
  if (record.moment_type != arithmetic_type(record.weight_type)) {
    granted &= ~((1U << unsigned{master_bit}) - 1);
  }
  if (record.master != Master::float32) granted &= ~(1U << unsigned{master_bit});
  return static_cast<std::uint8_t>(granted);
}

void bind_state(OptimizerState& state, std::span<const StateBinding> bindings,
                std::span<const GroupCount> groups) {
  const Device& device = state.device;
  if (bindings.size() != state.list.tensors().size()) {
    throw Error("expected one binding of state for each tensor");
  }
  std::vector<TensorRecord> records = state.tables.tensors.read(device);
  std::vector<Progress> progress = state.tables.progress.read(device);
  std::vector<DeviceScalar> counts(records.size());
  for (std::size_t tensor = 0; tensor < records.size(); ++tensor) {
    TensorRecord& record = records[tensor];
    if (!has_bit(record.callers_arrays, step_count_bit)) continue;
    apply_binding(bindings[tensor], record.callers_arrays, record);
    counts[tensor] = bindings[tensor].count;
    if (record.awaits_state) progress[tensor].steps = 0;
  }
  // The former groups may have edits that no step has taken yet.
  std::vector<GroupCount> all = state.callers_counts.of_groups.read(device);
  const auto added = groups.subspan(std::min(all.size(), groups.size()));
  all.insert(all.end(), added.begin(), added.end());

  // A graph holds the addresses of these tables, so they move only when they grow.
  CallersCounts tables = state.callers_counts;
  if (tables.of_tensors.size() != counts.size() || !added.empty()) {
    tables = {{device, "FuseStep::Tables::tensor_counts", counts.size()},
              {device, "FuseStep::Tables::group_counts", all}};
  }
  tables.of_tensors.write(device, 0, counts);
  state.tables.tensors.write(device, 0, records);
  state.tables.progress.write(device, 0, progress);
  state.callers_counts = tables;
}

void take_counts(const OptimizerState& state) { exchange_counts(state, true); }
void show_counts(const OptimizerState& state) { exchange_counts(state, false); }

bool counts_can_rise(const OptimizerState& state) {
  if (!state.device.host_reaches_memory()) return true;
  const auto& [of_tensors, of_groups] = state.callers_counts;
  const auto can_rise = [](const DeviceScalar& count) {
    const double end = static_cast<DataType>(count.type) == DataType::float32 ? 0x1p24 : 0x1p62;
    return count.address == nullptr || (count.value() >= 0 && count.value() < end);
  };
  const auto is_count = [](const GroupCount& group) {
    return group.shown == nullptr || *group.shown >= 0;
  };
  return std::ranges::all_of(std::span(of_tensors.data(), of_tensors.size()), can_rise) &&
         std::ranges::all_of(std::span(of_groups.data(), of_groups.size()), is_count);
}

}  // namespace fusestep::detail
