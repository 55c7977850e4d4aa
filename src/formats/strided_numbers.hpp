// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "integers.hpp"
#include "numbers.hpp"
#include "strides.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>
#include <type_traits>

namespace fusestep::detail {

/// One of the caller's arrays, from some element on. It is read and written a strip at a time, as
/// Numbers are. If its elements do not lie side by side, a CPU passes each strip through its cache,
/// and a GPU thread finds each element by itself.
class StridedNumbers {
 public:
  StridedNumbers() = default;
  /// `strides`, in the memory of whoever runs the kernel, is null for a dense array.
  KOKKOS_FORCEINLINE_FUNCTION StridedNumbers(Numbers origin, const Strides* strides = nullptr)
      : numbers_(origin), strides_(strides) {}

  /// Selects by value. The operator `?:` would choose between addresses, and so keep both objects
  /// out of registers.
  KOKKOS_FORCEINLINE_FUNCTION static StridedNumbers either(bool takes_first, StridedNumbers first,
                                                           StridedNumbers second) {
    if (takes_first) second = first;
    return second;
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION DataType type() const { return numbers_.type; }
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool exists() const { return numbers_.data != nullptr; }
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool is_dense() const { return strides_ == nullptr; }
  /// Its address, or null unless it is dense.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION void* dense_data() const {
    return strides_ == nullptr ? numbers_.data : nullptr;
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION StridedNumbers from(std::int64_t index) const {
    StridedNumbers rest(numbers_.from(strides_ == nullptr ? index : 0), strides_);
    rest.first_ = first_ + index;
    return rest;
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Feed feed() const {
    return strides_ == nullptr ? numbers_.feed() : Feed::irregular();
  }

  /// For a CPU to prefetch. Reading a strip with strides asks for the next one by itself.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Feed feed_if_dense() const {
    return {numbers_.data, strides_ == nullptr ? size_of(type()) : 0};
  }

  // These functions move bits without conversion. T has the size of an element.

  template <class Walk, class T>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Pack<Walk, T> start_read(std::int64_t index,
                                                                     int n) const {
    if (!is_strided<Walk>()) return Walk::read(numbers_.at<T>(index), n);
    Pack<Walk, T> pack{};
    if constexpr (!Walk::is_one_thread) {
      const auto strip = locate<Walk, T>(index, n);
      Walk::each(n, [&](int i) {
        if (i < n) pack.set(i, strip.origin[strip.offsets[i]]);
      });
    }
    return pack;
  }

  /// A CPU may leave the strip in `room`.
  template <class Walk, class T>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Pack<Walk, T> finish_read(
      const Pack<Walk, T>& started, [[maybe_unused]] std::int64_t index, [[maybe_unused]] int n,
      [[maybe_unused]] T* room) const {
#if !FUSESTEP_DEVICE_PASS
    if constexpr (Walk::is_one_thread) {
      if (strides_ != nullptr) {
        return static_cast<T*>(
            gather(*strides_, numbers_.data, sizeof(T), first_ + index, n, room));
      }
    }
#endif
    return started;
  }

  template <class Walk, class T>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Pack<Walk, T> read(std::int64_t index, int n,
                                                               T* room) const {
    return finish_read<Walk>(start_read<Walk, T>(index, n), index, n, room);
  }

  /// Calls `fill(target)`, which writes the whole strip there with `write_to`.
  template <class Walk, class T, class Fill>
  FUSESTEP_FLAT_FUNCTION void write(std::int64_t index, int n, const Fill& fill) const {
    if constexpr (Walk::is_one_thread) {
      alignas(64) T room[Walk::strip];
      fill(strides_ == nullptr ? numbers_.at<T>(index) : room);
      if (strides_ != nullptr) scatter_strip(index, n, room);
    } else if (is_strided<Walk>()) {
      fill(locate<Walk, T>(index, n));
    } else {
      fill(numbers_.at<T>(index));
    }
  }

  template <class Walk, class T>
  KOKKOS_FORCEINLINE_FUNCTION void put(std::int64_t index, int n, const T* values) const {
    if (!is_strided<Walk>()) {
      Walk::put(numbers_.at<T>(index), n, values);
    } else if constexpr (Walk::is_one_thread) {
      scatter_strip(index, n, values);
    } else {
      write_to<Walk>(locate<Walk, T>(index, n), n, [&](int i) { return values[i]; });
    }
  }

  template <class Walk, class T>
  KOKKOS_FORCEINLINE_FUNCTION void zero(std::int64_t index, int n) const {
    write<Walk, T>(index, n,
                   [&](auto target) { write_to<Walk>(target, n, [](int) { return T(0); }); });
  }

  // These functions convert to the arithmetic type, as those of numbers.hpp do.

  template <class Walk, class Real>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Pack<Walk, Real> fetch(std::int64_t index,
                                                                   int n) const {
    if constexpr (std::is_same_v<Real, float>) {
      if (is_16_bit_float(type())) {
        return Walk::template as<Real>(start_read<Walk, std::uint16_t>(index, n));
      }
    }
    return start_read<Walk, Real>(index, n);
  }

  template <class Walk, class Real>
  KOKKOS_FORCEINLINE_FUNCTION Real* widen(const Pack<Walk, Real>& fetched, std::int64_t index,
                                          int n, Real* scratch) const {
    if constexpr (Walk::is_one_thread && std::is_same_v<Real, float>) {
      if (is_16_bit_float(type())) {
        alignas(64) std::uint16_t room[Walk::strip];
        auto* bits = finish_read<Walk>(Walk::template as<std::uint16_t>(fetched), index, n, room);
        detail::widen<Walk>(type(), Walk::template as<Real>(bits), n, scratch);
        return scratch;
      }
      return finish_read<Walk>(fetched, index, n, scratch);
    } else {
      return detail::widen<Walk>(type(), finish_read<Walk>(fetched, index, n, scratch), n, scratch);
    }
  }

  template <class Walk, class Real>
  KOKKOS_FORCEINLINE_FUNCTION Real* load(std::int64_t index, int n, Real* scratch) const {
    return widen<Walk>(fetch<Walk, Real>(index, n), index, n, scratch);
  }

  /// One element's bits, for work that is done seldom.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION std::uint64_t bits_at(std::int64_t index) const {
    const std::int64_t place = strides_ == nullptr ? index : strides_->offset_of(first_ + index);
    const std::int64_t bytes = size_of(type());
    if (bytes == 1) return *numbers_.at<std::uint8_t>(place);
    if (bytes == 2) return *numbers_.at<std::uint16_t>(place);
    return bytes == 4 ? *numbers_.at<std::uint32_t>(place) : *numbers_.at<std::uint64_t>(place);
  }

