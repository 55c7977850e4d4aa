// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../formats/binned_sum.hpp"
#include "../formats/weights.hpp"
#include "../plan/chunks.hpp"
#include "../plan/matrix.hpp"
#include "../rules/declaration.hpp"
#include "cell_limits.hpp"

#include <fusestep/group.hpp>
#include <fusestep/options.hpp>
#include <fusestep/report.hpp>

#include <Kokkos_Core.hpp>

#include <cstddef>
#include <cstdint>
#include <limits>

// The records in device memory. Kernels take only their addresses, so a recorded step follows
// every later change to them.

namespace fusestep::detail {

struct RuleKind;

/// Options, flattened.
struct StepSettings {
  double clip_norm = std::numeric_limits<double>::infinity();
  bool measures = false;
  bool scales_loss = false;
  LossScaling loss_scaling{};
  Accumulation accumulation{};
  std::uint64_t seed = 0;
  double clip_eps = 0;
};

/// GroupOptions, flattened.
struct GroupSettings {
  Schedule schedule;
  double lower_bound;
  double upper_bound;
  Master master;
  Moments moments;
  bool master_follows_weight;
  bool has_average;
  Average average;

  GroupSettings(const GroupOptions& options = {})
      : schedule(options.schedule),
        lower_bound(options.lower_bound),
        upper_bound(options.upper_bound),
        master(options.master),
        moments(options.moments),
        master_follows_weight(options.master_follows_weight),
        has_average(options.average.has_value()),
        average(options.average.value_or(Average{})) {}

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool is_bounded() const {
    return Kokkos::isfinite(lower_bound) || Kokkos::isfinite(upper_bound);
  }

  [[nodiscard]] GroupOptions as_options() const {
    GroupOptions options{schedule, lower_bound, upper_bound, master, moments};
    if (has_average) options.average = average;
    options.master_follows_weight = master_follows_weight;
    return options;
  }
};

/// What lasts from one step to the next.
struct Counters {
  std::int64_t steps = 0;
  std::int64_t skips = 0;
  double loss_scale = 1;
  std::int64_t clean_steps = 0;
  std::int64_t overflows_left = 1;  ///< before the scale backs off
  std::int64_t window_calls = 0;
  bool window_overflow = false;  ///< the caller raised its flag in the open window
  double window_scale = 0;       ///< the caller's loss scale in the open window's sum; 0 for none
  /// Steps in a row that bad gradients have skipped, without a falling loss scale to end that.
  std::int64_t futile_skips = 0;
  double skipped_scale = 0;  ///< the loss scale of the latest of them
};

/// So many futile skips are an error.
inline constexpr std::int64_t most_futile_skips = 50;

/// What kernels tell the host without its waiting for them. It lies in the host's memory.
struct Alarms {
  static constexpr std::int32_t none = -1;
  /// After `most_futile_skips`: the tensor at fault, or SquareSums::no_tensor.
  std::int32_t stalled_by = none;
  std::int32_t has_tiny_gradients = 0;
  std::int32_t watch_has_ended = 0;
};

/// Follows the size of a fresh run's first gradients; see RuleKind::tiny_gradient.
struct GradientWatch {
  static constexpr std::int32_t steps = 10;
  std::int32_t steps_left = 0;
  std::int32_t has_large = 0;
  std::int32_t has_nonzero = 0;
};

/// What `set_next_step` leaves for the next call.
struct NextStep {
  double gradient_multiplier = 1;
  std::int64_t last_in_window = 0;
};

/// The present call, as its stages find out about it.
struct Call {
  bool takes_gradients = false;
  bool closes_window = false;
  bool updates = false;
  bool takes_tensor_norms = false;
  Outcome outcome = Outcome::none;
  double loss_scale = 1;
  double unscale = 1;  ///< turns the summed gradient into the true one
  double rescale = 1;  ///< brings the earlier calls' sum to this call's loss scale
  double gradient_norm = 0;
  /// The factor on the gradient is split into these two, because their product may underflow a
  /// float.
  double coarse_factor = 1;
  double fine_factor = 1;
  SquareSums gradient{};

  [[nodiscard]] KOKKOS_INLINE_FUNCTION double measured_norm() const {
    return Kokkos::sqrt(gradient.first.value()) * Kokkos::fabs(unscale);
  }
};

struct Control {
  StepSettings settings{};
  Counters counters{};
  NextStep next{};
  Call call{};
  GradientWatch watch{};
  Alarms* alarms = nullptr;  ///< null in a step without an optimizer
  /// For a replayed step, which must not train averages that are swapped in, nor use retired
  /// tables.
  bool refuses_steps = false;

  /// The result is valid only once Call::gradient_norm is set.
  [[nodiscard]] KOKKOS_INLINE_FUNCTION bool has_overflow() const {
    return counters.window_overflow || !Kokkos::isfinite(call.gradient_norm) ||
           call.gradient.non_finite_tensor != SquareSums::no_tensor;
  }
};

/// One number of the caller's in device memory, or none.
struct DeviceScalar {
  void* address = nullptr;
  std::int64_t type = 0;  // a DataType, widened so that kernels have no padding

