// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../device/span.hpp"
#include "../formats/binned_sum.hpp"
#include "../formats/weights.hpp"
#include "../plan/chunks.hpp"
#include "../rules/declaration.hpp"
#include "../settings/declared.hpp"
#include "cell_limits.hpp"

#include <fusestep/group.hpp>
#include <fusestep/options.hpp>
#include <fusestep/report.hpp>

#include <Kokkos_Core.hpp>

#include <cstddef>
#include <cstdint>

// The records in device memory. Kernels take only their addresses, so a recorded step follows
// every later change to them.

namespace fusestep::detail {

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
  /// After `most_futile_skips`: the tensor at fault, or SumPair::no_tensor.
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

  /// Whether the call that brings the window to `calls` closes it.
  [[nodiscard]] KOKKOS_INLINE_FUNCTION bool closes(const Accumulation& window, std::int64_t calls,
                                                   bool is_last) const {
    return calls >= window.calls || is_last || last_in_window != 0;
  }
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
  SumPair gradient{};

  [[nodiscard]] KOKKOS_INLINE_FUNCTION double measured_norm() const {
    return Kokkos::sqrt(gradient.first.value()) * Kokkos::fabs(unscale);
  }
};

struct DecisionArguments {
  double gradient_norm = 0;
  std::int16_t replaces_norm = 0;
  std::int16_t veto = 0;
  std::int32_t clips = 1;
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

