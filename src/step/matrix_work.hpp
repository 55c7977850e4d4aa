// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "kernels/rule_kind.hpp"
#include "state/optimizer_state.hpp"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace fusestep::detail {

/// The tensors of a batch whose form works on whole matrices, and their places in the workspace.
class MatrixWork {
 public:
  MatrixWork(const TensorEntry& first, std::int32_t index, Range owned);

  /// Adds a tensor of the same group and grid, unless one is divided or the batch is large enough.
  bool take(const Device& device, std::int32_t index, Range owned);

  [[nodiscard]] std::int64_t workspace_bytes(const Device& device) const;
  /// Returns the workspace of the batch's sweeps, and enters the tensors' places in it.
  Workspace place(const Device& device, std::byte* workspace, std::span<MatrixRecord> records);

  /// What the host has read of the device's tables. It may be nothing.
  struct Known {
    std::vector<Progress> progress;
    std::vector<TensorRecord> records;
  };
  /// It is empty if no tensor is updated, and uses `members` as its memory.
  [[nodiscard]] std::optional<MatrixBatch> for_step(const OptimizerState& state, const Known& known,
                                                    std::vector<MatrixMember>& members) const;

 private:
  [[nodiscard]] std::int64_t value_bytes() const;
  [[nodiscard]] std::int64_t scratch_blocks(const Device& device) const;

  BlockGrid of_tensor_;
  Range owned_;
  std::int32_t group_;
  std::int64_t element_bytes_;
  std::vector<std::int32_t> tensors_;
  MatrixBatch batch_;
};

}  // namespace fusestep::detail
