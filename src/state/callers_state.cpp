// SPDX-License-Identifier: Apache-2.0
#include "state/callers_state.hpp"

#include "kernels/kernels.hpp"
#include "state/optimizer_state.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <vector>

namespace fusestep::detail {
namespace {

void apply_binding(const StateBinding& binding, const ArrayTable& table, TensorRecord& record) {
  record.awaits_state = binding.count.address == nullptr;
  for (const ArrayRow& row : table.rows) {
    if (row.home != Home::caller || row.array == TensorArray::weight) continue;
    const auto found = binding.arrays.find(std::string(row.name));
    record[row.array] = found == binding.arrays.end() ? nullptr : found->second;
    if (row.array == TensorArray::master)
      record.master = record.awaits_state ? Master::none : table.master;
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
    const ArrayTable& table = *state.list.tensors()[tensor].arrays;
    if (!table.callers_count) continue;
    apply_binding(bindings[tensor], table, record);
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
