// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../device/device.hpp"
#include "rule_kind.hpp"
#include "tables.hpp"

#include <cstddef>
#include <cstdint>

// The kernels that know no rule. Each is enqueued, and exits at once if the call has no use for it.

namespace fusestep::detail {

struct CallArguments {
  DeviceScalar loss_scale{};
  DeviceScalar overflow{};
  Control* copy = nullptr;  ///< if given, gets the Control as it was before the call
  double gradient_multiplier = 1;
  std::int32_t takes_gradients = 1;
  std::int16_t last_in_window = 0;
  std::int16_t takes_tensor_norms = 0;
};

// control_kernels.cpp

/// Moves the window, and works out what the call is to do.
void launch_open(const Device& device, Control* control, const CallArguments& arguments);
/// Adds up the sums of `launch_measure` into Call::gradient.
void launch_total(const Device& device, const Tables& tables, std::int64_t chunks,
                  bool own_gradients);
/// Skips or clips; moves the counts and the loss scale.
void launch_decide(const Device& device, Control* control, const DecisionArguments& arguments);
/// Opens and decides in one launch, for a call with no stage between the two.
void launch_open_and_decide(const Device& device, Control* control, const CallArguments& arguments);
/// Adds up the chunks' sums of a sweep into Batch::totals.
void launch_sum_members(const Device& device, const Tables& tables, const Batch& batch);
void launch_copy_loss_scale(const Device& device, const Control* control, DeviceScalar target);

// array_kernels.cpp

void launch_accumulate(const Device& device, const Tables& tables, std::int64_t chunks);
/// Multiplies the sums that were reduced in earlier calls by Call::rescale.
void launch_rescale_reduced(const Device& device, const Tables& tables, std::int64_t chunks);
/// Sums the squares of each chunk of the gradient that is applied, or of this rank's own.
void launch_measure(const Device& device, const Tables& tables, std::int64_t chunks,
                    bool own_gradients);
void launch_zero_gradients(const Device& device, const Tables& tables, Range chunks);
/// Resets the masters from the visible weights.
void launch_refresh_masters(const Device& device, const Tables& tables, Range chunks);
/// Restarts the masters that follow their weights, wherever they no longer round to them.
void launch_follow_weights(const Device& device, const Tables& tables, Range chunks);

enum class StartScope : std::uint8_t {
  following,     ///< Progress::following, for whoever is about to read those arrays
  averages,      ///< whether they follow or not
  before_update  ///< Progress::starting; a first update also gets its Progress::noise_key
};

/// Copies the weights into arrays that start as them.
void launch_start_state(const Device& device, const Tables& tables, Range chunks, StartScope scope);
/// 16-bit weights without a master would round their averages. Those only get the averages, and
/// must be put back from a copy.
void launch_swap_averages(const Device& device, const Tables& tables, std::int64_t chunks,
                          bool swaps_in);

/// Copies the bits of this rank's weights to `copies`, or back. Each tensor has null there, or room
/// for its weights and then its masters, both padded to `pack_elements`.
void launch_copy_weight_bits(const Device& device, const Tables& tables, std::int64_t chunks,
                             Span<std::byte* const> copies, bool with_masters, bool goes_back);

// line_sums.cpp

/// The terms of some elements of one tensor, whose numbering goes through one run after another.
struct LineTerms {
  const void* values = nullptr;
  DataType arithmetic{};
  Range elements{};  ///< they start on a band's edge
  std::int64_t band = 0;
  std::int64_t run = 0;     ///< the length of one
  Placement runs{};         ///< the sum of each element's run
  Placement combs{};        ///< the sum of its place in that run
  Span<double> partials{};  ///< room for one for each band and each place in a run that it has
};

/// Adds the terms to the sums of their rows and columns.
void launch_sum_lines(const Device& device, const LineTerms& given, LineSums sums);

// check_kernels.cpp

/// Those of the weight, the two bounds and the step factor.
inline constexpr std::int64_t digests_per_tensor = 4;
/// Adds to `digests`.
void launch_digests(const Device& device, const Tables& tables, std::int64_t chunks,
                    std::uint64_t* digests);
/// Sets CellLimits::are_crossed.
void launch_find_crossed_bounds(const Device& device, const Tables& tables, std::int64_t chunks);
/// Between `prepare` and the update: notes in Control::watch how large the gradients are.
void launch_watch_gradients(const Device& device, const Tables& tables, std::int64_t chunks,
                            double tiny);
/// Counts the watched step, and raises the alarm after the last.
void launch_judge_gradients(const Device& device, Control* control);

// count_kernels.cpp

/// Step counts that the caller keeps in device memory.
struct ShownCounts {
  const DeviceScalar* of_tensors;  ///< each a float, a double or none
  GroupCount* of_groups;
  std::int64_t groups;
};

/// Writes the library's step counts to `counts`. With `takes_edits`, it first adopts those that the
/// caller has changed.
void launch_show_counts(const Device& device, Progress* progress, const ShownCounts& counts,
                        bool takes_edits);

// norm_kernels.cpp

/// Room for the weights of a run of chunks, in the type of their arithmetic.
struct WeightCopies {
  std::byte* data;
  std::int64_t chunk_bytes;
};

/// Copies the weights, and sums their squares and those of the gradient.
void launch_measure_before(const Device& device, const Tables& tables, Range chunks,
                           WeightCopies copies);
/// Sums the squares of what the weights have moved since, and counts the lost elements.
void launch_measure_after(const Device& device, const Tables& tables, Range chunks,
                          WeightCopies copies);
/// Adds up, for each tensor, the chunk sums that either of the two kernels above has left.
void launch_sum_tensors(const Device& device, const Tables& tables, std::int64_t chunks,
                        std::int64_t tensors, SumPair* sums);

}  // namespace fusestep::detail
