// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "kernels/tables.hpp"

#include <cstddef>
#include <cstdint>
#include <vector>

namespace fusestep::detail {

/// The records, on the host, that DeviceTables are built from.
struct TableContents {
  Control control{};
  std::vector<GroupRecord> groups{};
  std::vector<TensorRecord> tensors{};
  std::vector<BindingRecord> bindings{};
  std::vector<Progress> progress{};
  std::vector<MatrixRecord> matrices{};  ///< only if a rule needs them
  std::vector<std::int32_t> members{};
  std::vector<Chunk> owned_chunks{};
  std::vector<Chunk> whole_chunks{};  ///< only when sharded
  std::int64_t step_stride = 0;
  bool is_sharded = false;
};

/// Owns the tables in device memory.
class DeviceTables {
 public:
  DeviceTables() = default;
  DeviceTables(const Device& device, const TableContents& contents);

  /// With the chunks of this rank's shard.
  [[nodiscard]] Tables owned() const;
  /// With chunks that cover every tensor whole.
  [[nodiscard]] Tables whole() const;
  [[nodiscard]] std::int64_t owned_chunks() const;
  [[nodiscard]] std::int64_t whole_chunks() const;
  /// From now on a step on these tables touches no array, and only sets its Call::outcome.
  void disarm(const Device& device) const;

  DeviceArray<Control> control;  ///< when sharded, a second one has room for a copy
  DeviceArray<GroupRecord> groups;
  DeviceArray<TensorRecord> tensors;
  DeviceArray<BindingRecord> bindings;
  DeviceArray<Progress> progress;
  DeviceArray<std::uint8_t> present_elsewhere;
  bool has_followers = false;  ///< see TensorRecord::followers
  bool has_noise_keys = false;
  bool has_limits = false;             ///< for the cells of any tensor
  mutable bool were_captured = false;  ///< a graph holds kernels that read these tables
  /// A graph holds kernels that were launched with Tables::all_are_regular.
  mutable bool regular_step_was_captured = false;

 private:
  bool is_sharded_ = false;
  std::int64_t step_stride_ = 0;
  DeviceArray<MatrixRecord> matrices_;
  DeviceArray<std::int32_t> members_;
  DeviceArray<Chunk> owned_chunks_;
  DeviceArray<Chunk> whole_chunks_;
  DeviceArray<double> partials_;
  DeviceArray<SumPair> sum_nodes_;
  DeviceArray<std::byte> step_constants_;
};

}  // namespace fusestep::detail
