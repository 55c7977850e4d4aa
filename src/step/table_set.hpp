// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "step/tables.hpp"

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace fusestep::detail {

/// The records, on the host, that a TableSet is built from.
struct TableContents {
  Control control{};
  std::vector<GroupRecord> groups{};
  std::vector<int> kinds{};  ///< per group, its index in `rule_kinds`
  // Per tensor:
  std::vector<TensorRecord> tensors{};
  std::vector<BindingRecord> bindings{};
  std::vector<Progress> progress{};
  std::vector<std::int64_t> owned_sizes{};
  std::vector<std::int64_t> sizes{};
  bool sharded = false;
};

/// Owns the tables in device memory, and knows which launches cover them.
class TableSet {
 public:
  TableSet() = default;
  TableSet(const Device& device, TableContents contents);

  /// With the chunks of this rank's shard.
  [[nodiscard]] Tables owned() const;
  /// With chunks that cover every tensor whole.
  [[nodiscard]] Tables whole() const;
  [[nodiscard]] std::int64_t owned_chunks() const;
  [[nodiscard]] std::int64_t whole_chunks() const;

  /// Always follows the decision.
  void prepare(const Device& device) const;
  /// When sharded, `add_across_ranks` turns each rank's share of the norms into totals.
  void update(const Device& device,
              const std::function<void(std::span<Tally>)>& add_across_ranks = {}) const;

  DeviceArray<Control> control;
  DeviceArray<GroupRecord> groups;
  DeviceArray<TensorRecord> tensors;
  DeviceArray<BindingRecord> bindings;
  DeviceArray<Progress> progress;
  DeviceArray<std::uint8_t> present_elsewhere;

 private:
  void plan_owned_chunks(const Device& device, TableContents& contents);
  void plan_whole_chunks(const Device& device, const TableContents& contents);

  bool sharded_ = false;
  std::vector<Batch> batches_;
  DeviceArray<std::int32_t> members_;
  DeviceArray<Chunk> owned_chunks_;
  DeviceArray<Chunk> whole_chunks_;
  DeviceArray<double> partials_;
  DeviceArray<Tally> norm_shares_;
};

}  // namespace fusestep::detail
