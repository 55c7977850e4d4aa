// SPDX-License-Identifier: Apache-2.0
#include "state/window.hpp"

#include "state/optimizer_state.hpp"
#include "state/sharing.hpp"

#include <fusestep/error.hpp>

#include <algorithm>

namespace fusestep::detail {
namespace {

void* sums_of(const StateBuffers& buffers, std::size_t k) {
  return Numbers{buffers.window.get(), buffers.window_type}
      .from(buffers.partition.position(k))
      .data;
}

/// The tensors that have a gradient on any rank. The caller's overflow flag rides along.
std::vector<std::uint8_t> present_anywhere(const OptimizerState& state,
                                           std::vector<std::uint8_t> present, bool overflow) {
  const std::vector<std::uint8_t>& folded = state.window.folded;
  for (std::size_t tensor = 0; tensor < folded.size(); ++tensor) present[tensor] |= folded[tensor];
  present.push_back(overflow ? 1 : 0);
  state.channel().merge_bits(present);
  store_on_device(state.device, &state.tables.control.data()->counters.window_overflow,
                  present.back() != 0);
  present.pop_back();
  return present;
}

FlatArray own_sums(const StateBuffers& buffers, const std::vector<std::uint8_t>& has_own) {
  FlatArray sums{.type = buffers.window_type, .segments = {}};
  for (std::size_t k = 0; k < buffers.tensors.size(); ++k) {
    if (has_own[buffers.tensors[k]] == 0 || buffers.partition.size(k) == 0) continue;
    const std::int64_t position = buffers.partition.position(k);
    sums.segments.push_back({.data = sums_of(buffers, k),
                             .position = position,
                             .size = buffers.partition.size(k),
                             .reach = buffers.partition.position(k + 1) - position});
  }
  return sums;
}

}  // namespace

Buffer allocate_window(const Device& device, const StateBuffers& buffers,
                       std::span<TensorRecord> records) {
  Buffer window = device.allocate("FuseStep::State::window", buffers.window_bytes());
  for (std::size_t k = 0; k < buffers.tensors.size(); ++k) {
    records[buffers.tensors[k]].window =
        Numbers{window.get(), buffers.window_type}.from(buffers.partition.position(k)).data;
  }
  return window;
}

std::vector<std::uint8_t> share_presence(const OptimizerState& state, const Control& control) {
  const std::size_t count = state.list.tensors().size();
  const std::vector<Progress> progress =
      state.window.exists ? state.tables.progress.read(state.device) : std::vector<Progress>(count);
  std::vector<std::uint8_t> has_own(count);
  for (std::size_t tensor = 0; tensor < count; ++tensor) {
    const bool in_call =
        control.call.takes_gradients && state.list.bindings()[tensor].has_gradient != 0;
    has_own[tensor] = in_call || progress[tensor].in_window ? 1 : 0;
  }
  state.tables.present_elsewhere.write(
      state.device, 0, present_anywhere(state, has_own, control.counters.window_overflow));
  return has_own;
}

void reduce_window(OptimizerState& state, const std::vector<std::uint8_t>& has_own, double factor) {
  const Distribution& distribution = state.distribution();
  const Contribution contribution{
      .factor = distribution.averages_gradients ? factor / distribution.ranks : factor,
      .factors_differ = distribution.clips_before_reduction,
      .onto_earlier_sum = !state.window.folded.empty()};
  for (const StateBuffers& buffers : state.buffers) {
    if (!state.reduces(buffers)) continue;
    state.exchange->reduce(
        state.device, buffers.partition,
        state.window.exists ? own_sums(buffers, has_own) : callers_gradients(state, buffers),
        contribution, buffers.reduced.get());
  }
  state.window.folded.clear();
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
  std::vector<std::uint8_t> present = present_anywhere(state, has_own, counters.window_overflow);
  reduce_window(state, has_own, 1);
  if (state.distribution().reduces_gradients) state.window.folded = present;
  for (const StateBuffers& buffers : state.buffers) {
    for (std::size_t k = 0; k < buffers.tensors.size(); ++k) {
      const std::size_t tensor = buffers.tensors[k];
      const bool stays_here = !state.reduces(buffers) && present[tensor] != 0;
      if (stays_here && has_own[tensor] == 0) {
        state.device.zero(sums_of(buffers, k),
                          buffers.partition.size(k) * size_of(buffers.window_type));
      }
      progress[tensor].in_window = stays_here;
    }
  }
  state.tables.progress.write(state.device, 0, progress);
  return present;
}

void reopen_window(OptimizerState& state, const std::vector<std::uint8_t>& in_window,
                   std::span<Progress> progress) {
  state.window.folded.clear();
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
}

}  // namespace fusestep::detail
