// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "step/settings.hpp"
#include "step/tables.hpp"

#include <cstdint>
#include <functional>
#include <map>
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
  std::map<std::int32_t, MatrixShape> matrices{};  ///< of the tensors that are updated as such
  bool sharded = false;
};

/// What an update needs from the host, for some rules.
struct UpdateContext {
  std::span<const GroupEntry> groups{};
  /// Wait to learn which matrices have an update due, rather than multiply them all.
  bool skips_idle_matrices = false;
  /// When sharded: turns each rank's share of LAMB's norms into totals.
  std::function<void(std::span<Tally>)> add_across_ranks{};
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
  [[nodiscard]] bool has_matrices() const { return !matrices_.empty(); }

  /// Always follows the decision.
  void prepare(const Device& device) const;
  void update(const Device& device, const UpdateContext& context) const;

  DeviceArray<Control> control;
  DeviceArray<GroupRecord> groups;
  DeviceArray<TensorRecord> tensors;
  DeviceArray<BindingRecord> bindings;
  DeviceArray<Progress> progress;
  DeviceArray<std::uint8_t> present_elsewhere;

 private:
  void plan_owned_chunks(const Device& device, TableContents& contents);
  void plan_whole_chunks(const Device& device, const TableContents& contents);
  void plan_matrices(const Device& device, const TableContents& contents);
  void find_trust_ratios(const Device& device, const Batch& batch,
                         const UpdateContext& context) const;
  void update_matrices(const Device& device, const UpdateContext& context) const;

  bool sharded_ = false;
  std::vector<Batch> batches_;
  DeviceArray<std::int32_t> members_;
  DeviceArray<Chunk> owned_chunks_;
  DeviceArray<Chunk> whole_chunks_;
  DeviceArray<double> partials_;
  DeviceArray<Tally> sum_nodes_;
  DeviceArray<Tally> norm_shares_;
  std::vector<Matrix> matrices_;
  Buffer workspace_{};
};

}  // namespace fusestep::detail
