// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "plan/batches.hpp"
#include "state/optimizer_state.hpp"
#include "step/cached_passes.hpp"
#include "step/line_summer.hpp"
#include "step/matrix_work.hpp"
#include "step/norm_recorder.hpp"

#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace fusestep::detail {

/// Sorts an optimizer's tensors into batches, holds their workspaces, and runs their passes.
class Updater {
 public:
  Updater() = default;
  /// Enters the batches, chunks and matrices in `contents`.
  Updater(const Device& device, const TensorList& list, TableContents& contents);

  /// Throws if a graph is being captured, and an update would wait for the device.
  void check_capture(const OptimizerState& state) const;
  [[nodiscard]] bool has_trust_ratios() const;

  /// Runs the rules' `prepare` kernels, and starts the state that a first update needs. Call it
  /// after every decision, even one not to update.
  void prepare(const OptimizerState& state) const;
  struct Request {
    bool takes_norms = false;       ///< after `reserve_norms`
    bool zeroes_gradients = false;  ///< for one process, whose gradients share no memory
  };
  /// Collective.
  void update(const OptimizerState& state, const Request& request) const;

  /// Puts the averages of the rules that have their own in the weights' place.
  void evaluate(const OptimizerState& state) const;

  void reserve_norms(const OptimizerState& state);
  /// The latest step's tensor norms, or none if it took none. Waits for the device.
  [[nodiscard]] std::vector<TensorNorms> read_norms(const OptimizerState& state,
                                                    Range tensors) const;

 private:
  struct Entry {
    Batch batch{};
    bool fits_in_cache = false;
    std::optional<CachedPasses> cached{};
    std::optional<LineSummer> lines{};
    std::shared_ptr<MatrixWork> matrices{};
  };

  std::vector<BatchPlan::Tensor> sort_into_batches(const Device& device, const TensorList& list,
                                                   const TableContents& contents);
  void plan_workspaces(const Device& device, const TensorList& list, TableContents& contents);

  std::vector<Entry> entries_;
  DeviceArray<SumPair> totals_;
  Buffer matrix_workspace_{};
  bool waits_for_device_ = false;  ///< for some MatrixPass
  std::unique_ptr<const NormRecorder> norms_{};
};

}  // namespace fusestep::detail
