// SPDX-License-Identifier: Apache-2.0
#include "search/sweeps.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace fusestep::detail {
namespace {

/// A top that is so many times too high would leave a sum too few bits.
constexpr double most_slack = 0x1p14;

double power_above(double magnitude, int most_exponent) {
  const int exponent =
      magnitude > 0 ? std::min(std::ilogb(magnitude), most_exponent) : -most_exponent;
  return std::ldexp(1.0, std::max(exponent + 1, -most_exponent));
}

/// Turns the bits of doubles into integers of the same order, and back.
std::int64_t in_order(std::int64_t bits) { return bits < 0 ? bits ^ INT64_MAX : bits; }
std::int64_t key_of(double value) { return in_order(std::bit_cast<std::int64_t>(value)); }
double value_of(std::int64_t key) { return std::bit_cast<double>(in_order(key)); }

/// Leaves 32 bits in `low`, so that equal sums have equal parts.
Tally carried(Tally tally) {
  return {tally.high + (tally.low >> 32), tally.low & 0xFFFFFFFF, tally.largest};
}

bool refit(double& top, double largest) {
  if (largest <= top && (largest == 0 || top <= most_slack * top_of(largest))) return false;
  top = top_of(largest);
  return true;
}

double combined_loss(const OptimizerState& state, double sum, double least, double most) {
  const Distribution& distribution = state.distribution();
  if (distribution.ranks == 1 || most == infinity) return most;
  if (distribution.reduces_gradients && !distribution.averages_gradients) return sum;
  if (least == most) return most;
  const bool is_mean = distribution.reduces_gradients &&
                       std::ranges::any_of(state.buffers, &StateBuffers::replicated);
  if (!is_mean && most - least > 1e-6 * std::max(std::abs(least), std::abs(most))) {
    throw Error("the loss is " + to_text(least) + " on one rank and " + to_text(most) +
                " on another, expected the whole loss on all, since no gradient is averaged; to "
                "pass each rank's share, set the sharding's reduction to sum");
  }
  return sum / distribution.ranks;
}

}  // namespace

double top_of(double magnitude) { return power_above(magnitude, 450); }
double unit_of(double magnitude) {
  return magnitude > 0 && std::isfinite(magnitude) ? power_above(magnitude, 1000) : 1;
}

Sweeps::Sweeps(const Device& device, std::int64_t most_pairs)
    : call_(device, "FuseStep::Search::call",
            sizeof(SearchCall) + static_cast<std::size_t>(most_pairs) * sizeof(Pair)) {
  if (device.tuning().chunk_size > FixedPoint::most_terms)
    throw Error("a search needs chunks of at most " + to_text(FixedPoint::most_terms) +
                " elements");
}

SearchRoom Sweeps::room_for(const Device& device, SearchCall call, std::span<const Pair> pairs,
                            std::int64_t tallies) {
  call.pairs = std::ssize(pairs);
  call.tallies = round_up(tallies, 8);  // so that no two threads share a cache line
  const std::int64_t size = 2 * call.tallies * (device.walks_as_cpu() ? device.concurrency() : 1);
  if (size > std::ssize(tallies_))
    tallies_ = {device, "FuseStep::Search::tallies", static_cast<std::size_t>(2 * size)};
  if (size > 0) device.zero(tallies_.data(), size * std::int64_t{sizeof(Tally)});

  std::vector<std::byte> bytes(sizeof(call) + pairs.size_bytes());
  std::memcpy(bytes.data(), &call, sizeof(call));
  std::ranges::copy(std::as_bytes(pairs), bytes.begin() + sizeof(call));
  call_.write(device, 0, bytes);
  return {reinterpret_cast<const SearchCall*>(call_.data()),
          {reinterpret_cast<const Pair*>(call_.data() + sizeof(call)), call.pairs},
          {tallies_.data(), size}};
}

// A SumPair carries a sum's two halves, which it adds exactly, and an integer of which it takes the
// least. So sums, magnitudes and the loss all travel in one all-reduce.
Sweeps::Results Sweeps::reduce(const OptimizerState& state, std::span<const Tally> rows,
                               std::int64_t tallies, OwnLoss loss) {
  std::vector<SumPair> all;
  all.reserve(static_cast<std::size_t>(tallies) + 2);
  for (std::int64_t k = 0; k < tallies; ++k) {
    Tally total;
    for (std::int64_t at = k; at < std::ssize(rows); at += round_up(tallies, 8)) {
      const Tally& own = rows[at];
      total = carried(
          {total.high + own.high, total.low + own.low, std::max(total.largest, own.largest)});
    }
    all.push_back({BinnedSum(static_cast<double>(total.high)),
                   BinnedSum(static_cast<double>(total.low)), -total.largest});
  }
  const double value = std::isfinite(loss.value) ? loss.value : infinity;
  all.push_back({BinnedSum(value / loss.unit), {}, key_of(value)});
  all.push_back({{}, {}, key_of(-value)});
  state.channel().add(all);

  Results results{.loss = combined_loss(state, all[tallies].first.value() * loss.unit,
                                        value_of(all[tallies].non_finite_tensor),
                                        -value_of(all.back().non_finite_tensor))};
  for (const SumPair& sums : std::span(all).first(tallies)) {
    // Both products are exact, so the sum is rounded once.
    results.quanta.push_back(sums.first.value() * 0x1p32 + sums.second.value());
    results.largest.push_back(std::bit_cast<double>(-sums.non_finite_tensor));
  }
  return results;
}

