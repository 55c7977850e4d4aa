// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "kernels/kernels.hpp"
#include "kernels/rule_kind.hpp"
#include "state/optimizer_state.hpp"

#include <fusestep/report.hpp>

#include <cstdint>
#include <optional>
#include <vector>

namespace fusestep::detail {

/// Finds each tensor's norms in a step. It copies a slice of the weights before the rule updates
/// them, and compares afterwards. So no rule's kernel is longer or slower for it. On a CPU, a slice
/// stays in one thread's cache meanwhile.
class NormRecorder {
 public:
  explicit NormRecorder(const OptimizerState& state);

  /// Runs the pass that writes the batch's weights.
  void sweep(const Device& device, const Tables& tables, const Batch& batch,
             const PassKind& kind) const;
  /// After `sweep` has seen every batch. Collective.
  void finish(const OptimizerState& state) const;

  /// Waits for the device.
  [[nodiscard]] std::vector<TensorNorms> read(const OptimizerState& state, Range tensors) const;

 private:
  struct OnThreads;

  /// `room` says which part of `copies_` is free.
  void sweep_slice(const Device& device, const Tables& tables, const Batch& slice,
                   const PassKind& kind, int room) const;

  /// One kernel's two sums, for each chunk and for each tensor.
  struct Findings {
    DeviceArray<double> of_chunks;
    DeviceArray<SumPair> of_tensors;

    explicit Findings(const OptimizerState& state);
    [[nodiscard]] Tables within(Tables tables) const;
  };

  std::optional<Device> on_thread_;  // on a CPU, where each thread takes its own slices
  std::int64_t slice_;               // the most chunks in one
  std::int64_t chunk_bytes_;
  std::int64_t rooms_;
  Buffer copies_;
  Findings before_;  // squares of the weights and of the gradients
  Findings after_;   // squares of the changes, and counts of lost elements
};

}  // namespace fusestep::detail
