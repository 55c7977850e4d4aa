// SPDX-License-Identifier: Apache-2.0
#include "kernels/search_kernels.hpp"

#include "device/launch.hpp"
#include "kernels/chunk_weights.hpp"
#include "kernels/rule_kind.hpp"
#include "kernels/tensor_kernels.hpp"

#include <Kokkos_Core.hpp>

#include <type_traits>

namespace fusestep::detail {
namespace {

template <class Real>
KOKKOS_FORCEINLINE_FUNCTION bool is_finite(Real value) {
  return Kokkos::fabs(value) < Kokkos::Experimental::infinity_v<Real>;
}

template <class Real>
KOKKOS_FORCEINLINE_FUNCTION Real zero_unless_finite(Real value) {
  return is_finite(value) ? value : Real(0);
}

template <int sums, int magnitudes>
struct Totals {
  std::uint64_t quanta[sums];
  std::int64_t largest[magnitudes];

  KOKKOS_FORCEINLINE_FUNCTION Totals& operator+=(const Totals& other) {
    for (int k = 0; k < sums; ++k) quanta[k] += other.quanta[k];
    for (int k = 0; k < magnitudes; ++k) raise(k, other.largest[k]);
    return *this;
  }
  KOKKOS_FORCEINLINE_FUNCTION void raise(int k, std::int64_t bits) {
    largest[k] = bits > largest[k] ? bits : largest[k];
  }
  KOKKOS_FORCEINLINE_FUNCTION void see(int k, double value) { raise(k, magnitude_bits(value)); }
};

/// One chunk in a search. Its pairs are stored as `Stored`.
template <class Walk, class Real, class Stored>
class SearchChunk {
 public:
  KOKKOS_FORCEINLINE_FUNCTION SearchChunk(const Walk& walk, const Tables& tables,
                                          const Chunk& chunk, const SearchRoom& room)
      : walk_(walk), room_(room), call_(*room.call), count_(chunk.count) {
    const TensorRecord& tensor = tables.tensors[chunk.tensor];
    const GroupSettings& options = tables.groups[tensor.group].options;
    const Progress& progress = tables.progress[chunk.tensor];
    weights_ = ChunkWeights<Real>{.weights = tables.weights(chunk),
                                  .limits = tensor.limits,
                                  .first = chunk.begin,
                                  .lower_bound = Real(options.lower_bound),
                                  .upper_bound = Real(options.upper_bound)};
    has_gradient_ = progress.updates;
    if (has_gradient_) gradient_ = tables.gradient(chunk, progress.had_own_gradient);
    stride_ = copy_stride(tensor.owned.end - tensor.owned.begin);
    accepted_ = tables.part_of<Real>(tensor.arrays[SearchArrays::accepted], chunk);
    Real* gradients = tables.part_of<Real>(tensor.arrays[SearchArrays::gradients], chunk);
    accepted_gradient_ = gradients + call_.accepted_slot * stride_;
    trial_gradient_ = gradients + (1 - call_.accepted_slot) * stride_;
    steps_ = tables.part_of<Stored>(tensor.arrays[SearchArrays::steps], chunk);
    changes_ = tables.part_of<Stored>(tensor.arrays[SearchArrays::changes], chunk);
  }

  FUSESTEP_FLAT_FUNCTION void survey() const {
    using Found = Totals<1, Surveyed::count>;
    const double factor = call_.gradient_factor;
    const Real sign = factor < 0 ? -1 : 1;
    const auto found = walk_.template fold<Found>(count_, [&](int offset, int n, Found& total) {
      Inputs in;
      const Real* weights = load_weights(offset, n, in);
      const Real* gradients = load_gradients(offset, n, in);
      Walk::each_into_total(n, [&](int i) {
        const Real x = weights[i], lower = in.limits.lower[i], upper = in.limits.upper[i];
        const double p = in.limits.factors[i];
        if (p == 0 || !is_finite(x) || !has_gradient_) return;
        const double g = gradients[i] * factor;
        total.see(Surveyed::is_outside, x < lower || x > upper ? 1 : 0);
        total.see(Surveyed::has_negative_factor, p >= 0 && is_finite(p) ? 0 : 1);
        if (is_finite(g) && is_at_bound(x, gradients[i] * sign, lower, upper)) return;
        total.see(Surveyed::gradient, g * Kokkos::sqrt(p));
        total.see(Surveyed::move, g * p);
        total.see(Surveyed::move_per_width, g * p / (double{upper} - lower));
        total.see(Surveyed::weight, x);
        total.see(Surveyed::sensitivity, g * x);
      });
    });
    walk_.once([&] {
      for (int k = 0; k < Surveyed::count; ++k) Walk::raise_to(tally(k).largest, found.largest[k]);
    });
  }