  /// As `load`, for an array of integers. It always fills `values`. If they are `logical`, all but
  /// 0 become 1.
  template <class Walk, class Real>
  FUSESTEP_FLAT_FUNCTION void load_integers(std::int64_t index, int n, bool logical,
                                            Real* values) const {
    if constexpr (Walk::is_one_thread) {
#if !FUSESTEP_DEVICE_PASS
      alignas(64) std::uint64_t room[Walk::strip];
      const void* integers = strides_ == nullptr ? numbers_.from(index).data
                                                 : gather(*strides_, numbers_.data, size_of(type()),
                                                          first_ + index, n, room);
      widen_integers(type(), integers, n, logical, values);
#endif
    } else {
      Walk::each(n, [&](int i) { values[i] = 0; });
      FUSESTEP_NO_UNROLL
      for (int i = 0; i < n; ++i) {
        const Real value = integer_at<Real>(index + i);
        Walk::each(n, [&](int k) { values[k] = k == i ? value : values[k]; });
      }
      if (logical) Walk::each(n, [&](int i) { values[i] = values[i] != 0 ? 1 : 0; });
    }
  }

  // `fetch` and `widen` for an array that may be missing, and then reads as zeros.

  template <class Walk, class Real>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Pack<Walk, Real> fetch_or_zero(std::int64_t index,
                                                                           int n) const {
    if (!exists()) return {};
    return fetch<Walk, Real>(index, n);
  }

  template <class Walk, class Real>
  KOKKOS_FORCEINLINE_FUNCTION Real* widen_or_zero(const Pack<Walk, Real>& fetched,
                                                  std::int64_t index, int n, Real* scratch) const {
    if (!Walk::is_one_thread || exists()) {  // a GPU's empty pack holds zeros
      return widen<Walk>(fetched, index, n, scratch);
    }
    Walk::each(n, [&](int i) { scratch[i] = 0; });
    return scratch;
  }

 private:
  friend class Segments;

  template <class Real>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Real integer_at(std::int64_t index) const {
    const std::uint64_t bits = bits_at(index);
    if (!is_signed_integer(type())) return Real(bits);
    const std::uint64_t sign = std::uint64_t{1} << (8 * size_of(type()) - 1);
    return Real(static_cast<std::int64_t>((bits ^ sign) - sign));
  }

  template <class Walk>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool is_strided() const {
    return Walk::takes_irregular && strides_ != nullptr;
  }

  template <class Walk, class T>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Scattered<T, Walk::strip> locate(std::int64_t index,
                                                                             int n) const {
    Scattered<T, Walk::strip> strip{numbers_.at<T>(0), {}};
    strides_->locate(first_ + index, n, strip.offsets);
    return strip;
  }

  template <class T>
  KOKKOS_FORCEINLINE_FUNCTION void scatter_strip([[maybe_unused]] std::int64_t index,
                                                 [[maybe_unused]] int n,
                                                 [[maybe_unused]] const T* values) const {
#if !FUSESTEP_DEVICE_PASS
    scatter(*strides_, numbers_.data, sizeof(T), first_ + index, n, values);
#endif
  }

  Numbers numbers_{};  // with strides, from the array's element 0 on
  const Strides* strides_ = nullptr;
  std::int64_t first_ = 0;
};

/// Copies a strip without conversion. T has the size of an element.
template <class Walk, class T>
KOKKOS_FORCEINLINE_FUNCTION void copy_strip(const StridedNumbers& target,
                                            const StridedNumbers& source, int offset, int n) {
  alignas(64) T room[Walk::strip];
  target.put<Walk>(offset, n, Walk::borrow(source.read<Walk>(offset, n, room), room));
}

}  // namespace fusestep::detail
