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
      members_(device, "FuseStep::Tables::members", contents.members),
      owned_chunks_(device, "FuseStep::Tables::chunks", contents.owned_chunks),
      step_constants_(device.allocate("FuseStep::Tables::step_constants",
                                      std::ssize(contents.tensors) * step_stride_)) {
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
          .groups = groups.data(),
          .tensors = tensors.data(),
          .bindings = bindings.data(),
          .progress = progress.data(),
          .present_elsewhere = present_elsewhere.data(),
          .members = members_.data(),
          .chunks = owned_chunks_.data(),
          .partials = partials_.data(),
          .sum_nodes = sum_nodes_.data(),
          .step_constants = step_constants_.get(),
          .step_stride = step_stride_};
}

Tables DeviceTables::whole() const {
  Tables tables = owned();
  if (is_sharded_) tables.chunks = whole_chunks_.data();
  return tables;
}

std::int64_t DeviceTables::owned_chunks() const {
  return static_cast<std::int64_t>(owned_chunks_.size());
}

std::int64_t DeviceTables::whole_chunks() const {
  return is_sharded_ ? static_cast<std::int64_t>(whole_chunks_.size()) : owned_chunks();
}

}  // namespace fusestep::detail
