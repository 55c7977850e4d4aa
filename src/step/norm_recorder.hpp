// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "kernels/kernels.hpp"
#include "state/optimizer_state.hpp"

#include <fusestep/report.hpp>

#include <cstdint>
#include <functional>
#include <vector>

namespace fusestep::detail {

/// Finds each tensor's norms in a step. It copies a slice of the weights before the rule updates
/// them, and compares afterwards. So no rule's kernel is longer or slower for it.
class NormRecorder {
 public:
  explicit NormRecorder(const OptimizerState& state);

  /// The most chunks that `around` takes.
  [[nodiscard]] std::int64_t slice() const { return slice_; }
  void around(const OptimizerState& state, Range chunks, const std::function<void()>& update) const;
  /// After `around` has seen every chunk. Collective.
  void finish(const OptimizerState& state) const;

  /// Waits for the device.
  [[nodiscard]] std::vector<TensorNorms> read(const OptimizerState& state, Range tensors) const;

 private:
  std::int64_t slice_;
  std::int64_t chunk_bytes_;
  Buffer copies_;
  DeviceArray<SumPair> of_weights_;    // squares of the weights and of their changes
  DeviceArray<SumPair> of_gradients_;  // squares of the gradients, and counts of lost elements
};

}  // namespace fusestep::detail
