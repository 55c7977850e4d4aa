// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "exchange/pipeline.hpp"

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

// What a rank adds to the sum over ranks: its gradients, or its sums of them over the window.

namespace fusestep::detail {

struct OptimizerState;

struct Summands {
  /// By tensor, whether its window counts.
  std::vector<std::uint8_t> in_window{};
  bool has_windows = false;
  bool has_call = false;  ///< whether the caller's gradients count
  Contribution contribution{};
};

/// Those of a call that is yet to be made, and whose gradients are not in the window.
Summands summands_before_call(const OptimizerState& state);
/// Zeros, of the same type.
Summands no_summands(const OptimizerState& state);
/// Those of the window as it stands, or of the present call where that is reduced by itself.
/// `has_own` tells the tensors that have any.
Summands present_summands(const OptimizerState& state, const std::vector<std::uint8_t>& has_own,
                          bool takes_gradients);

Job reduction_job(const OptimizerState& state, std::size_t bucket, const Summands& summands,
                  const std::function<bool()>& may_start);
/// After all buckets: adds the sums of a call that were formed apart to the window's.
void add_call_to_window(const OptimizerState& state);

}  // namespace fusestep::detail
