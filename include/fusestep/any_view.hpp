// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/data_type.hpp>
#include <fusestep/float16.hpp>

#include <Kokkos_Core.hpp>

#include <array>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>

namespace fusestep {
namespace detail {

template <class T>
constexpr DataType data_type_of() {
  if constexpr (std::is_same_v<T, float>) {
    return DataType::float32;
  } else if constexpr (std::is_same_v<T, double>) {
    return DataType::float64;
  } else if constexpr (std::is_same_v<T, Float16> ||
                       std::is_same_v<T, Kokkos::Experimental::half_t>) {
    return DataType::float16;
  } else if constexpr (std::is_same_v<T, BFloat16> ||
                       std::is_same_v<T, Kokkos::Experimental::bhalf_t>) {
    return DataType::bfloat16;
  } else {
    static_assert(
        std::is_integral_v<T> && sizeof(T) <= 8,
        "FuseStep takes Views of float, double, Float16, BFloat16, Kokkos::complex or integers");
    constexpr bool is_signed = std::is_signed_v<T>;
    if (sizeof(T) == 1) return is_signed ? DataType::int8 : DataType::uint8;
    if (sizeof(T) == 2) return is_signed ? DataType::int16 : DataType::uint16;
    if (sizeof(T) == 4) return is_signed ? DataType::int32 : DataType::uint32;
    return is_signed ? DataType::int64 : DataType::uint64;
  }
}

/// A View with its type turned into data.
struct ViewRecord {
  bool given = false;  // false for "no View"; an empty View is given
  void* data = nullptr;
  DataType type = DataType::float32;
  int rank = 0;
  std::array<std::int64_t, max_rank> extents{};
  std::array<std::int64_t, max_rank> strides{};  // in elements
  bool writable = true;
  bool host_reaches = true;
  bool device_reaches = true;  // from Kokkos::DefaultExecutionSpace
  const char* space = "Host";
  std::shared_ptr<const void> owner{};
  /// Its owner says that it lives in a device's memory, whoever else can reach that.
  bool on_device = false;
  int gpu = -1;  // the one that holds it, if that is known
  /// The last axis then holds each number's real and imaginary part, and `type` is theirs.
  bool is_complex = false;
  bool is_logical = false;  ///< Fortran's, in which true may be any integer but 0
  /// For a DualView, which is the `owner`: brings its device side up to date, and marks that side
  /// as modified if the library is about to write it.
  void (*use_device_side)(const void* owner, bool writes) = nullptr;

  /// Turns the record of an array of complex numbers into one of their parts.
  void split_complex() {
    for (int axis = 0; axis < rank; ++axis) strides[axis] *= 2;
    extents[rank] = 2;
    strides[rank++] = 1;
    is_complex = true;
  }
};

template <class T>
struct PartOf {
  using type = T;
};
template <class T>
struct PartOf<Kokkos::complex<T>> {
  using type = T;
};

// These are known by their members, so that a program need not include their headers.

template <class T>
concept IsDualView = requires(T& dual) {
  requires Kokkos::is_view_v<std::remove_cvref_t<decltype(dual.view_device())>>;
  dual.need_sync_device();
};

template <class T>
concept IsOffsetView = requires(const T& offset_view) {
  requires Kokkos::is_view_v<decltype(offset_view.view())>;
  offset_view.begin(0);
};

template <class T>
concept IsDynRankView = requires(const T& view) {
  requires Kokkos::is_view_v<std::remove_cvref_t<decltype(view.ConstDownCast())>>;
  view.rank();
};

/// For a View or a DynRankView.
template <class View>
ViewRecord record_of(const View& view) {
  using Value = typename View::non_const_value_type;
  using Component = typename PartOf<Value>::type;
  using Space = typename View::memory_space;
  ViewRecord record{
      .given = true,
      .data = const_cast<Value*>(view.data()),
      .type = data_type_of<Component>(),
      .rank = static_cast<int>(view.rank()),
      .writable = !std::is_const_v<typename View::value_type>,
      .host_reaches =
          Kokkos::SpaceAccessibility<Kokkos::DefaultHostExecutionSpace, Space>::accessible,
      .device_reaches =
          Kokkos::SpaceAccessibility<Kokkos::DefaultExecutionSpace, Space>::accessible,
      .space = Space::name(),
      .on_device =
          !std::is_same_v<typename Space::execution_space::memory_space, Kokkos::HostSpace>};
  if constexpr (View::traits::rank > 0) {
    for (int axis = 0; axis < record.rank; ++axis) {
      record.extents[axis] = static_cast<std::int64_t>(view.extent(axis));
      record.strides[axis] = static_cast<std::int64_t>(view.stride(axis));
    }
  }
  if constexpr (!std::is_same_v<Value, Component>) {
    static_assert(View::traits::rank < max_rank, "A View of complex numbers has at most 7 axes");
    record.split_complex();
  }
  if (view.use_count() > 0) record.owner = std::make_shared<const View>(view);
  return record;
}

template <IsOffsetView View>
ViewRecord record_of(const View& view) {
  return record_of(view.view());
}

template <IsDualView Dual>
ViewRecord record_of(const Dual& dual) {
  ViewRecord record = record_of(dual.view_device());
  record.owner = std::make_shared<const Dual>(dual);
  record.use_device_side = [](const void* owner, bool writes) {
    Dual copy = *static_cast<const Dual*>(owner);  // copies share their flags
    if (copy.need_sync_device()) copy.sync_device();
    if (writes) copy.modify_device();
  };
  return record;
}

}  // namespace detail

/// A parameter type that accepts any Kokkos::View, DynRankView, OffsetView or DualView. It keeps a
/// managed View alive.
class AnyView {
 public:
  /// Stands for "no View". Write it as `{}`.
  AnyView() = default;

  template <class View>
    requires Kokkos::is_view_v<View> || detail::IsDynRankView<View> || detail::IsOffsetView<View> ||
             detail::IsDualView<View>
  /// Refers to the View's memory, without copying it.
  AnyView(const View& view) : record_(detail::record_of(view)) {}

  // The two members below serve the library and are not part of the interface.
  explicit AnyView(detail::ViewRecord record) : record_(std::move(record)) {}
  [[nodiscard]] const detail::ViewRecord& impl_record() const { return record_; }

 private:
  detail::ViewRecord record_;
};

}  // namespace fusestep
