// SPDX-License-Identifier: Apache-2.0
#include "state/weight_copy.hpp"

#include "kernels/kernels.hpp"
#include "state/optimizer_state.hpp"

#include <vector>

namespace fusestep::detail {

WeightCopy::WeightCopy(const OptimizerState& state, bool with_masters,
                       const std::function<bool(const TensorEntry&)>& wanted)
    : with_masters_(with_masters) {
  std::vector<std::pair<std::size_t, std::int64_t>> offsets;
  std::int64_t bytes = 0;
  for (const StateBuffers& buffers : state.buffers) {
    for (std::size_t k = 0; k < buffers.tensors.size(); ++k) {
      const TensorEntry& tensor = state.list.tensors()[buffers.tensors[k]];
      if (!wanted(tensor)) continue;
      offsets.emplace_back(buffers.tensors[k], bytes);
      bytes +=
          round_up(buffers.owned[k].size(), pack_elements) *
          (size_of(tensor.weight_type) + (with_masters ? master_bytes(tensor.arrays->master) : 0));
    }
  }
  if (bytes == 0) return;
  bits_ = state.device.allocate("FuseStep::State::weight_copy", bytes);
  std::vector<std::byte*> starts(state.list.tensors().size());
  for (const auto& [tensor, offset] : offsets) starts[tensor] = bits_.get() + offset;
  starts_ = {state.device, "FuseStep::Tables::weight_copy", std::span<std::byte* const>(starts)};
}

void WeightCopy::move(const OptimizerState& state, bool goes_back) const {
  if (!bits_) return;
  launch_copy_weight_bits(state.device, state.tables.owned(), state.tables.owned_chunks(),
                          span_of<std::byte* const>(starts_), with_masters_, goes_back);
}

}  // namespace fusestep::detail
