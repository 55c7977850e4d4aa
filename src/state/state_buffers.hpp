// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "exchange/exchange.hpp"
#include "kernels/tables.hpp"
#include "state/tensor_list.hpp"

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace fusestep::detail {

/// The state of those tensors of one group that are held alike. The sets are cut into shards one
/// after another. So adding a group moves no earlier state, and gives the shards that it would have
/// had in the constructor.
struct StateBuffers : ShardedTensors {
  std::vector<Range> owned{};              ///< the elements of each that this rank holds
  std::vector<std::int64_t> reduced_at{};  ///< where those lie in `reduced`, and then its size
  std::vector<std::int64_t> window_at{};   ///< where each lies in `window`, and then its size
  Buffer state{};
  std::int64_t state_bytes = 0;
  Buffer reduced{};
  /// Holds one call's sums apart from `reduced`, since their reduction may have to be redone.
  Buffer reduced_call{};
  Buffer window{};  ///< this rank's sums over the window, for the whole tensors

  [[nodiscard]] void* window_of(std::size_t k) const;
  [[nodiscard]] std::int64_t reduced_bytes() const;
  [[nodiscard]] std::int64_t window_bytes() const;
};

/// The work that each rank has so far.
struct Loads {
  ShardLoads of_shards{};
  std::vector<double> of_matrices{};  ///< by rank
  std::map<const Holders*, ShardLoads> of_holders{};
};

/// Allocates the state, except for windows, of the tensors from `records.size()` on. Appends their
/// records, and adds their work to `loads`.
std::vector<StateBuffers> make_state_buffers(const Device& device, const TensorList& list,
                                             const Distribution& distribution,
                                             const StepSettings& settings,
                                             std::vector<TensorRecord>& records, Loads& loads);

}  // namespace fusestep::detail
