// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/link.hpp"
#include "exchange/pipeline.hpp"
#include "exchange/run_kernels.hpp"
#include "plan/schedule.hpp"

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace fusestep::detail {

/// The buffers of one job under way.
struct JobBuffers {
  enum : std::uint8_t { packed, incoming, partial_sums, staged_out, staged_in, count };

  std::array<Buffer, count> memory{};
  std::array<std::int64_t, count> bytes{};
};

/// A bucket's schedule, and what its kernels read in device memory.
struct ScheduledBucket {
  /// A table of addresses, with a copy on the host so that only changes are sent.
  struct Table {
    Address* on_device = nullptr;
    std::vector<Address> on_host{};
  };
  enum : std::uint8_t { terms, addends, sums, weights, tables };

  BucketSchedule schedule;
  std::vector<RunList> runs{};
  std::array<Table, tables> addresses{};
};

/// Takes a job through its rounds. Each is packed and started, and once it has ended, its data is
/// summed or unpacked.
class ScheduledJob {
 public:
  struct Slot {
    Link& link;
    int index;
    const JobBuffers& buffers;
    bool stages_on_host;
    std::int64_t long_run;  ///< see for_each_segment
  };

  ScheduledJob(const Device& device, const Slot& slot, ScheduledBucket& bucket, Job job);

  [[nodiscard]] bool has_ended() const { return rounds_.empty(); }
  /// Returns whether a round has ended.
  bool advance(const Device& device);

 private:
  [[nodiscard]] std::byte* buffer(int which) const { return slot_.buffers.memory.at(which).get(); }
  [[nodiscard]] DataType type_of(Payload payload) const;
  [[nodiscard]] const ScheduledBucket::Table& table_of(Payload payload) const;
  /// Where the run lies in its own array, if it can travel from or to there; otherwise null.
  [[nodiscard]] void* in_place(Payload payload, const Run* run) const;
  [[nodiscard]] void* partial_sums_at(std::int64_t position) const;
  /// The buffer that receives a message which does not go straight to its arrays.
  [[nodiscard]] Numbers landing_of(const Message& message, bool on_host) const;

  /// Whether the first sender's long runs arrive where their sums will be, which saves a pass over
  /// that memory.
  [[nodiscard]] bool receives_in_place(const Summation& sum) const;

  void start_round(const Device& device);
  void prepare_send(const Device& device, const Message& message, bool is_new_range);
  void prepare_receive(const Message& message);
  void finish_round(const Device& device) const;
  void add(const Device& device, const Summation& sum) const;

  Slot slot_;
  const ScheduledBucket& bucket_;
  Job job_;
  std::span<const Round> rounds_;  // the one under way, and those after it
  std::vector<LinkMessage> sends_;
  std::vector<LinkMessage> receives_;
};

}  // namespace fusestep::detail
