// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "exchange/moving_job.hpp"

#include <cstdint>
#include <span>
#include <vector>

namespace fusestep::detail {

/// Takes a job through the rounds of the tree. Each is packed and started, and once it has ended,
/// its data is summed or unpacked.
class TreeJob final : public MovingJob {
 public:
  struct Slot {
    Link& link;
    int index;
    bool stages_on_host;
    std::int64_t long_run;  ///< see for_each_segment
  };

  TreeJob(const Device& device, const Slot& slot, const JobBuffers& buffers, PlannedBucket& bucket,
          Job job);

  [[nodiscard]] bool has_ended() const override { return rounds_.empty(); }
  bool advance(const Device& device) override;

 private:
  [[nodiscard]] DataType type_of(Payload payload) const;
  [[nodiscard]] static int table_of(Payload payload);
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
  const BucketItinerary& itinerary_;
  std::span<const Round> rounds_;  // the one under way, and those after it
  std::vector<LinkMessage> sends_;
  std::vector<LinkMessage> receives_;
};

}  // namespace fusestep::detail
