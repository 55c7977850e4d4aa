// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "plan/partition.hpp"
#include "storage/binned_sum.hpp"

#include <fusestep/flat_storage.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace fusestep {
struct Sharding;
}

namespace fusestep::detail {

class Communicator;

/// A rank's part in the work. The defaults are those of one process.
struct Role {
  int rank = 0;
  int ranks = 1;
  int shard = 0;
  int shards = 1;
  int replica = 0;
  bool reduces_gradients = false;
  bool averages_gradients = false;
  bool clips_before_reduction = false;
  bool broadcasts_weights = false;
  std::optional<FlatStorage> storage{};
};

/// One array's place in a Partition's index space.
struct Segment {
  void* data;  ///< null reads as zeros
  std::int64_t position;
  std::int64_t size;
  std::int64_t reach;  ///< `size` and any padding after it that is ours to send and overwrite
};

/// Arrays of one type in device memory, by rising position, none empty.
struct FlatArray {
  DataType type;
  std::vector<Segment> segments;
};

/// How a rank's gradients enter the sum over ranks.
struct Contribution {
  double factor = 1;
  bool factors_differ = false;  ///< between ranks
  bool onto_earlier_sum = false;
};

/// All that an optimizer says to other ranks. Every function but the getters is collective, and
/// waits. It names no type of MPI's, so that the optimizer builds without it.
class Exchange {
 public:
  Exchange() = default;
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  virtual ~Exchange() = default;

  [[nodiscard]] virtual const Role& role() const = 0;
  [[nodiscard]] virtual const Communicator& communicator() const = 0;

  /// Makes room for FlatArrays of so many segments. Not collective.
  virtual void reserve(const Device& device, std::size_t segments) = 0;

  /// See Communicator::agree.
  virtual void agree(std::string_view call, const std::optional<std::string>& failure,
                     const std::string& facts) const = 0;

  // Small arrays on the host.

  virtual void merge_bits(std::span<std::uint8_t> bytes) const = 0;
  virtual void add(std::span<Tally> tallies) const = 0;
  [[nodiscard]] virtual std::vector<Range> gather(Range own) const = 0;

  // Arrays on the device.

  /// Leaves in `sum`, which holds this rank's shard in fp32 or fp64, the sum over all ranks.
  virtual void reduce(const Device& device, const Partition& partition, const FlatArray& gradients,
                      const Contribution& contribution, void* sum) = 0;
  /// Gives every rank the shards of the others.
  virtual void share(const Device& device, const Partition& partition,
                     const FlatArray& weights) = 0;
  /// Gives every rank the whole of rank 0's.
  virtual void broadcast(const Device& device, const Partition& partition,
                         const FlatArray& weights) = 0;
};

/// Collective. Exists only in a build with MPI.
std::unique_ptr<Exchange> connect(const Device& device, const Sharding& sharding);

}  // namespace fusestep::detail