  static DeviceScalar of(const AnyView& view) {
    return {view.impl_record().data, static_cast<std::int64_t>(view.impl_record().type)};
  }

  [[nodiscard]] KOKKOS_INLINE_FUNCTION double value() const {
    const auto held = static_cast<DataType>(type);
    if (held == DataType::float32) return *static_cast<const float*>(address);
    if (held == DataType::float64) return *static_cast<const double*>(address);
    return *static_cast<const std::int32_t*>(address);
  }

  /// For a float or a double.
  KOKKOS_INLINE_FUNCTION void set(double number) const {
    if (static_cast<DataType>(type) == DataType::float64) {
      *static_cast<double*>(address) = number;
    } else {
      *static_cast<float*>(address) = static_cast<float>(number);
    }
  }
};

struct GroupRecord {
  SettingsBytes settings;
  GroupSettings options;
  DeviceScalar lr{};           ///< if given, each step reads it in place of the rule's `lr`
  std::int64_t maximizes = 0;  ///< the rule sees the gradient with its sign changed

  /// Checks the rate in device memory, which the host never sees. The host checks the rule's own.
  [[nodiscard]] KOKKOS_INLINE_FUNCTION bool has_valid_rate() const {
    return lr.address == nullptr || (lr.value() >= 0 && Kokkos::isfinite(lr.value()));
  }
};

/// The caller's arrays, which may change at every step.
struct BindingRecord {
  void* weight = nullptr;
  void* gradient = nullptr;
  std::int64_t has_gradient = 0;
  const Strides* weight_strides = nullptr;  ///< null for a dense array
  const Strides* gradient_strides = nullptr;

  bool operator==(const BindingRecord&) const = default;
};

KOKKOS_FORCEINLINE_FUNCTION constexpr bool has_bit(unsigned mask, int bit) {
  return (mask >> static_cast<unsigned>(bit) & 1U) != 0;
}

/// Stands for the average in a mask of a rule's arrays.
inline constexpr unsigned average_follows = 1U << unsigned{max_state_arrays};

/// What is fixed about a tensor. State starts at element `owned_begin`, the first of this shard.
struct TensorRecord {
  void* master_data = nullptr;
  void* reduced = nullptr;  ///< the sum over ranks, if the gradient is exchanged
  void* window = nullptr;   ///< the sum over calls, from element 0, if accumulating
  void* average = nullptr;  ///< in the type of the arithmetic
  std::int64_t owned_begin = 0;
  std::int64_t code_groups = 0;  ///< in each 8-bit moment
  std::uint64_t name_hash = 0;
  Placement placement{};
  const CellLimits* limits = nullptr;
  std::int32_t group = 0;
  std::int32_t first_chunk = 0;
  std::int32_t chunk_count = 0;
  DataType weight_type{};
  DataType gradient_type{};
  DataType window_type{};
  DataType moment_type{};  ///< of the arrays that start at zero; int8 means a CodedMoment
  Master master = Master::none;
  bool has_random_moments = false;  ///< bf16 moments are rounded at random, not to nearest
  bool decays = true;
  bool uses_trust_ratio = true;
  bool counts_in_norms = true;  ///< false where another replica's equal copy is counted
  bool fits_in_cache = false;   ///< one thread does both of LAMB's passes
  bool master_follows_weight = false;
  std::uint8_t callers_arrays = 0;  ///< see state/callers_state.hpp
  bool awaits_state = false;        ///< the caller keeps its state, and has bound none
  // The rule's declaration, for the kernels that know no rule. See `mask_of`.
  std::uint8_t state_count = 0;
  std::uint8_t signed_arrays = 0;
  std::uint8_t weight_like_arrays = 0;
  /// The library's own arrays that start as the weight: `weight_like_arrays` and `average_follows`.
  std::uint16_t followers = 0;
  void* state[max_state_arrays] = {};
  void* swapped_out = nullptr;  ///< for 16-bit weights that have an average and no master

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION DataType type_of_state(int k) const {
    return has_bit(weight_like_arrays, k) ? arithmetic_type(weight_type) : moment_type;
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Range chunks() const {
    return {.begin = first_chunk, .end = first_chunk + chunk_count};
  }
};

/// What the kernels write about a tensor.
struct Progress {
  std::int64_t steps = 0;
  double weight_norm = 0;
  double update_norm = 0;
  double trust_ratio = 1;
  /// For stochastic rounding, a digest of the weights at their first update. Without it, a tensor
  /// whose state starts again would get the same random bits again.
  std::uint64_t noise_key = 0;
  /// Those of TensorRecord::followers that still stand for the weight, and are filled when needed.
  std::uint16_t following = 0;
  std::uint16_t starting = 0;  ///< those that were following before the present update
  bool in_window = false;      ///< the window holds a sum from earlier calls
  bool updates = false;
  bool had_own_gradient = false;
};

/// A run of tensors whose largest step count the caller can see and set.
struct GroupCount {
  Range tensors{};
  std::int64_t* shown = nullptr;  ///< the caller's number in device memory, if it has one
  std::int64_t largest = 0;       ///< as it was last shown
};

/// The tensors that one launch serves: those of one rule, arithmetic type and kind of moments.
struct Batch {
  const RuleKind* kind = nullptr;
  DataType arithmetic{};
  bool has_coded_moments = false;
  Range members{};               ///< in Tables::members
  Range chunks{};                ///< in Tables::chunks
  std::int64_t most_chunks = 0;  ///< of any one tensor
  /// Where each of so many CPU threads keeps the direction of a tensor that fits in cache.
  struct DirectionCache {
    void* data = nullptr;
    std::int64_t threads = 0;
    std::int64_t elements = 0;  ///< for each thread
  } cache{};
};

/// A tensor of this rank's that is updated as a whole.
struct Matrix {
  MatrixShape shape{};
  Range chunks{};
  std::int32_t tensor = 0;
  std::int32_t group = 0;
  DataType arithmetic{};
  bool has_coded_moments = false;
};

struct Tables {
  Control* control;
  const GroupRecord* groups;
  const TensorRecord* tensors;
  const BindingRecord* bindings;
  Progress* progress;
  const std::uint8_t* present_elsewhere;  ///< per tensor, or null: another rank has a gradient
  const std::int32_t* members;            ///< tensors, batch by batch
  const Chunk* chunks;
  double* partials;           ///< two sums per chunk
  SquareSums* sum_nodes;      ///< see SumTree
  std::byte* step_constants;  ///< per tensor, its rule's Step for the present update
  std::int64_t step_stride;
  // These flags are integers, because bools would leave padding in a kernel's arguments.
  std::int32_t is_regular = 0;  ///< 1 promises that no tensor has strides or limits
  /// 1 asks the kernel that reads the caller's gradients last to fill them with zeros.
  std::int32_t zeroes_gradients = 0;

