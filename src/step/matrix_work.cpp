// SPDX-License-Identifier: Apache-2.0
#include "step/matrix_work.hpp"

#include <algorithm>

namespace fusestep::detail {
namespace {

/// On a GPU, the room for blocks that are worked on at once, which is enough to keep it busy.
constexpr std::int64_t gpu_scratch_budget = 192 << 20;

}  // namespace

MatrixWork::MatrixWork(const TensorEntry& first, std::int32_t index, Range owned)
    : of_tensor_(*first.grid),
      owned_(owned),
      group_(first.group),
      element_bytes_(size_of(arithmetic_type(first.weight_type))),
      tensors_{index},
      batch_{.grid = of_tensor_,
             .blocks = of_tensor_.blocks_of(owned),
             .blocks_per_tensor = of_tensor_.blocks(),
             .tensor_room = round_up(owned.size(), 16),
             .first_element = owned.begin,
             .scratch = {
                 .bytes_per_block = first.form().matrices->scratch_bytes(
                     arithmetic_type(first.weight_type), of_tensor_.height, of_tensor_.width)}} {}

bool MatrixWork::take(const Device& device, std::int32_t index, Range owned) {
  const std::int64_t size = of_tensor_.size();
  if (owned.size() != size || owned_.size() != size) return false;
  // A CPU's batch ends where all threads have equal work, if it can.
  const std::int64_t threads = device.is_host() ? device.concurrency() : 1;
  const std::int64_t budget = device.is_host() ? (8 << 20) * threads : gpu_scratch_budget / 3;
  if (value_bytes() >= budget * (batch_.blocks.size() % threads == 0 ? 1 : 3)) return false;
  tensors_.push_back(index);
  batch_.blocks.end += batch_.blocks_per_tensor;
  return true;
}

std::int64_t MatrixWork::value_bytes() const {
  return std::ssize(tensors_) * batch_.tensor_room * element_bytes_;
}

std::int64_t MatrixWork::scratch_blocks(const Device& device) const {
  const std::int64_t most = device.walks_as_cpu()
                                ? device.concurrency()
                                : divide_up(gpu_scratch_budget, batch_.scratch.bytes_per_block);
  return std::min(batch_.blocks.size(), most);
}

std::int64_t MatrixWork::workspace_bytes(const Device& device) const {
  return std::int64_t{matrix_constants_bytes} + value_bytes() +
         scratch_blocks(device) * batch_.scratch.bytes_per_block;
}

Workspace MatrixWork::place(const Device& device, std::byte* workspace,
                            std::span<MatrixRecord> records) {
  batch_.grid.matrices *= std::ssize(tensors_);
  batch_.grid.of_matrices.append(std::ssize(tensors_), batch_.tensor_room);
  batch_.constants = workspace;
  batch_.values = workspace + matrix_constants_bytes;
  batch_.scratch.data = workspace + matrix_constants_bytes + value_bytes();
  batch_.scratch.blocks = scratch_blocks(device);
  Workspace values{.data = batch_.values};
  const bool is_transposed = of_tensor_.is_transposed != 0;
  for (const std::int32_t tensor : tensors_) {
    records[tensor] = {.rows = is_transposed ? of_tensor_.columns : of_tensor_.rows,
                       .columns = is_transposed ? of_tensor_.rows : of_tensor_.columns,
                       .in_workspace = values.size - owned_.begin};
    values.size += batch_.tensor_room;
  }
  return values;
}

std::optional<MatrixBatch> MatrixWork::for_step(const OptimizerState& state, const Known& known,
                                                std::vector<MatrixMember>& members) const {
  const auto updates = [&](std::int32_t tensor) { return known.progress[tensor].updates; };
  if (!known.progress.empty() && std::ranges::none_of(tensors_, updates)) return {};
  MatrixBatch batch = batch_;
  const Tables tables = state.tables.owned();
  batch.settings = &state.list.groups()[group_].rule.impl_settings();
  batch.settings_on_device = &tables.groups.data[group_].settings;
  if (known.records.empty()) return batch;
  members.clear();
  for (const std::int32_t tensor : tensors_) {
    members.push_back({updates(tensor), known.progress[tensor].steps, known.records[tensor].arrays,
                       tables.step_of<std::byte>(tensor)});
  }
  batch.members = members;
  return batch;
}

}  // namespace fusestep::detail
