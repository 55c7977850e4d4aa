// SPDX-License-Identifier: Apache-2.0
#include "state/window.hpp"

#include "state/optimizer_state.hpp"

#include <fusestep/error.hpp>

#include <algorithm>

namespace fusestep::detail {
namespace {

void note_windows(OptimizerState& state, std::span<const Progress> progress) {
  state.window.in_window.resize(progress.size());
  std::ranges::transform(progress, state.window.in_window.begin(), &Progress::in_window);
}

/// Flags that the ranks merge in one extra byte after the list of present tensors.
enum : std::uint8_t { callers_flag = 1, is_stale = 2, has_failed = 4, has_reports = 8 };

/// Submits the buckets from a place in their order on, and waits for all.
std::uint8_t reduce_from(const OptimizerState& state, std::size_t first, const Summands& summands) {
  if (!state.distribution().is_sharded) return 0;
  JobQueue& jobs = state.exchange->jobs();
  if (state.distribution().reduces_gradients) {
    const Mark after = mark_for_jobs(state);
    for (const std::size_t bucket : std::span(state.overlap.order).subspan(first)) {
      jobs.submit(reduction_job(state, bucket, summands, after));
    }
  }
  jobs.wait_for_all(state.device);
  return jobs.failure() ? has_failed : 0;
}

void raise_any_failure(const OptimizerState& state, std::uint8_t flags) {
  if ((flags & has_failed) == 0) return;
  JobQueue& jobs = state.exchange->jobs();
  const Channel& ranks = state.channel();
  const std::optional<JobQueue::Failure> failure = jobs.failure();
  // All ranks raise one text, preferably that of a rank that met the failure itself.
  const int order = !failure ? 2 : failure->is_own ? 0 : 1;
  const int witness = ranks.lowest(order * ranks.size() + ranks.rank()) % ranks.size();
  const std::string text = ranks.text_of(witness, failure ? failure->text : "");
  jobs.fail(text);
  ranks.agree([&] {
    if (ranks.is_root()) throw Error(text);
  });
}

/// Discards the open window, whose sums a failed transfer left incomplete. Earlier state is whole.
void drop_window(OptimizerState& state, Counters counters, std::span<Progress> progress) {
  state.exchange->jobs().fail("a transfer has failed on another rank");
  counters.window_calls = 0;
  counters.window_overflow = false;
  counters.window_scale = 0;
  store_on_device(state.device, &state.tables.control.data()->counters, counters);
  for (Progress& each : progress) each.in_window = false;
  state.tables.progress.write(state.device, 0, progress);
  state.window = {.exists = true, .in_window = std::vector<std::uint8_t>(progress.size())};
}

}  // namespace

Buffer allocate_window(const Device& device, const StateBuffers& buffers,
                       std::span<TensorRecord> records) {
  Buffer window = device.allocate("FuseStep::State::window", buffers.window_bytes());
  for (std::size_t k = 0; k < buffers.tensors.size(); ++k) {
    records[buffers.tensors[k]][TensorArray::window] =
        Numbers{window.get(), buffers.window_type}.from(buffers.window_at[k]).data;
  }
  return window;
}

bool closes_window(const OptimizerState& state, bool takes_gradients, bool last_in_window) {
  const Window& window = state.window;
  if (!takes_gradients) return window.calls > 0;
  return window.next.closes(state.settings.accumulation, window.calls + 1, last_in_window);
}

Reduced reduce_window(OptimizerState& state, const Summands& summands,
                      std::vector<std::uint8_t> has_own, bool flag) {
  const Overlap::Reports& reports = state.overlap.reports;
  const std::vector<std::uint8_t>& folded = state.window.folded;
  std::vector<std::uint8_t>& present = has_own;
  for (std::size_t tensor = 0; tensor < folded.size(); ++tensor) present[tensor] |= folded[tensor];
  present.push_back(reduce_from(state, reports.started, summands) | (flag ? callers_flag : 0) |
                    (started_gradients_changed(state) ? is_stale : 0) |
                    (reports.total > 0 ? has_reports : 0));
  state.channel().merge_bits(present);
  const std::uint8_t flags = present.back();
  present.pop_back();
  raise_any_failure(state, flags);

  if ((flags & is_stale) != 0) {
    std::uint8_t again = reduce_from(state, 0, summands);
    state.channel().merge_bits({&again, 1});
    raise_any_failure(state, again);
  }
  if ((flags & has_reports) != 0 && !state.overlap.order_is_learnt) learn_order(state);
  forget_reports(state);
  add_call_to_window(state);
  state.window.folded.clear();
  return {std::move(present), (flags & callers_flag) != 0};
}

std::vector<std::uint8_t> fold_window(OptimizerState& state) {
  const Counters counters = state.read_control().counters;
  std::vector<std::uint8_t> has_own(state.list.tensors().size());
  if (counters.window_calls == 0) return has_own;
  if (state.distribution().clips_before_reduction) {
    throw Error(
        "an accumulation window is open, expected none with clip_before_reduction: each rank's sum "
        "must stay its own until it is clipped");
  }

  std::vector<Progress> progress = state.tables.progress.read(state.device);
  std::ranges::transform(progress, has_own.begin(), &Progress::in_window);
  if (state.distribution().is_sharded &&
      state.channel().lowest(state.exchange->jobs().failure() ? 0 : 1) == 0) {
    drop_window(state, counters, progress);
    return std::vector<std::uint8_t>(has_own.size());
  }
  settle_jobs(state);
  const auto [present, has_overflow] = reduce_window(state, present_summands(state, has_own, false),
                                                     has_own, counters.window_overflow);
  store_on_device(state.device, &state.tables.control.data()->counters.window_overflow,
                  has_overflow);
  if (state.distribution().reduces_gradients) state.window.folded = present;
  for (const StateBuffers& buffers : state.buffers) {
    for (std::size_t k = 0; k < buffers.tensors.size(); ++k) {
      const std::size_t tensor = buffers.tensors[k];
      const bool stays_here = !state.reduces(buffers) && present[tensor] != 0;
      if (stays_here && has_own[tensor] == 0) {
        state.device.zero(buffers.window_of(k), buffers.sizes[k] * size_of(buffers.window_type));
      }
      progress[tensor].in_window = stays_here;
    }
  }
  note_windows(state, progress);
  state.tables.progress.write(state.device, 0, progress);
  return present;
}

void reopen_window(OptimizerState& state, const std::vector<std::uint8_t>& in_window,
                   std::span<Progress> progress) {
  state.window.folded.clear();
  note_windows(state, progress);
  if (in_window.empty()) return;
  if (state.distribution().reduces_gradients) state.window.folded = in_window;
  for (const StateBuffers& buffers : state.buffers) {
    if (state.reduces(buffers)) {
      state.device.zero(buffers.reduced.get(), buffers.reduced_bytes());
      continue;
    }
    state.device.zero(buffers.window.get(), buffers.window_bytes());
    for (const std::size_t tensor : buffers.tensors) {
      progress[tensor].in_window = in_window[tensor] != 0;
    }
  }
  note_windows(state, progress);
}

}  // namespace fusestep::detail