double Sweeps::reduce(const OptimizerState& state, OwnLoss loss) {
  return reduce(state, {}, 0, loss).loss;
}

Sweeps::Results Sweeps::collect(const OptimizerState& state, const SearchRoom& room,
                                std::int64_t tallies, OwnLoss loss) {
  std::vector<Tally> rows(static_cast<std::size_t>(room.tallies.size / 2));
  state.device.download(rows.data(), tallies_.data(), std::ssize(std::as_bytes(std::span(rows))));
  return reduce(state, rows, tallies, loss);
}

Survey Sweeps::survey(const OptimizerState& state, double gradient_factor, OwnLoss loss) {
  const SearchRoom room =
      room_for(state.device, {.gradient_factor = gradient_factor}, {}, Surveyed::count);
  launch_survey(state.device, state.tables.owned(), state.tables.owned_chunks(), room);
  const Results results = collect(state, room, Surveyed::count, loss);
  Survey found{.loss = results.loss};
  std::ranges::copy(results.largest, found.largest.begin());
  return found;
}

Evaluation Sweeps::measure(const OptimizerState& state, SearchCall call,
                           std::span<const Pair> pairs, OwnLoss loss) {
  const std::int64_t count = std::ssize(pairs);
  Results results;
  for (bool is_done = false; !is_done;) {
    call.corrects_sums = has_seen_changes_;
    const std::int64_t tallies = Measured::of_correction(count, 0, call.corrects_sums ? count : 0);
    const SearchRoom room = room_for(state.device, call, pairs, tallies);
    launch_measure_trial(state.device, state.tables.owned(), state.tables.owned_chunks(), room);
    results = collect(state, room, tallies, loss);
    const auto sizes = std::span(results.largest).first(Measured::own_sums);
    if (!std::isfinite(results.loss) ||
        !std::ranges::all_of(sizes, [](double size) { return size < top_of(infinity); })) {
      return {.loss = infinity};
    }
    const bool has_changes = results.quanta[Measured::changed_cells] > 0;
    has_seen_changes_ = has_seen_changes_ || has_changes;
    const std::array are_off{refit(call.gradient_top, sizes[Measured::free_gradient]),
                             refit(call.spare.step_top, sizes[Measured::step]),
                             refit(call.spare.change_top, sizes[Measured::change]),
                             has_changes && count > 0 && !call.corrects_sums};
    is_done = std::ranges::count(are_off, true) == 0;
  }

  const auto sum = [&](std::int64_t index, double first_top, double second_top) {
    return results.quanta[index] * FixedPoint(first_top * second_top).quantum();
  };
  const double g = call.gradient_top, s = call.spare.step_top, y = call.spare.change_top;
  Evaluation found{.loss = results.loss,
                   .is_finite = true,
                   .largest_gradient = results.largest[Measured::free_gradient],
                   .largest_step = results.largest[Measured::step],
                   .largest_change = results.largest[Measured::change],
                   .s_o = sum(Measured::s_o, s, call.accepted_top),
                   .g_g = sum(Measured::g_g, g, g),
                   .s_s = sum(Measured::s_s, s, s)};
  for (std::int64_t k = 0; k <= count; ++k) {
    const Pair& pair = k < count ? pairs[k] : call.spare;
    const std::int64_t at = Measured::of_pair(k);
    found.products.push_back(
        {sum(at + Measured::s_g, pair.step_top, g), sum(at + Measured::y_g, pair.change_top, g),
         sum(at + Measured::s_y, pair.step_top, y), sum(at + Measured::y_y, pair.change_top, y)});
  }
  for (std::int64_t b = 0; b < count && results.quanta[Measured::changed_cells] > 0; ++b) {
    for (std::int64_t a = 0; a <= b; ++a) {
      const std::int64_t at = Measured::of_correction(count, a, b);
      found.corrections.push_back(sum(at, pairs[a].step_top, pairs[b].change_top));
      found.corrections.push_back(sum(at + 1, pairs[a].change_top, pairs[b].change_top));
    }
  }
  return found;
}

void Sweeps::move(const OptimizerState& state, SearchCall call, std::span<const Pair> pairs) {
  launch_move(state.device, state.tables.owned(), state.tables.owned_chunks(),
              room_for(state.device, call, pairs, 0));
}

bool Sweeps::is_at(const OptimizerState& state, SearchCall call, std::span<const Pair> pairs) {
  call.compares = true;
  const SearchRoom room = room_for(state.device, call, pairs, 1);
  launch_move(state.device, state.tables.owned(), state.tables.owned_chunks(), room);
  return collect(state, room, 1, {}).largest[0] == 0;
}

}  // namespace fusestep::detail
