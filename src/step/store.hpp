// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "exchange/exchange.hpp"
#include "plan/partition.hpp"
#include "step/catalog.hpp"
#include "step/tables.hpp"

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace fusestep::detail {

/// The state of tensors that were added together and are held alike. Each store is cut into shards
/// by itself, so memory is shared evenly, and adding a group moves no earlier state.
struct Store {
  std::vector<std::size_t> tensors;  ///< in the partition's order
  Partition partition;
  bool replicated = true;  ///< false for the caller's pieces, which are not cut again
  int shard = 0;
  DataType weight_type{};
  DataType gradient_type{};
  DataType window_type{};
  Buffer state{};
  Buffer reduced{};  ///< this shard's positions
  Buffer window{};   ///< all positions

  [[nodiscard]] std::int64_t reduced_bytes() const;
  [[nodiscard]] std::int64_t window_bytes() const;
};

/// Allocates the state, all but windows, of the tensors from `records.size()` on, and appends their
/// records. `matrix_loads` is the cost of the matrices that each shard owns, and grows likewise.
std::vector<Store> make_stores(const Device& device, const Catalog& catalog, const Role& role,
                               const StepSettings& settings, std::vector<TensorRecord>& records,
                               std::vector<double>& matrix_loads);

/// A window for the store, entered in its tensors' records.
Buffer make_window(const Device& device, const Store& store, std::span<TensorRecord> records);

}  // namespace fusestep::detail