  FUSESTEP_FLAT_FUNCTION void measure() const {
    const bool has_changed_cells = store_trial();
    FUSESTEP_NO_UNROLL
    for (std::int64_t k = 0; k <= call_.pairs; ++k) {
      sum_products(k == 0 ? call_.spare : room_.pairs[k - 1],
                   Measured::of_pair(k == 0 ? call_.pairs : k - 1));
    }
    if (has_changed_cells && call_.corrects_sums) correct_sums();
  }

  FUSESTEP_FLAT_FUNCTION void move() const {
    const double of_gradient = call_.of_gradient, length = call_.length, unit = call_.step_unit;
    const bool accepts = call_.accepts, compares = call_.compares;
    // A tensor without a gradient is left alone, unless it has moved in this line search.
    const Real has_gradient = has_gradient_ ? 1 : 0, is_under_way = accepts ? 0 : 1;
    const Feeds<3> feeds{{weights_.weights.visible.feed(),
                          {accepted_, sizeof(Real)},
                          {accepted_gradient_, sizeof(Real)}}};
    walk_.strips(count_, [&](int offset, int n) {
      const auto stored = Walk::read(accepted_gradient_ + offset, n);
      alignas(64) double direction[Walk::strip];
      Walk::each(n, [&](int i) { direction[i] = of_gradient * unless_held(stored[i], stored[i]); });
      for (std::int64_t k = 0; k < call_.pairs; ++k) {
        const Pair pair = room_.pairs[k];
        const Stored* steps = steps_ + pair.slot * stride_;
        const Stored* changes = changes_ + pair.slot * stride_;
        const auto s = Walk::read(steps + offset, n);
        const auto y = Walk::read(changes + offset, n);
        const Feeds<2> both{{{steps, sizeof(Stored)}, {changes, sizeof(Stored)}}};
        Walk::template each<Stored>(n, both, offset, [&](int i) {
          direction[i] += pair.of_step * s[i] + pair.of_change * y[i];
        });
      }

      Inputs in;
      const Real* weights = load_weights(offset, n, in);
      if (accepts) Walk::put(accepted_ + offset, n, weights);
      const auto starts = Walk::read(accepted_ + offset, n);
      alignas(64) Real moved[Walk::strip];
      Walk::template each<Real>(n, feeds, offset, [&](int i) {
        // The step is rounded first, so that the stored one is the one that was taken.
        const double root = Kokkos::sqrt(in.limits.factors[i]);
        moved[i] = Real(starts[i] + Stored(length * direction[i]) * (unit * root));
      });
      Walk::each(n, [&](int i) {
        const Real x = weights[i], start = starts[i], trial = moved[i];
        const Real lower = in.limits.lower[i], upper = in.limits.upper[i];
        const Real is_free = unless_held(stored[i], Real(1)) * (is_finite(start) ? 1 : 0);
        const Real free = is_free == 0 ? x : is_finite(trial) ? trial : start;
        const Real raised = free < lower ? lower : free;
        const Real bounded = raised > upper ? upper : raised;
        const Real may_change = in.limits.factors[i] * (has_gradient + is_free * is_under_way);
        moved[i] = ((may_change == 0) | !is_finite(x)) ? x : bounded;
      });
      if (!compares) return weights_.weights.visible.template put<Walk>(offset, n, moved);
      const auto differs = [&](int i) {
        // The bounds may have become narrower since the weights were set.
        const Real x = weights[i];
        const Real bounded = Kokkos::fmin(Kokkos::fmax(x, in.limits.lower[i]), in.limits.upper[i]);
        return is_finite(x) && moved[i] != x && moved[i] != bounded;
      };
      if (holds_anywhere<Walk>(n, differs)) Walk::raise_to(tally(0).largest, magnitude_bits(1.0));
    });
  }

