// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "exchange/moving_job.hpp"

namespace fusestep::detail {

/// Packs a bucket, has the link's collectives carry it, and unpacks it. The collectives run on a
/// stream of their own, so that the next bucket is packed meanwhile. The host never waits here.
class CollectiveJob final : public MovingJob {
 public:
  /// The order of a SlotLayout's lists in PlannedBucket::runs.
  enum : std::uint8_t { all, held, others };

  CollectiveJob(const Device& device, const Device& transfers, Link& link,
                const JobBuffers& buffers, PlannedBucket& bucket, Job job);

  [[nodiscard]] bool has_ended() const override { return has_ended_; }
  bool advance(const Device& device) override;

 private:
  [[nodiscard]] bool reduces() const { return job_.kind == Job::Kind::reduce; }
  /// The buffer that travels. Gradients are widened in it, since collectives sum in the type that
  /// they are given.
  [[nodiscard]] Numbers slots() const;
  void pack(const Device& device) const;
  void carry(const Device& transfers, Link& link, bool sums) const;

  const SlotLayout& layout_;
  Mark arrived_;
  bool has_ended_ = false;
};

}  // namespace fusestep::detail
