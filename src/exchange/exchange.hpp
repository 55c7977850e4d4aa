// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"
#include "device/device.hpp"
#include "plan/partition.hpp"

#include <fusestep/flat_storage.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

namespace fusestep {
struct Sharding;
}

namespace fusestep::detail {

/// How the work is divided, and this rank's part in it. The defaults are those of one process.
struct Distribution {
  bool is_sharded = false;  ///< even over one rank; a step then asks the host what to do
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

/// Moves an optimizer's arrays between its ranks. As it stands it serves one process, which has
/// nothing to move. Every function but the getters is collective, and waits.
class Exchange {
 public:
  Exchange() = default;
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  virtual ~Exchange() = default;

  [[nodiscard]] const Distribution& distribution() const { return distribution_; }
  [[nodiscard]] virtual const Channel& channel() const { return one_process_; }

  /// Makes room for FlatArrays of so many segments. Not collective.
  virtual void reserve(const Device& /*device*/, std::size_t /*segments*/) {}

  /// Leaves in `sum`, which holds this rank's shard in fp32 or fp64, the sum over all ranks. Only
  /// for a Distribution that reduces gradients.
  virtual void reduce(const Device& /*device*/, const Partition& /*partition*/,
                      const FlatArray& /*gradients*/, const Contribution& /*contribution*/,
                      void* /*sum*/) {}
  /// Gives every rank the shards of the others.
  virtual void share(const Device& /*device*/, const Partition& /*partition*/,
                     const FlatArray& /*weights*/) {}
  /// Gives every rank the whole of rank 0's.
  virtual void broadcast(const Device& /*device*/, const Partition& /*partition*/,
                         const FlatArray& /*weights*/) {}

 protected:
  Distribution distribution_;

 private:
  Channel one_process_;
};

/// Collective. Exists only in a build with MPI.
std::unique_ptr<Exchange> connect(const Device& device, const Sharding& sharding);

}  // namespace fusestep::detail
