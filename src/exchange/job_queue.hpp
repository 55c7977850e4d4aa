// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "exchange/pipeline.hpp"

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>

namespace fusestep::detail {

/// Runs a pipeline's jobs in order: while the caller waits for one, or beside the caller's work.
/// After a failure it drops them all, and nobody waits any more. One thread at a time may call it.
class JobQueue {
 public:
  /// Identifies a job by its place in the order of submission, counted from 1.
  using Ticket = std::int64_t;

  struct Failure {
    std::string text;  ///< names the rank
    bool is_own;
  };

  /// With `beside`, the jobs run on that Device, and a thread of the queue's own drives them unless
  /// the link is the caller's. `name` begins the text of this rank's failure.
  JobQueue(std::unique_ptr<Pipeline> pipeline, std::optional<Device> beside, std::string name,
           std::int64_t patience_ms);
  JobQueue(const JobQueue&) = delete;
  JobQueue& operator=(const JobQueue&) = delete;
  ~JobQueue();

  /// A job may be running on the other thread, so read only what jobs do not change.
  [[nodiscard]] const Pipeline& pipeline() const;
  /// Call this only once all jobs have ended.
  void replace_pipeline(std::unique_ptr<Pipeline> pipeline);

  Ticket submit(Job job);
  /// On the caller's link, enqueues all that was submitted, without waiting for it. Call it before
  /// returning to the caller with jobs under way.
  void flush();
  /// Returns true once the job's work has ended, or is enqueued on `device` and needs no other
  /// rank; false if it never will.
  bool wait(const Device& device, Ticket ticket);
  void wait_for_all(const Device& device);

  [[nodiscard]] std::optional<Failure> failure() const;
  /// For a failure that was found outside the queue. Returns once no transfer is under way.
  void fail(const std::string& text);
  /// Lets the weights that are on their way arrive, drops the other jobs, and stops the thread. The
  /// other ranks send those weights whatever their programs do next, so it waits for none of them.
  void close();

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
  std::unique_ptr<std::thread> thread_;
  pid_t process_;
};

}  // namespace fusestep::detail
