// SPDX-License-Identifier: Apache-2.0
#include "state/device_tables.hpp"

#include "kernels/sum_tree.hpp"

#include <algorithm>

namespace fusestep::detail {

DeviceTables::DeviceTables(const Device& device, const TableContents& contents)
    : control(device, "FuseStep::Tables::control",
              std::vector(contents.is_sharded ? 2 : 1, contents.control)),
      groups(device, "FuseStep::Tables::groups", contents.groups),
      tensors(device, "FuseStep::Tables::tensors", contents.tensors),
      bindings(device, "FuseStep::Tables::bindings", contents.bindings),
      progress(device, "FuseStep::Tables::progress", contents.progress),
      is_sharded_(contents.is_sharded),
      step_stride_(contents.step_stride),
      matrices_(device, "FuseStep::Tables::matrices", contents.matrices),
      members_(device, "FuseStep::Tables::members", contents.members),
      owned_chunks_(device, "FuseStep::Tables::chunks", contents.owned_chunks),
      step_constants_(device, "FuseStep::Tables::step_constants",
                      contents.tensors.size() * static_cast<std::size_t>(step_stride_)) {
  if (is_sharded_) {
    whole_chunks_ = {device, "FuseStep::Tables::whole_chunks", contents.whole_chunks};
    present_elsewhere = {device, "FuseStep::Tables::presence", contents.tensors.size()};
  }
  const std::size_t most_chunks = std::max(owned_chunks_.size(), whole_chunks_.size());
  partials_ = {device, "FuseStep::Tables::partials", 2 * most_chunks};
  sum_nodes_ = {device, "FuseStep::Tables::sum_nodes", sum_tree_nodes(device, most_chunks)};
  for (const TensorRecord& tensor : contents.tensors) {
    has_limits = has_limits || tensor.limits != nullptr;
    has_followers = has_followers || tensor.followers != 0;
    has_noise_keys = has_noise_keys || tensor.master == Master::stochastic_rounding;
  }
}

void DeviceTables::disarm(const Device& device) const {
  store_on_device(device, control.data(), Control{.refuses_steps = true});
  device.zero(bindings.data(), static_cast<std::int64_t>(bindings.size() * sizeof(BindingRecord)));
}

Tables DeviceTables::owned() const {
  return {.control = control.data(),
          .groups = span_of<const GroupRecord>(groups),
          .tensors = span_of<const TensorRecord>(tensors),
          .bindings = span_of<const BindingRecord>(bindings),
          .progress = span_of<Progress>(progress),
          .matrices = span_of<const MatrixRecord>(matrices_),
          .present_elsewhere = present_elsewhere.data(),
          .members = span_of<const std::int32_t>(members_),
          .chunks = span_of<const Chunk>(owned_chunks_),
          .partials = span_of<double>(partials_),
          .sum_nodes = span_of<SumPair>(sum_nodes_),
          .step_constants = span_of<std::byte>(step_constants_),
          .step_stride = step_stride_};
}

Tables DeviceTables::whole() const {
  Tables tables = owned();
  if (is_sharded_) tables.chunks = span_of<const Chunk>(whole_chunks_);
  return tables;
}

std::int64_t DeviceTables::owned_chunks() const {
  return static_cast<std::int64_t>(owned_chunks_.size());
}

std::int64_t DeviceTables::whole_chunks() const {
  return is_sharded_ ? static_cast<std::int64_t>(whole_chunks_.size()) : owned_chunks();
}

}  // namespace fusestep::detail
