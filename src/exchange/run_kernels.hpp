// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "exchange/job.hpp"
#include "formats/numbers.hpp"
#include "plan/itinerary.hpp"

#include <cstddef>
#include <cstdint>
#include <limits>

// Kernels over a bucket's runs. Element i of a buffer holds position i. Positions that lie between
// two runs are left alone.

namespace fusestep::detail {

/// In device memory.
struct RunList {
  const Run* runs;
  std::int64_t count;
  Range span{};  ///< from the start of the first run to the end of the last
};

/// The arrays of a bucket's members, in device memory.
struct MemberArrays {
  const Address* addresses;
  std::int64_t type;  // a DataType, widened so that kernels have no padding
};

inline constexpr std::int64_t no_long_runs = std::numeric_limits<std::int64_t>::max();

/// Packing and unpacking skip runs of `long_run` elements or more, which travel in place, unless
/// their array is missing or strided.
void launch_pack_runs(const Device& device, RunList runs, MemberArrays arrays, Range range,
                      std::int64_t long_run, void* buffer);
void launch_unpack_runs(const Device& device, RunList runs, MemberArrays arrays, Range range,
                        std::int64_t long_run, void* buffer);

/// Fills `buffer` with what the windows would hold after the gradients had been added.
void launch_pack_windows(const Device& device, RunList runs, MemberArrays windows,
                         MemberArrays gradients, void* buffer);

/// Describes a sum in fp32 or fp64: this rank's terms and then the received ones, each times its
/// factor.
struct SumArguments {
  struct Received {
    double factor;
    std::int32_t byte_offset;  ///< in `incoming`, of position `begin`
    std::int32_t type;
  };

  const Run* runs = nullptr;
  const Address* own_arrays = nullptr;
  void* own_buffer = nullptr;  ///< starts at `begin`; used without `own_arrays`; null is zeros
  double own_factor = 1;
  std::byte* incoming = nullptr;
  const Address* target_arrays = nullptr;
  void* target_buffer = nullptr;  ///< starts at `begin`; used if there are no `target_arrays`
  /// In runs of this length or more, the first sender's terms have arrived in the target.
  std::int64_t long_run = no_long_runs;
  std::int32_t begin = 0;
  std::int32_t end = 0;
  std::int32_t run_count = 0;
  DataType own_type{};
  DataType sum_type{};
  std::uint8_t received_count = 0;
  bool onto_target = false;
  Received received[most_senders] = {};
};

void launch_sum_runs(const Device& device, const SumArguments& arguments);

/// Adds `count` terms to as many sums of the same type, which is fp32 or fp64.
void launch_add(const Device& device, Numbers sums, const void* terms, std::int64_t count);

}  // namespace fusestep::detail
