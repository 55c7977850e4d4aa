// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../device/cpu_walk.hpp"
#include "../device/gpu_walk.hpp"
#include "../formats/segments.hpp"
#include "chunk_weights.hpp"
#include "sweep_traits.hpp"

#include <Kokkos_Core.hpp>

#include <cstddef>
#include <cstdint>
#include <new>
#include <type_traits>

namespace fusestep::detail {

/// A strip of each of a rule's state arrays.
template <class Walk, class Real, class Form, int count>
struct StateStrips {
  static constexpr unsigned with_sign = signed_arrays<Form>;

  Real* loaded[state_room<Form>];  // where a CPU has it: in `scratch`, or in the array itself
  alignas(64) Real scratch[state_room<Form>][Walk::strip];

  // A struct that holds its own address would not stay in a GPU's registers.
  KOKKOS_FORCEINLINE_FUNCTION Real* values(int k) {
    return Walk::is_one_thread ? loaded[k] : scratch[k];
  }
  KOKKOS_FORCEINLINE_FUNCTION void found_at(int k, Real* address) {
    if (Walk::is_one_thread) loaded[k] = address;
  }

  KOKKOS_FORCEINLINE_FUNCTION void get(int i, Real* state) {
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < count; ++k) state[k] = values(k)[i];
  }
  /// Leaves in `state` what it has stored.
  KOKKOS_FORCEINLINE_FUNCTION void set(int i, Real* state) {
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < count; ++k) {
      values(k)[i] = state[k] = kept_in_state(state[k], has_bit(with_sign, k));
    }
  }
};

/// A Step may have a flag for work that is rarely needed, but whose test would slow a CPU's loop.
template <class Step>
concept HasRareCase = requires(Step step) { step.is_rare_case(); };

/// Calls `body(step)`. For a CPU, the body is compiled both for the rare case and without it.
template <class Walk, class Step, class Body>
FUSESTEP_FLAT_FUNCTION void with_known_case(Step step, const Body& body) {
  if constexpr (IsTuned<Walk> && HasRareCase<Step>) {
    if (!step.is_rare_case()) {
      step.is_rare_case() = false;
      return body(step);
    }
    step.is_rare_case() = true;
  }
  body(step);
}

/// For a loop that is compiled without the rare case: tells the compiler so, or returns false if
/// the step has it.
template <class Step>
KOKKOS_FORCEINLINE_FUNCTION bool assume_common_case([[maybe_unused]] Step& step) {
  if constexpr (HasRareCase<Step>) {
    if (step.is_rare_case()) return false;
    step.is_rare_case() = false;
  }
  return true;
}

template <class Real, class Step>
KOKKOS_FORCEINLINE_FUNCTION Real gradient_decay_of([[maybe_unused]] const Step& step) {
  if constexpr (std::is_base_of_v<GradientDecay<Real>, Step>) {
    return step.gradient_decay;
  } else {
    return 0;
  }
}

/// The arrays that a sweep needs for one chunk, read from the tables once.
template <class Form, class Each, class Real>
struct ChunkArrays : ChunkWeights<Real> {
  using ChunkWeights<Real>::weights;
  using ChunkWeights<Real>::noise;
  using ChunkWeights<Real>::limits;
  using Traits = SweepTraits<Form, Each, Real>;
  static constexpr bool reads_gradient = Traits::reads_gradient;
  static constexpr bool reads_weight = Traits::reads_weight;
  static constexpr bool applies_limits = Traits::applies_limits;
  static constexpr int count = Traits::count;
  static constexpr int room = Traits::room;
  template <class Walk>
  using Strips = StateStrips<Walk, Real, Form, count>;

  StepOf<Form, Real> step;
  StridedNumbers gradient;
  Numbers state[room];             ///< from the chunk's start
  std::uint8_t* code_bases[room];  ///< the bases of 8-bit moments, from the chunk's start
  Real coarse_factor, fine_factor;
  bool has_random_moments;
  DataType moment_type;

