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

  [[nodiscard]] bool has_matrices() const { return !matrix_batches_.empty(); }

  /// Runs the rules' `prepare` kernels, and starts the state that a first update needs. Call it
  /// after every decision, even one not to update.
  void prepare(const OptimizerState& state) const;
  struct Request {
    bool takes_norms = false;       ///< after `reserve_norms`
    bool zeroes_gradients = false;  ///< for one process, whose gradients share no memory
    /// The tensors that get an update, if the host knows them.
    const std::vector<std::uint8_t>* updated = nullptr;
  };
  /// Collective.
  void update(const OptimizerState& state, const Request& request) const;

  void reserve_norms(const OptimizerState& state);
  /// The latest step's tensor norms, or none if it took none. Waits for the device.
  [[nodiscard]] std::vector<TensorNorms> read_norms(const OptimizerState& state,
                                                    Range tensors) const;

 private:
  void plan_direction_cache(const Device& device, std::span<const Range> owned,
                            TableContents& contents);
  void plan_matrices(const Device& device, const TensorList& list, const TableContents& contents);
  void find_trust_ratios(const OptimizerState& state, const Tables& tables,
                         const Batch& batch) const;
  void update_matrices(const OptimizerState& state, const Tables& tables, const NormRecorder* norms,
                       const std::vector<std::uint8_t>* updated) const;

  std::vector<Batch> batches_;
  std::vector<std::vector<Matrix>> matrix_batches_;
  DeviceArray<SquareSums> norm_shares_;
  Buffer direction_cache_{};
  Buffer matrix_workspace_{};
  std::optional<NormRecorder> norms_{};
};

}  // namespace fusestep::detail
