// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "formats/strides.hpp"
#include "plan/range.hpp"

#include <cstdint>

namespace fusestep::detail {

/// One array's place in a Partition's index space.
struct Segment {
  void* data;  ///< null reads as zeros
  std::int64_t position;
  std::int64_t size;
  std::int64_t reach;  ///< see Address
  const Strides* strides = nullptr;
};

/// Arrays of one type in device memory, by rising position, none empty.
struct DeviceSegments {
  const Segment* segments;
  std::int32_t count;
  std::int32_t type;  // a DataType, widened so that kernels have no padding
};

/// The positions that a buffer holds. If `parts`, in device memory, is set, slot k of `slots` holds
/// `parts[k].slice(round, slot_length)`; otherwise the one slot holds `only`.
struct Slots {
  Range only{};
  const Range* parts = nullptr;
  std::int64_t slots = 1;
  std::int64_t round = 0;
  std::int64_t slot_length = only.size();
};

/// Positions that no array has become zeros.
void launch_pack(const Device& device, DeviceSegments array, const Slots& slots, void* buffer);
void launch_unpack(const Device& device, DeviceSegments array, const Slots& slots, void* buffer);

/// Where terms are summed. The sum is in fp64 for fp64 terms, and in fp32 otherwise.
struct SumTarget {
  void* sum;  ///< at position `range.begin`
  Range range;
  std::int64_t adds;  ///< 0 overwrites the sum with the first term
};

/// Terms that lie `stride` elements apart in a buffer.
struct Terms {
  void* data;
  std::int32_t type;
  std::int32_t count = 1;
  std::int64_t stride = 0;
  double factor = 1;
  const double* factors = nullptr;  ///< in device memory, one per term, in place of `factor`
};

/// Adds this rank's own terms to the target, and in the same pass `received`, which is one array of
/// terms.
void launch_add_own(const Device& device, DeviceSegments array, double factor,
                    const SumTarget& target, const Terms& received = {});
void launch_add_terms(const Device& device, const Terms& terms, const SumTarget& target);

}  // namespace fusestep::detail