  KOKKOS_FORCEINLINE_FUNCTION ChunkArrays(const Tables& tables, const Chunk& chunk)
      : ChunkWeights<Real>{tables.weights(chunk)},
        step(*tables.step_of<StepOf<Form, Real>>(chunk.tensor)) {
    const TensorRecord& tensor = tables.tensors[chunk.tensor];
    const Progress& progress = tables.progress[chunk.tensor];
    const GroupRecord& group = tables.groups[tensor.group];
    const Control& control = *tables.control;

    if (reads_gradient) gradient = tables.gradient(chunk, progress.had_own_gradient);
    if (Traits::evaluates && weights.master == Master::stochastic_rounding)
      weights.master = Master::none;
    limits = tensor.limits;
    this->first = chunk.begin;
    moment_type = tensor.moment_type;
    has_random_moments = tensor.has_random_moments;
    const std::int64_t in_shard = tables.place_in_shard(chunk);
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < count; ++k) {
      const DataType type = is_moment(k) ? moment_type : data_type_of_real;
      state[k] = Numbers{tensor.arrays[k], type}.from(in_shard);
      code_bases[k] = nullptr;
    }
    // A CPU sets up noise and codes only if they are needed, since that would slow a small tensor.
    // A GPU always does, rather than branch.
    if (FUSESTEP_DEVICE_PASS != 0 || moment_type == DataType::int8 || has_random_moments ||
        tensor.master == Master::stochastic_rounding) {
      const std::uint64_t key =
          scramble(scramble(control.settings.seed ^ tensor.name_hash ^ progress.noise_key) +
                   static_cast<std::uint64_t>(progress.steps));
      noise = Noise(key, tensor.placement, chunk.begin);
      FUSESTEP_UNROLL_STATE
      for (int k = 0; k < count; ++k) {
        code_bases[k] =
            CodedMoment::at(tensor.arrays[k], tensor.code_groups, in_shard, is_signed(k)).bases;
      }
    }
    coarse_factor = Real(control.call.coarse_factor);
    fine_factor = Real(group.maximizes != 0 ? -control.call.fine_factor : control.call.fine_factor);
    this->lower_bound = Real(group.options.lower_bound);
    this->upper_bound = Real(group.options.upper_bound);
    this->is_bounded = group.is_bounded();
  }

  static constexpr DataType data_type_of_real = data_type_of<Real>();
  static constexpr unsigned weight_like = weight_like_arrays<Form>;
  static constexpr unsigned with_sign = signed_arrays<Form>;

  /// Only the arrays that start at zero are ever narrow.
  KOKKOS_FORCEINLINE_FUNCTION static constexpr bool is_moment(int k) {
    return !has_bit(weight_like, k);
  }
  KOKKOS_FORCEINLINE_FUNCTION static constexpr bool is_signed(int k) {
    return has_bit(with_sign, k);
  }

  /// On a GPU, only a batch with 8-bit moments is launched with spans of whole groups.
  template <class Walk>
  static constexpr bool can_code = std::is_same_v<Real, float> && Walk::span % code_group == 0;

  template <class Walk>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool has_coded_moments() const {
    return can_code<Walk> && (!Walk::is_one_thread || moment_type == DataType::int8);
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION CodedMoment coded(int k) const {
    return {state[k].template at<std::uint8_t>(0), code_bases[k], is_signed(k)};
  }

  /// The chunk's arrays. One that is read stands in for those that are missing or not read, and
  /// `other` does if there is none.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Feeds<3 + count> feeds(Feed other) const {
    const Feed first_feed = reads_weight     ? weights.visible.feed()
                            : reads_gradient ? gradient_or_weights().feed()
                                             : other;
    Feeds<3 + count> all{{first_feed, reads_gradient ? gradient_or_weights().feed() : first_feed,
                          reads_weight ? weights.master_feed() : first_feed}};
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < count; ++k) all.arrays[3 + k] = state[k].feed();
    return all;
  }

  /// Those feeds, and the limits that are dense. One that is converted or copied is read before the
  /// rule's loop, so it is prefetched a strip further on.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Feeds<6 + count> with_limits(
      const Feeds<3 + count>& others) const {
    const auto feed_of = [&](const StridedNumbers& array, bool is_read) {
      if (!is_read || array.dense_data() == nullptr) return others.arrays[0];
      const Feed feed = array.from(this->first).feed();
      const bool is_read_in_place = is_plain(array) && !this->copies_limits(Traits::writes_weight);
      return is_read_in_place ? feed : feed.a_strip_on();
    };
    Feeds<6 + count> all{{feed_of(limits->step_factor, true),
                          feed_of(limits->bounds[0], Traits::writes_weight),
                          feed_of(limits->bounds[1], Traits::writes_weight)}};
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < 3 + count; ++k) all.arrays[3 + k] = others.arrays[k];
    return all;
  }

  /// Whether the pass goes through the limits of each cell. A GPU's kernel for irregular tensors
  /// always does, rather than have two loops.
  template <class Walk>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool has_limits() const {
    if (!Walk::is_one_thread) return Walk::takes_irregular;
    return Traits::writes_weight ? limits != nullptr : can_freeze(limits);
  }

  /// Calls `body(walk, offset, n)` for strips that cover the chunk. A CPU goes segment by segment:
  /// it points `weights` and `gradient` at the present one, and `arrays` at what is to be
  /// prefetched. It first offers each segment to `start(offset, n)`, which may process the leading
  /// elements itself, and then advances `offset` and reduces `n` by their number.
  template <class Walk, class Start, class Body, class... Sums>
  FUSESTEP_FLAT_FUNCTION void strips(const Walk& walk, int size, Feeds<3 + count>& arrays,
                                     [[maybe_unused]] const Start& start, const Body& body,
                                     [[maybe_unused]] Sums... squares) {
    if constexpr (Walk::is_one_thread) {
#if !FUSESTEP_DEVICE_PASS
      constexpr bool sums = sizeof...(Sums) > 0;
      const bool is_strided = (reads_weight && !weights.visible.is_dense()) || !gradient.is_dense();
      const Segments::Plan plan{.size = size,
                                .follows_rows = !sums && !has_coded_moments<Walk>(),
                                .writes_weights = Traits::writes_weight};
      // GCC would clear a std::optional, which costs a small tensor more than its update.
      alignas(Segments) std::byte storage[sizeof(Segments)];
      Segments* const segment =
          is_strided ? new (storage) Segments(weights.visible, gradient, plan) : nullptr;
      for (Feed& feed : arrays.arrays) {
        if (feed.element_bytes != sizeof(Real)) feed = feed.a_strip_on();  // it is converted first
      }
      Numbers dense_weights{weights.visible.dense_data(), weights.visible.type()};
      Numbers dense_gradient{gradient.dense_data(), gradient.type()};
      for (int begin = 0, end = size; begin < size; begin = end) {
        if (is_strided) {
          end = segment->open();
          dense_weights.data = segment->weights.data();
          dense_gradient.data = segment->gradient.data();
          arrays.arrays[0] = segment->weights.feed();
          arrays.arrays[1] =
              dense_gradient.data != nullptr ? segment->gradient.feed() : arrays.arrays[0];
          if (weights.master_data == nullptr) arrays.arrays[2] = arrays.arrays[0];
        }
        weights.visible = dense_weights;
        gradient = dense_gradient;
        int offset = begin;
        int n = end - begin;
        start(offset, n);
        for (; offset < end; offset += Walk::strip) {
          body(walk, offset, end - offset < Walk::strip ? end - offset : Walk::strip, squares...);
        }
        if (is_strided) segment->close();
      }
#endif
    } else {
      walk.strips(size, arrays, body);
    }
  }

  /// As `strips`, for a pass that leaves sums in `totals`, as the walk's `sum_strips` does.
  template <int sums, class Walk, class Body>
  FUSESTEP_FLAT_FUNCTION void sum_strips(const Walk& walk, int size, Feeds<3 + count>& arrays,
                                         double* totals, const Body& body) {
    if constexpr (Walk::is_one_thread) {
      typename Walk::PartialSum squares[sums];
      strips(walk, size, arrays, [](int&, int&) {}, body, &squares[0]);
      for (int k = 0; k < sums; ++k) totals[k] = squares[k].total();
    } else {
      walk.template sum_strips<sums>(size, arrays, totals, body);
    }
  }

  /// Reading the weights in place of a missing gradient saves a GPU a branch between its loads.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION StridedNumbers gradient_or_weights() const {
    return StridedNumbers::either(gradient.exists(), gradient, weights.visible);
  }

  /// A strip of each array, on its way from memory.
  template <class Walk>
  struct Fetched {
    // A GPU gives registers only to the one of each pair that is used.
    CodedMoment::Fetched<Walk> codes[room];
    Pack<Walk, Real> state[room];
    Weights::Fetched<Walk, Real> weights;
    Pack<Walk, Real> gradient;
  };

  /// Starts every load of a strip. A GPU would otherwise wait for each before it asks for the next.
  template <class Walk>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Fetched<Walk> fetch(int offset, int n) const {
    Fetched<Walk> fetched{};
    if (reads_gradient)
      fetched.gradient = gradient_or_weights().template fetch<Walk, Real>(offset, n);
    if (reads_weight) fetched.weights = weights.template fetch<Walk, Real>(offset, n);
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < count; ++k) {
      if (!is_moment(k) || !has_coded_moments<Walk>()) {
        fetched.state[k] = detail::fetch<Walk, Real>(state[k], offset, n);
      } else if constexpr (can_code<Walk> && !Walk::is_one_thread) {
        fetched.codes[k] = coded(k).template fetch<Walk>(offset, n);
      }
    }
    // With 8-bit codes or doubles, the compiler would otherwise use the first values, and so wait
    // for them, before it has started the last load.
    if constexpr (Walk::moves_in_step && (Walk::span > Walk::strip || sizeof(Real) == 8))
      backend::end_loads();
    return fetched;
  }

  /// Returns the gradients times `coarse_factor`, or zeros if there are none.
  /// `true_gradient` applies the rest of the factor.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION const Real* load_gradients(const Fetched<Walk>& fetched, int offset,
                                                         int n, Real* scratch) const {
    const Real* loaded = scratch;
    if constexpr (shares_stages<Walk>) {
      loaded = is_plain(gradient) && coarse_factor == 1
                   ? fetched.gradient
                   : SharedStages<Walk, Real>::load(gradient, coarse_factor, offset, n, scratch);
    } else {
      const bool is_present = gradient.exists();
      const Real* stored =
          gradient_or_weights().template widen<Walk>(fetched.gradient, offset, n, scratch);
      Walk::each(n, [&](int i) { scratch[i] = is_present ? stored[i] * coarse_factor : Real(0); });
    }
    return loaded;
  }

  /// Unscaled and clipped.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Real true_gradient(Real loaded) const {
    return loaded * fine_factor;
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void load_state(const Fetched<Walk>& fetched,
                                              [[maybe_unused]] int offset, [[maybe_unused]] int n,
                                              Strips<Walk>& strips) const {
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < count; ++k) {
      if constexpr (shares_stages<Walk>) {
        strips.found_at(k, is_narrow(k) ? strips.scratch[k] : state[k].template at<Real>(offset));
        if (is_narrow(k)) {
          SharedStages<Walk, Real>::load_moment(narrow(k), offset, n, strips.scratch[k]);
        }
      } else if (!is_moment(k) || !has_coded_moments<Walk>()) {
        widen<Walk>(state[k].type, fetched.state[k], n, strips.scratch[k]);
      } else if constexpr (can_code<Walk> && !Walk::is_one_thread) {
        coded(k).decode_part(fetched.codes[k], strips.scratch[k]);
      }
    }
  }

  /// Stores the state. Moments that are rounded to bf16 at random keep their rounded values in
  /// `strips`. For 8-bit moments, call `load_state` again to get the rounded values.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void store_state([[maybe_unused]] const Walk& walk,
                                               [[maybe_unused]] Fetched<Walk>& fetched, int offset,
                                               int n, Strips<Walk>& strips) const {
    if constexpr (!Walk::is_one_thread && std::is_same_v<Real, float>) {
      if (has_random_moments && !has_coded_moments<Walk>()) {
        return store_all_at_random<Walk>(offset, n, strips);
      }
    }
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < count; ++k) {
      if constexpr (shares_stages<Walk>) {
        if (!is_narrow(k)) continue;  // it was changed where it lies
        SharedStages<Walk, Real>::store_moment(narrow(k), noise, offset, n, strips.values(k));
      } else if (!is_moment(k) || !has_coded_moments<Walk>()) {
        if (!is_signed(k) && state[k].type == DataType::float16) {
          raise_to_least_half<Walk>(n, strips.values(k));
        }
        store<Walk>(state[k], offset, n, strips.values(k));
      } else if constexpr (can_code<Walk> && !Walk::is_one_thread) {
        alignas(64) std::uint32_t nudges[Walk::strip];
        noise.template draw_for_moments<Walk>(offset, n, nudges);
        fetched.codes[k] = coded(k).encode_part(walk, offset, n, strips.values(k), nudges);
      }
    }
  }

  KOKKOS_FORCEINLINE_FUNCTION const ChunkWeights<Real>& chunk_weights() const { return *this; }

  /// Returns the weights to change and give to `store_weights`.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION Real* load_weights(const Weights::Fetched<Walk, Real>& fetched,
                                                 int offset, int n, Real* scratch) const {
    if constexpr (shares_stages<Walk>) {
      if (has_plain_weights()) return fetched.numbers;
      return SharedStages<Walk, Real>::load_weights(chunk_weights(), offset, n, scratch);
    } else {
      return weights.template widen<Walk>(fetched, offset, n, scratch);
    }
  }

  /// Returns the weights that the caller sees, from what `weights.visible.fetch` returned. Unless
  /// they are `wanted`, it returns the values of `full`.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION const Real* load_visible(
      bool wanted, [[maybe_unused]] const Pack<Walk, Real>& fetched, const Real* full, int offset,
      int n, Real* scratch) const {
    if constexpr (shares_stages<Walk>) {
      return wanted ? SharedStages<Walk, Real>::load(weights.visible, 1, offset, n, scratch) : full;
    } else {
      // A choice between two addresses would keep both strips out of a GPU's registers.
      Walk::each(n, [&](int i) { scratch[i] = full[i]; });
      if (wanted) weights.visible.template widen<Walk>(fetched, offset, n, scratch);
      return scratch;
    }
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION StripLimits<Real> load_limits(int offset, int n,
                                                            LimitStrips<Walk, Real>& strips) const {
    if constexpr (shares_stages<Walk>) {
      return SharedStages<Walk, Real>::load_limits(chunk_weights(), Traits::writes_weight, offset,
                                                   n, strips);
    } else {
      this->template list_limits<Walk>(offset, n, strips, Traits::writes_weight);
      return strips;
    }
  }

  /// `list_limits` checks the bounds that it loads. Where a CPU uses the caller's arrays as they
  /// are, it checks them after the rule's loop, which has brought them into the cache.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void check_limits([[maybe_unused]] StripLimits<Real> strip,
                                                [[maybe_unused]] int n) const {
    if constexpr (shares_stages<Walk> && Traits::writes_weight) {
      if (!this->copies_limits(true) && limits->are_crossed != nullptr)
        SharedStages<Walk, Real>::report_crossed(*limits, strip, n);
    }
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void store_weights(int offset, int n, Real* values) const {
    const bool is_limited = applies_limits || has_limits<Walk>();
    if constexpr (shares_stages<Walk>) {
      // Plain weights were changed where they lie.
      if (has_plain_weights() && (is_limited || !this->is_bounded)) return;
      SharedStages<Walk, Real>::store_weights(
          is_limited ? ChunkWeights<Real>{weights, noise} : chunk_weights(), offset, n, values);
    } else if (is_limited) {
      weights.template store_update<Walk>(offset, n, values, noise);
    } else {
      this->template bound_and_store<Walk>(offset, n, values);
    }
  }

 private:
  KOKKOS_FORCEINLINE_FUNCTION static bool is_plain(const StridedNumbers& array) {
    return array.dense_data() != nullptr && array.type() == data_type_of_real;
  }
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool has_plain_weights() const {
    return is_plain(weights.visible);
  }
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool is_narrow(int k) const {
    return std::is_same_v<Real, float> && state[k].type != DataType::float32;
  }
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION NarrowMoment narrow(int k) const {
    return {state[k], coded(k), has_random_moments};
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void store_all_at_random(int offset, int n,
                                                       Strips<Walk>& strips) const {
    alignas(64) std::uint32_t nudges[Walk::strip];
    noise.template draw_for_moments<Walk>(offset, n, nudges);
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < count; ++k) {
      if (is_moment(k)) {
        store_at_random<Walk>(state[k].template at<std::uint16_t>(offset), n, strips.values(k),
                              nudges);
      } else {
        Walk::put(state[k].template at<float>(offset), n, strips.values(k));
      }
    }
  }
};

}  // namespace fusestep::detail
