// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "exchange/job_queue.hpp"
#include "kernels/tables.hpp"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

// The order of a step's buckets, and those that travel outside the step. Buckets are reduced in one
// order on all ranks, so the ranks need not agree on what is ready.

namespace fusestep::detail {

struct OptimizerState;

struct Overlap {
  /// What the caller has reported since the latest reduction.
  struct Reports {
    std::vector<std::uint8_t> of_tensors{};
    std::vector<std::size_t> counts{};     ///< by bucket
    std::vector<std::int64_t> ready_at{};  ///< by bucket: `total` when it became ready, or 0
    std::int64_t total = 0;
    std::size_t started = 0;  ///< how many buckets of `order` have been started
    bool are_stale = false;   ///< the started reductions must be done again
    /// The bindings that were started, and what keeps their memory alive.
    std::vector<std::pair<std::size_t, BindingRecord>> bindings{};
    std::vector<std::shared_ptr<const void>> owners{};
  };

  std::vector<std::size_t> order{};
  bool order_is_learnt = false;
  std::vector<std::vector<std::size_t>> buckets_of_tensor{};  ///< only with overlap
  Reports reports{};
  std::vector<JobQueue::Ticket> weights{};  ///< by tensor: the last job that gathers it
  JobQueue::Ticket all_weights = 0;
};

/// The initial state for a new pipeline. It assumes that gradients become ready in reverse order.
Overlap make_overlap(const Pipeline& pipeline, std::size_t tensors, bool overlaps);

/// Returns a Job's `after`: the device work enqueued so far, if jobs run on another stream.
Mark mark_for_jobs(const OptimizerState& state);

/// Optimizer::gradients_ready. Local.
void report_gradients(OptimizerState& state, std::span<const std::size_t> tensors);
/// Whether any gradient has changed since its bucket was started.
bool started_gradients_changed(const OptimizerState& state);
/// Call after all buckets have been reduced.
void forget_reports(OptimizerState& state);
/// Puts the buckets in the order in which they became ready on the slowest rank. Collective.
void learn_order(OptimizerState& state);

/// Finishes all jobs under way and forgets the reports. Call it before submitting jobs outside a
/// step. Collective.
void settle_jobs(OptimizerState& state);

}  // namespace fusestep::detail