  /// For a call that closes a window: sets its norm and whether it updates. Returns whether the
  /// gradients have overflowed.
  KOKKOS_INLINE_FUNCTION bool decide(const DecisionArguments& arguments) {
    call.gradient_norm =
        arguments.replaces_norm != 0 ? arguments.gradient_norm : call.measured_norm();
    const bool overflow = counters.window_overflow || !Kokkos::isfinite(call.gradient_norm) ||
                          call.gradient.non_finite_tensor != SumPair::no_tensor;
    call.updates = !overflow && arguments.veto == 0;
    return overflow;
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

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool is_bounded() const {
    return Kokkos::isfinite(options.lower_bound) || Kokkos::isfinite(options.upper_bound);
  }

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

/// The one numbering of a tensor's arrays. Those below `master` are the ones that its rule
/// declares.
enum class TensorArray : std::uint8_t {
  master = max_state_arrays,  ///< an fp32 copy of a 16-bit weight, or its remainder
  average,
  window,  ///< the sum over calls, if accumulating
  weight   ///< the caller's View, which is in the BindingRecord
};

KOKKOS_FORCEINLINE_FUNCTION constexpr std::uint16_t bit_of(TensorArray array) {
  return static_cast<std::uint16_t>(1U << static_cast<unsigned>(array));
}

/// The distance between the copies of an array of so many elements. Long ones are padded, or the
/// same element of all copies would meet in one set of the cache.
KOKKOS_FORCEINLINE_FUNCTION constexpr std::int64_t copy_stride(std::int64_t size) {
  return (size + 15) / 16 * 16 + (size >= 16384 ? 1040 : 0);
}

/// What is fixed about a tensor. An array with an element for each weight holds those of
/// `owned`, this rank's shard. The window and all other arrays are whole.
struct TensorRecord {
  void* reduced = nullptr;  ///< the sum over ranks, if the gradient is exchanged
  Range owned{};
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
  bool master_follows_weight = false;
  bool awaits_state = false;  ///< the caller keeps its state, and has bound none
  // The rule's declaration, for the kernels that know no rule. See `mask_of`.
  std::uint8_t state_count = 0;
  std::uint8_t signed_arrays = 0;
  std::uint8_t weight_like_arrays = 0;
  std::uint16_t followers = 0;  ///< the library's own arrays that start as the weight
  void* arrays[static_cast<int>(TensorArray::weight)] = {};

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION void* operator[](TensorArray array) const {
    return arrays[static_cast<int>(array)];
  }
  KOKKOS_FORCEINLINE_FUNCTION void*& operator[](TensorArray array) {
    return arrays[static_cast<int>(array)];
  }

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
  Trust trust{};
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

/// A tensor seen as a matrix, for a rule that does more than one sweep.
struct MatrixRecord {
  std::int64_t rows = 0;  ///< of the whole tensor
  std::int64_t columns = 0;
  Placement in_rows{};  ///< each element's row, if the rule knows of rows and columns
  Placement in_columns{};
  std::int64_t first_line_sum = 0;  ///< its rows' sums, and then its columns'; see LineSums
  std::int64_t in_workspace = 0;
};

/// The sums over rows and columns of a batch's tensors. They lie in pairs, as ranks add those up.
struct LineSums {
  Span<SumPair> pairs{};

  KOKKOS_INLINE_FUNCTION BinnedSum& operator[](std::int64_t index) const {
    return index % 2 == 0 ? pairs[index / 2].first : pairs[index / 2].second;
  }
};

struct Tables {
  Control* control = nullptr;
  Span<const GroupRecord> groups{};
  Span<const TensorRecord> tensors{};
  Span<const BindingRecord> bindings{};
  Span<Progress> progress{};
  Span<const MatrixRecord> matrices{};
  const std::uint8_t* present_elsewhere =
      nullptr;                         ///< per tensor, or null: another rank has a gradient
  Span<const std::int32_t> members{};  ///< tensors, batch by batch
  Span<const Chunk> chunks{};
  Span<double> partials{};           ///< two sums per chunk
  Span<SumPair> sum_nodes{};         ///< see SumTree
  Span<std::byte> step_constants{};  ///< per tensor, its rule's Step for the present update
  std::int64_t step_stride = 0;
  // These flags are integers, because bools would leave padding in a kernel's arguments.
  std::int32_t all_are_regular = 0;  ///< 1 promises that every tensor `is_regular`
  /// 1 asks the kernel that reads the caller's gradients last to fill them with zeros.
  std::int32_t zeroes_gradients = 0;

  template <class Step>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Step* step_of(std::int32_t tensor) const {
    return reinterpret_cast<Step*>(step_constants.part(tensor * step_stride, sizeof(Step)));
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION double* partials_of(std::int64_t chunk) const {
    return partials.part(2 * chunk, 2);
  }

  /// Whether an update of the tensor meets neither strides nor limits for each cell.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool is_regular(std::int32_t tensor) const {
    return tensors[tensor].limits == nullptr && tensors[tensor].placement.strides == nullptr &&
           bindings[tensor].weight_strides == nullptr &&
           bindings[tensor].gradient_strides == nullptr;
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
    return Numbers{tensor[TensorArray::window], tensor.window_type}.from(chunk.begin);
  }

  /// This rank's gradient, summed over the window; without data if absent.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION StridedNumbers own_gradient(const Chunk& chunk,
                                                                        bool present) const {
    const TensorRecord& tensor = tensors[chunk.tensor];
    if (!present) return Numbers{nullptr, tensor.gradient_type};
    return tensor[TensorArray::window] != nullptr ? window(chunk) : bound_gradient(chunk);
  }

  /// The gradient that the update applies.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION StridedNumbers gradient(const Chunk& chunk,
                                                                    bool has_own) const {
    const TensorRecord& tensor = tensors[chunk.tensor];
    if (tensor.reduced == nullptr) return own_gradient(chunk, has_own);
    return Numbers{tensor.reduced, arithmetic_type(tensor.weight_type)}.from(place_in_shard(chunk));
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION std::int64_t place_in_shard(const Chunk& chunk) const {
    const Range& owned = tensors[chunk.tensor].owned;
    KOKKOS_ASSERT(chunk.begin >= owned.begin && chunk.begin + chunk.count <= owned.end);
    return chunk.begin - owned.begin;
  }

  /// Where the chunk starts in one of its tensor's state arrays.
  template <class T>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION T* part_of(void* array, const Chunk& chunk) const {
    return static_cast<T*>(array) + place_in_shard(chunk);
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION StridedNumbers
  visible_weights(const Chunk& chunk) const {
    const BindingRecord& binding = bindings[chunk.tensor];
    const Numbers origin{binding.weight, tensors[chunk.tensor].weight_type};
    return StridedNumbers(origin, binding.weight_strides).from(chunk.begin);
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Weights weights(const Chunk& chunk) const {
    const TensorRecord& tensor = tensors[chunk.tensor];
    const std::int64_t bytes = place_in_shard(chunk) * master_bytes(tensor.master);
    return {.visible = visible_weights(chunk),
            .master = tensor.master,
            .master_data = static_cast<std::byte*>(tensor[TensorArray::master]) + bytes,
            .follows_visible = tensor.master_follows_weight && master_bytes(tensor.master) > 0};
  }
};

}  // namespace fusestep::detail
