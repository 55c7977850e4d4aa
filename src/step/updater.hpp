// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/optimizer_state.hpp"
#include "step/norm_recorder.hpp"

#include <optional>
#include <span>
#include <vector>

namespace fusestep::detail {

/// Knows which of the rules' kernels cover an optimizer's tensors, and holds their workspaces.
class Updater {
 public:
  Updater() = default;
  /// `owned` is this rank's part of each tensor. Enters the batches and chunks in `contents`.
  Updater(const Device& device, const TensorList& list, std::span<const Range> owned,
          TableContents& contents);

  [[nodiscard]] bool has_matrices() const { return !matrices_.empty(); }

  /// Always follows the decision.
  void prepare(const OptimizerState& state) const;
  /// Collective. Norms need `reserve_norms` first. `updated` tells the tensors that get an update,
  /// if the host knows them.
  void update(const OptimizerState& state, bool takes_norms,
              const std::vector<std::uint8_t>* updated) const;

  void reserve_norms(const OptimizerState& state);
  /// Of the latest step; none unless it took them. Waits.
  [[nodiscard]] std::vector<TensorNorms> read_norms(const OptimizerState& state,
                                                    Range tensors) const;

 private:
  void plan_direction_cache(const Device& device, std::span<const Range> owned,
                            TableContents& contents);
  void plan_matrices(const Device& device, const TensorList& list, const TableContents& contents);
  void find_trust_ratios(const OptimizerState& state, const Batch& batch) const;
  void update_matrices(const OptimizerState& state, const NormRecorder* norms,
                       const std::vector<std::uint8_t>* updated) const;

  std::vector<Batch> batches_;
  std::vector<Matrix> matrices_;
  DeviceArray<SquareSums> norm_shares_;
  Buffer direction_cache_{};
  Buffer matrix_workspace_{};
  std::optional<NormRecorder> norms_{};
};

}  // namespace fusestep::detail
