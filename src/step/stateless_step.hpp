// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "kernels/tables.hpp"
#include "state/settings.hpp"

#include <cstddef>
#include <cstdint>
#include <vector>

namespace fusestep::detail {

/// A tensor whose moments are the caller's. It is small, as it travels in a kernel's arguments.
struct StatelessTensor {
  void* weight = nullptr;
  void* gradient = nullptr;
  void* moments[2] = {};
  std::int64_t size = 0;
  std::int64_t work_before = 0;  ///< the work of earlier tensors, in Chunk::work_end's units
  std::int32_t first_chunk = 0;
  DataType weight_type{};
  DataType gradient_type{};
  DataType moment_type{};
};

/// One step of an element-wise rule. The device builds the tables afresh in borrowed memory, so the
/// host keeps nothing and makes no copy that could wait, and a graph can hold the whole step.
class StatelessStep {
 public:
  StatelessStep(const Device& device, const GroupEntry& group,
                std::vector<StatelessTensor> tensors);

  [[nodiscard]] std::int64_t bytes() const;
  /// `memory` has `bytes`, aligned for a double, and lasts until the step has run.
  void enqueue(std::byte* memory, std::int64_t step, DeviceScalar noop_flag) const;

 private:
  const Device& device_;
  const GroupEntry& group_;
  const RuleForm& form_;
  std::vector<StatelessTensor> tensors_;
  std::vector<Batch> batches_;
  std::int64_t chunks_ = 0;
};

}  // namespace fusestep::detail
