// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "exchange/pipeline.hpp"

#include <cstddef>
#include <cstdint>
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

/// The summands of a call that is yet to be made, whose gradients are not in the window yet.
Summands summands_before_call(const OptimizerState& state);
/// Summands that are all zero, in the type that real ones would have.
Summands no_summands(const OptimizerState& state);
/// The summands of the window as it stands, or of the present call if that is reduced by itself.
/// `has_own` marks the tensors for which this rank has a gradient.
Summands present_summands(const OptimizerState& state, const std::vector<std::uint8_t>& has_own,
                          bool takes_gradients);

Job reduction_job(const OptimizerState& state, std::size_t bucket, const Summands& summands,
                  const Mark& after);
/// Adds a call's sums to the window's, if they were formed apart. Call it after the last bucket.
void add_call_to_window(const OptimizerState& state);

}  // namespace fusestep::detail
