// SPDX-License-Identifier: Apache-2.0
#include "state/overlap.hpp"

#include "state/optimizer_state.hpp"
#include "state/summands.hpp"

#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>

namespace fusestep::detail {
namespace {

/// Whether the next call's reduction can start from the gradients that are ready.
bool can_start_early(const OptimizerState& state) {
  const Distribution& distribution = state.distribution();
  if (!distribution.starts_early) return false;
  if (!state.window.folded.empty()) return distribution.sums_calls_apart();
  if (!state.window.exists || distribution.reduces_each_call) return true;
  return closes_window(state, true, false);
}

void start_ready_buckets(OptimizerState& state) {
  Overlap& overlap = state.overlap;
  Overlap::Reports& reports = overlap.reports;
  JobQueue& jobs = state.exchange->jobs();
  std::optional<Mark> after;
  for (; reports.started < overlap.order.size(); ++reports.started) {
    const std::size_t bucket = overlap.order[reports.started];
    if (reports.ready_at[bucket] == 0) return;
    if (!after) after = mark_for_jobs(state);
    for (const Pipeline::Member& member : jobs.pipeline().buckets()[bucket]) {
      reports.bindings.emplace_back(member.tensor, state.list.bindings()[member.tensor]);
      reports.owners.push_back(state.list.tensors()[member.tensor].gradient_owner.owner);
    }
    jobs.submit(reduction_job(state, bucket, summands_before_call(state), *after));
  }
}

}  // namespace

Overlap make_overlap(const Pipeline& pipeline, std::size_t tensors, bool overlaps) {
  const Pipeline::Buckets& buckets = pipeline.buckets();
  Overlap overlap{.order = std::vector<std::size_t>(buckets.size()),
                  .weights = std::vector<JobQueue::Ticket>(tensors)};
  std::iota(overlap.order.rbegin(), overlap.order.rend(), std::size_t{0});
  if (!overlaps) return overlap;
  overlap.buckets_of_tensor.resize(tensors);
  for (std::size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    for (const Pipeline::Member& member : buckets[bucket]) {
      overlap.buckets_of_tensor[member.tensor].push_back(bucket);
    }
  }
  return overlap;
}

Mark mark_for_jobs(const OptimizerState& state) {
  return state.distribution().overlaps ? state.device.mark_work() : Mark{};
}

void report_gradients(OptimizerState& state, std::span<const std::size_t> tensors) {
  Overlap& overlap = state.overlap;
  Overlap::Reports& reports = overlap.reports;
  if (!can_start_early(state)) return;
  const Pipeline::Buckets& buckets = state.exchange->jobs().pipeline().buckets();
  reports.of_tensors.resize(state.list.tensors().size());
  reports.counts.resize(buckets.size());
  reports.ready_at.resize(buckets.size());
  const auto started = std::span(overlap.order).first(reports.started);
  for (const std::size_t tensor : tensors) {
    state.list.tensors()[tensor].gradient_owner.use(false);
    const bool is_new = std::exchange(reports.of_tensors[tensor], 1) == 0;
    for (const std::size_t bucket : overlap.buckets_of_tensor[tensor]) {
      if (!is_new) {
        reports.are_stale = reports.are_stale || std::ranges::count(started, bucket) > 0;
      } else if (++reports.counts[bucket] == buckets[bucket].size()) {
        reports.ready_at[bucket] = reports.total + 1;
      }
    }
    ++reports.total;
  }
  if (!reports.are_stale) start_ready_buckets(state);
}

bool started_gradients_changed(const OptimizerState& state) {
  const Overlap::Reports& reports = state.overlap.reports;
  return reports.are_stale || std::ranges::any_of(reports.bindings, [&](const auto& entry) {
           return state.list.bindings()[entry.first] != entry.second;
         });
}

void forget_reports(OptimizerState& state) { state.overlap.reports = {}; }

void learn_order(OptimizerState& state) {
  Overlap& overlap = state.overlap;
  const std::vector<std::int64_t>& ready_at = overlap.reports.ready_at;
  std::vector<std::int64_t> negated(overlap.order.size());  // a rank without reports has no say
  for (std::size_t bucket = 0; bucket < ready_at.size(); ++bucket) {
    negated[bucket] =
        ready_at[bucket] == 0 ? std::numeric_limits<std::int64_t>::min() : -ready_at[bucket];
  }
  state.channel().minimum(negated);
  std::ranges::stable_sort(overlap.order, std::greater<>(),
                           [&](std::size_t bucket) { return negated[bucket]; });
  overlap.order_is_learnt = true;
}

void settle_jobs(OptimizerState& state) {
  if (!state.distribution().overlaps) return;
  Overlap& overlap = state.overlap;
  JobQueue& jobs = state.exchange->jobs();
  // Start each bucket that any rank has started, since that rank's job can end only if this one
  // takes part. The sums are thrown away.
  const auto most =
      static_cast<std::size_t>(-state.channel().lowest(-static_cast<int>(overlap.reports.started)));
  const Mark after = mark_for_jobs(state);
  for (std::size_t place = overlap.reports.started; place < most; ++place) {
    jobs.submit(reduction_job(state, overlap.order[place], no_summands(state), after));
  }
  jobs.wait_for_all(state.device);
  forget_reports(state);
}

}  // namespace fusestep::detail