  template <class Step>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Step* step_of(std::int32_t tensor) const {
    return reinterpret_cast<Step*>(step_constants + tensor * step_stride);
  }

  /// Whether the tensor gets both of LAMB's passes at once. It does not in a call that takes tensor
  /// norms, which need all weights unchanged until the second pass.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool updates_in_cache(std::int32_t tensor) const {
    return tensors[tensor].fits_in_cache && !control->call.takes_tensor_norms;
  }

  /// Whether this rank has a gradient for the tensor, from this call or earlier in the window.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool has_own_gradient(std::int32_t tensor) const {
    return progress[tensor].in_window ||
           (control->call.takes_gradients && bindings[tensor].has_gradient != 0);
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool has_gradient(std::int32_t tensor) const {
    return has_own_gradient(tensor) ||
           (present_elsewhere != nullptr && present_elsewhere[tensor] != 0);
  }

  // These arrays begin at the chunk's start.

  /// The caller's present gradient.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION StridedNumbers
  bound_gradient(const Chunk& chunk) const {
    const BindingRecord& binding = bindings[chunk.tensor];
    const Numbers origin{binding.gradient, tensors[chunk.tensor].gradient_type};
    return StridedNumbers(origin, binding.gradient_strides).from(chunk.begin);
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Numbers window(const Chunk& chunk) const {
    const TensorRecord& tensor = tensors[chunk.tensor];
    return Numbers{tensor.window, tensor.window_type}.from(chunk.begin);
  }

  /// This rank's gradient, summed over the window; without data if absent.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION StridedNumbers own_gradient(const Chunk& chunk,
                                                                        bool present) const {
    const TensorRecord& tensor = tensors[chunk.tensor];
    if (!present) return Numbers{nullptr, tensor.gradient_type};
    return tensor.window != nullptr ? window(chunk) : bound_gradient(chunk);
  }

  /// The gradient that the update applies.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION StridedNumbers gradient(const Chunk& chunk,
                                                                    bool has_own) const {
    const TensorRecord& tensor = tensors[chunk.tensor];
    if (tensor.reduced == nullptr) return own_gradient(chunk, has_own);
    return Numbers{tensor.reduced, arithmetic_type(tensor.weight_type)}.from(chunk.begin -
                                                                             tensor.owned_begin);
  }

  /// Where the chunk starts in one of its tensor's state arrays.
  template <class T>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION T* part_of(void* array, const Chunk& chunk) const {
    return static_cast<T*>(array) + (chunk.begin - tensors[chunk.tensor].owned_begin);
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Weights weights(const Chunk& chunk) const {
    const TensorRecord& tensor = tensors[chunk.tensor];
    const std::int64_t bytes = (chunk.begin - tensor.owned_begin) * master_bytes(tensor.master);
    const BindingRecord& binding = bindings[chunk.tensor];
    const StridedNumbers visible({binding.weight, tensor.weight_type}, binding.weight_strides);
    return {.visible = visible.from(chunk.begin),
            .master = tensor.master,
            .master_data = static_cast<std::byte*>(tensor.master_data) + bytes,
            .follows_visible = tensor.master_follows_weight && master_bytes(tensor.master) > 0};
  }
};

}  // namespace fusestep::detail
