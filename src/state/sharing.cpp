// SPDX-License-Identifier: Apache-2.0
#include "state/sharing.hpp"

#include "device/region.hpp"
#include "state/flat_buffers.hpp"

#include <algorithm>

namespace fusestep::detail {
namespace {

FlatArray callers_arrays(const OptimizerState& state, const StateBuffers& buffers, bool gradients) {
  const std::optional<FlatStorage>& storage = state.distribution().storage;
  const Partition& partition = buffers.partition;
  FlatArray array{.type = gradients ? buffers.gradient_type : buffers.weight_type, .segments = {}};
  for (std::size_t k = 0; k < buffers.tensors.size(); ++k) {
    const BindingRecord& binding = state.list.bindings()[buffers.tensors[k]];
    const std::int64_t size = partition.size(k);
    if (size == 0 || (gradients && binding.has_gradient == 0)) continue;
    void* data = gradients ? binding.gradient : binding.weight;
    const auto* slot = storage ? storage->impl_buffers().slot_at(data, size, array.type) : nullptr;
    // Matrices are not padded as their storage is.
    const std::int64_t room = partition.position(k + 1) - partition.position(k);
    array.segments.push_back({.data = data,
                              .position = partition.position(k),
                              .size = size,
                              .reach = slot == nullptr ? size : std::min(slot->padded_size, room)});
  }
  return array;
}

}  // namespace

FlatArray callers_weights(const OptimizerState& state, const StateBuffers& buffers) {
  return callers_arrays(state, buffers, false);
}

FlatArray callers_gradients(const OptimizerState& state, const StateBuffers& buffers) {
  return callers_arrays(state, buffers, true);
}

void share_weights(const OptimizerState& state) {
  if (!state.distribution().is_sharded) return;
  FUSESTEP_REGION("share_weights");
  for (const StateBuffers& buffers : state.buffers) {
    if (!buffers.replicated) continue;
    state.exchange->share(state.device, buffers.partition, callers_weights(state, buffers));
  }
  state.device.wait("FuseStep::Optimizer::weights_shared");
}

}  // namespace fusestep::detail
