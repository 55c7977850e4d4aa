// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "formats/strides.hpp"
#include "plan/holders.hpp"
#include "plan/partition.hpp"
#include "plan/shard_loads.hpp"

#include <fusestep/data_type.hpp>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace fusestep::detail {

/// Tensors that were added together and are held alike, and how they are cut into shards.
struct ShardedTensors {
  std::vector<std::size_t> tensors;  ///< in the partition's order
  /// Lays the tensors side by side. It also cuts them into shards, unless `parts` is given.
  Partition partition;
  std::vector<std::vector<Part>> parts{};  ///< by tensor, if each is cut by itself
  bool replicated = true;          ///< false for pieces that one rank holds, which are not cut
  bool has_single_owners = false;  ///< Muon's: each belongs to one of all ranks
  std::shared_ptr<const Holders> holders{};  ///< of blocks that several ranks hold
  /// With `holders`: each tensor's largest block on any rank.
  std::vector<std::int64_t> largest_blocks{};
  DataType weight_type{};
  DataType gradient_type{};
  DataType window_type{};
};

/// One of a tensor's arrays in device memory.
struct Address {
  void* data = nullptr;    ///< null reads as zeros
  std::int64_t first = 0;  ///< the element that is there
  std::int64_t reach = 0;  ///< its size and any padding after it that is ours to send and overwrite
  const Strides* strides = nullptr;  ///< null for a dense array

  bool operator==(const Address&) const = default;
};

/// How a rank's gradients enter the sum over ranks.
struct Contribution {
  double factor = 1;
  std::shared_ptr<const std::vector<double>> factors{};  ///< by rank, if they differ
  bool onto_earlier_sum = false;
};

/// One bucket's way between the ranks. Its arrays are in the order of the bucket's members.
struct Job {
  enum class Kind : std::uint8_t {
    reduce,    ///< leaves the sum over all ranks of `arrays` in the owners' `sums`
    gather,    ///< gives every rank the owners' `arrays`
    broadcast  ///< gives every rank those of rank 0
  };

  Kind kind;
  std::size_t bucket;
  DataType type;
  std::vector<Address> arrays{};
  std::vector<Address> sums{};
  Contribution contribution{};
  /// If there are addends, `arrays` are accumulation windows, and are reduced as if the addends had
  /// been added to them.
  std::vector<Address> addends{};
  DataType addend_type{};
  /// Whether the device has finished the work that comes before the job.
  std::function<bool()> may_start{};
};

/// A transport's buckets for an optimizer's tensors, and the means to move them. All ranks must
/// start the same jobs in the same order.
class Pipeline {
 public:
  struct Member {
    std::size_t set;  ///< of the ShardedTensors
    std::size_t index;
    std::size_t tensor;
  };
  using Buckets = std::vector<std::vector<Member>>;

  Pipeline() = default;
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  virtual ~Pipeline() = default;

  /// Returns a pipeline with the same transport for these tensors. The sets from `first_new` on are
  /// yet to be broadcast. The call is not collective, and leaves this pipeline unchanged.
  [[nodiscard]] virtual std::unique_ptr<Pipeline> planned_for(
      const Device& device, std::span<const ShardedTensors* const> sets,
      std::size_t first_new) const = 0;

  /// The members of a bucket have the same types.
  [[nodiscard]] const Buckets& buckets() const { return buckets_; }
  [[nodiscard]] const Buckets& broadcast_buckets() const { return broadcast_buckets_; }

  [[nodiscard]] virtual bool has_room() const { return true; }
  /// If it has to wait, it calls `pause` meanwhile.
  virtual void start(const Device& device, const Job& job, const std::function<void()>& pause) = 0;
  /// Returns whether a job got further.
  virtual bool advance(const Device& /*device*/) { return false; }
  /// The number of jobs from the oldest unfinished one to the latest that has started.
  [[nodiscard]] virtual std::int64_t open_jobs() const { return 0; }
  /// See Link::check_stream.
  virtual void check_stream() {}
  /// See Link::give_up. The pipeline must then never be destroyed.
  virtual void give_up(const std::string& reason) = 0;

 protected:
  Buckets buckets_;
  Buckets broadcast_buckets_;
};

}  // namespace fusestep::detail
