// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace fusestep::detail {

/// A typed array in a device's memory, whose bounds a debug build checks. A Kokkos View would be
/// too large for the arguments of a launch, and could not be copied as bytes.
template <class T>
struct Span {
  T* data = nullptr;
  std::int64_t size = 0;

  KOKKOS_FORCEINLINE_FUNCTION T& operator[](std::int64_t index) const { return *part(index, 1); }

  /// The address of `count` elements from `first` on.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION T* part(std::int64_t first,
                                                    [[maybe_unused]] std::int64_t count) const {
    KOKKOS_ASSERT(first >= 0 && first + count <= size);
    return data + first;
  }
};

/// The Span of a DeviceArray.
template <class T, class Array>
Span<T> span_of(const Array& array) {
  return {array.data(), static_cast<std::int64_t>(array.size())};
}

}  // namespace fusestep::detail
