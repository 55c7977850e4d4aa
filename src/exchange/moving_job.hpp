// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/link.hpp"
#include "exchange/job.hpp"
#include "exchange/run_kernels.hpp"
#include "plan/itinerary.hpp"
#include "plan/slots.hpp"

#include <array>
#include <cstdint>
#include <variant>
#include <vector>

namespace fusestep::detail {

/// The buffers of one job under way.
struct JobBuffers {
  enum : std::uint8_t { packed, incoming, partial_sums, staged_out, staged_in, count };

  std::array<Buffer, count> memory{};
  std::array<std::int64_t, count> bytes{};
};

/// A bucket's plan, and what its kernels read in device memory.
struct PlannedBucket {
  /// A table of addresses, with a copy on the host so that only changes are sent.
  struct Table {
    Address* on_device = nullptr;
    std::vector<Address> on_host{};
  };
  enum : std::uint8_t { terms, addends, sums, weights, tables };

  std::variant<BucketItinerary, SlotLayout> plan;
  /// The plan's lists of runs. The first is that of the gradients.
  std::vector<RunList> runs{};
  std::array<Table, tables> addresses{};
};

/// A job that has started, in the tree or through collectives.
class MovingJob {
 public:
  MovingJob(const MovingJob&) = delete;
  MovingJob& operator=(const MovingJob&) = delete;
  virtual ~MovingJob() = default;

  /// Whether all its work has been done, or enqueued on the device.
  [[nodiscard]] virtual bool has_ended() const = 0;
  /// Returns whether it got further.
  virtual bool advance(const Device& device) = 0;

 protected:
  /// Sends the job's addresses to the device. If it has addends, it packs their sums with the
  /// windows.
  MovingJob(const Device& device, const JobBuffers& buffers, PlannedBucket& bucket, Job job);

  [[nodiscard]] std::byte* buffer(int which) const { return buffers_.memory.at(which).get(); }
  [[nodiscard]] MemberArrays arrays(int table, DataType type) const {
    return {bucket_.addresses.at(table).on_device, static_cast<std::int64_t>(type)};
  }
  /// A sum over these positions that has no terms and no target yet.
  [[nodiscard]] SumArguments sum_over(RunList runs, Range range) const;
  /// Makes this rank's gradients the first term.
  void take_gradients(SumArguments& sum) const;
  /// Makes the shard's sums the target.
  void complete(SumArguments& sum) const;

  const PlannedBucket& bucket_;
  Job job_;

 private:
  const JobBuffers& buffers_;
};

}  // namespace fusestep::detail