 private:
  struct Inputs {
    LimitStrips<Walk, Real> limits;
    alignas(64) Real weights[Walk::strip];
    alignas(64) Real gradients[Walk::strip];
  };

  KOKKOS_FORCEINLINE_FUNCTION const Real* load_weights(int offset, int n, Inputs& in) const {
    weights_.template list_limits<Walk>(offset, n, in.limits);
    return weights_.weights.visible.template load<Walk>(offset, n, in.weights);
  }

  KOKKOS_FORCEINLINE_FUNCTION const Real* load_gradients(int offset, int n, Inputs& in) const {
    const auto fetched = gradient_.template fetch_or_zero<Walk, Real>(offset, n);
    return gradient_.template widen_or_zero<Walk>(fetched, offset, n, in.gradients);
  }

  KOKKOS_FORCEINLINE_FUNCTION static bool is_at_bound(Real x, Real g, Real lower, Real upper) {
    return ((x <= lower) & (g > 0)) | ((x >= upper) & (g < 0)) | (lower >= upper);
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Tally& tally(std::int64_t index) const {
    return room_.tallies[walk_.thread * call_.tallies + index];
  }

  /// Returns whether any cell has become held or free.
  FUSESTEP_FLAT_FUNCTION bool store_trial() const {
    using Found = Totals<Measured::own_sums, Measured::own_sums>;
    const double factor = call_.gradient_factor, unit = call_.step_unit;
    const Real is_trial = call_.is_trial ? 1 : 0, has_gradient = has_gradient_ ? 1 : 0;
    const FixedPoint s_o(call_.spare.step_top * call_.accepted_top);
    const FixedPoint g_g(call_.gradient_top * call_.gradient_top);
    const FixedPoint s_s(call_.spare.step_top * call_.spare.step_top);
    Stored* steps = steps_ + call_.spare.slot * stride_;
    Stored* changes = changes_ + call_.spare.slot * stride_;
    const Feeds<7> feeds{{weights_.weights.visible.feed(),
                          gradient_.feed(),
                          {accepted_, sizeof(Real)},
                          {accepted_gradient_, sizeof(Real)},
                          {trial_gradient_, sizeof(Real)},
                          {steps, sizeof(Stored)},
                          {changes, sizeof(Stored)}}};

    const auto found = walk_.template fold<Found>(count_, [&](int offset, int n, Found& total) {
      Inputs in;
      const Real* weights = load_weights(offset, n, in);
      const Real* gradients = load_gradients(offset, n, in);
      const auto starts = Walk::read(accepted_ + offset, n);
      const auto old = Walk::read(accepted_gradient_ + offset, n);
      alignas(64) Real g[Walk::strip];
      alignas(64) Stored s[Walk::strip];
      alignas(64) Stored y[Walk::strip];
      // GCC vectorises these as short loops, and not as one.
      Real* factors = in.limits.factors;
      Walk::each(n, [&](int i) { factors[i] *= is_finite(weights[i]) ? has_gradient : 0; });
      Walk::template each<Real>(n, feeds, offset, [&](int i) {
        const double root = Kokkos::sqrt(factors[i]);
        const Real value = Real(gradients[i] * factor * root);
        g[i] = value;
        s[i] = Stored((double{weights[i]} - starts[i]) / (unit * root));
        y[i] = Stored(with_held_bit(value, 0) - with_held_bit(old[i], 0));
      });
      Walk::each(n, [&](int i) {
        const bool counts = is_finite(starts[i]) & (factors[i] * is_trial != 0);
        const Real value = g[i];
        const Stored step = s[i], change = y[i];
        g[i] = factors[i] == 0 ? 0 : value;
        s[i] = counts ? step : 0;
        y[i] = counts ? change : 0;
      });
      Walk::each(n, [&](int i) {
        const bool is_at_end =
            is_at_bound(weights[i], g[i], in.limits.lower[i], in.limits.upper[i]);
        g[i] = with_held_bit(g[i], (is_at_end | (factors[i] == 0)) ? 1 : 0);
      });
      Found own = total;  // a copy, which stays in registers
      Walk::each_into_total(n, [&](int i) {
        const double free_g = unless_held(g[i], g[i]);
        const double free_s = unless_held(g[i], Real{s[i]});
        own.quanta[Measured::s_o] += s_o(double{s[i]} * unless_held(old[i], old[i]));
        own.quanta[Measured::g_g] += g_g(free_g * free_g);
        own.quanta[Measured::s_s] += s_s(free_s * free_s);
        own.quanta[Measured::changed_cells] += held_bit(g[i]) ^ held_bit(old[i]);
        own.see(Measured::free_gradient, free_g);
        own.see(Measured::step, s[i]);
        own.see(Measured::change, y[i]);
        own.see(Measured::gradient, g[i]);
      });
      total = own;
      // A failed evaluation must leave nothing that a checkpoint would refuse.
      Walk::write(trial_gradient_ + offset, n, [&](int i) { return zero_unless_finite(g[i]); });
      Walk::write(steps + offset, n, [&](int i) { return zero_unless_finite(s[i]); });
      Walk::write(changes + offset, n, [&](int i) { return zero_unless_finite(y[i]); });
    });
    walk_.once([&] {
      for (int k = 0; k < Measured::own_sums; ++k) {
        tally(k).template add<Walk>(found.quanta[k]);
        Walk::raise_to(tally(k).largest, found.largest[k]);
      }
    });
    return found.quanta[Measured::changed_cells] != 0;
  }

  /// The trial's gradient and change come from the cache.
  FUSESTEP_FLAT_FUNCTION void sum_products(const Pair& pair, std::int64_t first_tally) const {
    using Found = Totals<Measured::sums_of_pair, 1>;
    const FixedPoint s_g(pair.step_top * call_.gradient_top);
    const FixedPoint y_g(pair.change_top * call_.gradient_top);
    const FixedPoint s_y(pair.step_top * call_.spare.change_top);
    const FixedPoint y_y(pair.change_top * call_.spare.change_top);
    const Stored* steps = steps_ + pair.slot * stride_;
    const Stored* changes = changes_ + pair.slot * stride_;
    const Feeds<2> feeds{{{steps, sizeof(Stored)}, {changes, sizeof(Stored)}}};
    const Stored* trial_changes = changes_ + call_.spare.slot * stride_;
    const auto found = walk_.template fold<Found>(count_, [&](int offset, int n, Found& total) {
      const auto s = Walk::read(steps + offset, n);
      const auto y = Walk::read(changes + offset, n);
      const auto stored = Walk::read(trial_gradient_ + offset, n);
      const auto trial_y = Walk::read(trial_changes + offset, n);
      Found own = total;
      Walk::template each_into_total<Stored>(n, feeds, offset, [&](int i) {
        const double free_g = unless_held(stored[i], stored[i]);
        const double free_y = unless_held(stored[i], Real{trial_y[i]});
        own.quanta[Measured::s_g] += s_g(s[i] * free_g);
        own.quanta[Measured::y_g] += y_g(y[i] * free_g);
        own.quanta[Measured::s_y] += s_y(s[i] * free_y);
        own.quanta[Measured::y_y] += y_y(y[i] * free_y);
      });
      total = own;
    });
    walk_.once([&] {
      for (int k = 0; k < Measured::sums_of_pair; ++k)
        tally(first_tally + k).template add<Walk>(found.quanta[k]);
    });
  }

  /// Few cells change in one step, so each is taken by itself.
  FUSESTEP_FLAT_FUNCTION void correct_sums() const {
    walk_.strips(count_, [&](int offset, int n) {
      for (int i = offset; i < offset + n; ++i) {
        if (held_bit(trial_gradient_[i]) == held_bit(accepted_gradient_[i])) continue;
        const double sign = held_bit(trial_gradient_[i]) != 0 ? -1 : 1;
        for (std::int64_t b = 0; b < call_.pairs; ++b) {
          const Pair& newer = room_.pairs[b];
          const double y = sign * changes_[newer.slot * stride_ + i];
          for (std::int64_t a = 0; a <= b && y != 0; ++a) {
            const Pair& older = room_.pairs[a];
            const std::int64_t at = older.slot * stride_ + i;
            Tally* both = &tally(Measured::of_correction(call_.pairs, a, b));
            both[0].add<Walk>(FixedPoint(older.step_top * newer.change_top)(steps_[at] * y));
            both[1].add<Walk>(FixedPoint(older.change_top * newer.change_top)(changes_[at] * y));
          }
        }
      }
    });
  }

  const Walk& walk_;
  const SearchRoom& room_;
  const SearchCall& call_;
  int count_;
  ChunkWeights<Real> weights_{};
  StridedNumbers gradient_{};
  bool has_gradient_ = false;
  std::int64_t stride_ = 0;
  Real* accepted_ = nullptr;
  Real* accepted_gradient_ = nullptr;
  Real* trial_gradient_ = nullptr;
  Stored* steps_ = nullptr;
  Stored* changes_ = nullptr;
};

enum class Sweep : std::uint8_t { survey, measure, move };

template <Sweep sweep>
struct SearchKernel {
  static constexpr const char* label = sweep == Sweep::survey    ? "FuseStep::Search::survey"
                                       : sweep == Sweep::measure ? "FuseStep::Search::measure"
                                                                 : "FuseStep::Search::move";
  Tables tables;
  SearchRoom room;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    const Chunk chunk = tables.chunks[item];
    const TensorRecord& tensor = tables.tensors[chunk.tensor];
    if (tensor.weight_type == DataType::float32) return run<float, float>(walk, chunk);
    if (sweep != Sweep::survey && tensor.moment_type == DataType::float32)
      return run<double, float>(walk.template of<double>(), chunk);
    run<double, double>(walk.template of<double>(), chunk);
  }

