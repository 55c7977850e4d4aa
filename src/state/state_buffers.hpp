// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "exchange/exchange.hpp"
#include "kernels/tables.hpp"
#include "plan/partition.hpp"
#include "state/tensor_list.hpp"

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace fusestep::detail {

/// The state of tensors that were added together and are held alike. Each such set is cut into
/// shards by itself, so memory is shared evenly, and adding a group moves no earlier state.
struct StateBuffers {
  std::vector<std::size_t> tensors;  ///< in the partition's order
  Partition partition;
  bool replicated = true;  ///< false for the caller's pieces, which are not cut again
  int shard = 0;
  DataType weight_type{};
  DataType gradient_type{};
  DataType window_type{};
  Buffer state{};
  Buffer reduced{};  ///< this shard's positions
  Buffer window{};   ///< all positions

  [[nodiscard]] std::int64_t reduced_bytes() const;
  [[nodiscard]] std::int64_t window_bytes() const;
};

/// Allocates the state, all but windows, of the tensors from `records.size()` on, and appends their
/// records. `matrix_loads` is the cost of the matrices that each shard owns, and grows likewise.
std::vector<StateBuffers> make_state_buffers(const Device& device, const TensorList& list,
                                             const Distribution& distribution,
                                             const StepSettings& settings,
                                             std::vector<TensorRecord>& records,
                                             std::vector<double>& matrix_loads);

}  // namespace fusestep::detail