  template <class Real, class Stored, class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void run(const Walk& walk, const Chunk& chunk) const {
    SearchRoom own = room;
    // Another replica counts the same numbers, so this one adds its own to a row that nobody reads.
    if (!tables.tensors[chunk.tensor].counts_in_norms) {
      own.tallies = {room.tallies.data + room.tallies.size / 2, room.tallies.size / 2};
    }
    const SearchChunk<Walk, Real, Stored> work(walk, tables, chunk, own);
    if constexpr (sweep == Sweep::survey) work.survey();
    if constexpr (sweep == Sweep::measure) work.measure();
    if constexpr (sweep == Sweep::move) work.move();
  }
};

struct AdvanceKernel {
  static constexpr const char* label = "FuseStep::Optimizer::prepare";
  Tables tables;
  std::int64_t first_member;

  KOKKOS_FUNCTION void operator()(std::int64_t item) const {
    advance(tables, tables.members[first_member + item]);
  }
};

void launch_advance(const Device& device, const Tables& tables, const Batch& batch) {
  launch_each(device, batch.members.size(), AdvanceKernel{tables, batch.members.begin});
}

}  // namespace

const RuleForm& form_for_search(const SettingsBytes& /*settings*/, const TensorShape& /*shape*/) {
  static const RuleForm form{.state = SearchArrays::state, .prepare = &launch_advance};
  return form;
}

void launch_survey(const Device& device, const Tables& tables, std::int64_t chunks,
                   SearchRoom room) {
  launch_walk(device, chunks, SearchKernel<Sweep::survey>{tables, room}, tables.chunks.data);
}

void launch_measure_trial(const Device& device, const Tables& tables, std::int64_t chunks,
                          SearchRoom room) {
  launch_walk(device, chunks, SearchKernel<Sweep::measure>{tables, room}, tables.chunks.data);
}

void launch_move(const Device& device, const Tables& tables, std::int64_t chunks, SearchRoom room) {
  launch_walk(device, chunks, SearchKernel<Sweep::move>{tables, room}, tables.chunks.data);
}

}  // namespace fusestep::detail
