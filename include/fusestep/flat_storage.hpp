// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/any_view.hpp>
#include <fusestep/execution.hpp>

#include <Kokkos_Core.hpp>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace fusestep {
namespace detail {
class FlatBuffers;

struct FlatTensor {
  std::string name;
  std::vector<std::int64_t> shape;
  DataType weight_type;
  DataType gradient_type;
};
}  // namespace detail

/// The tensors that a FlatStorage is to hold.
class FlatLayout {
 public:
  /// Adds a tensor, whose weight and gradient have elements of these types.
  template <class Weight, class Gradient = Weight>
  FlatLayout& add(std::string name, std::vector<std::int64_t> shape) {
    tensors_.push_back({.name = std::move(name),
                        .shape = std::move(shape),
                        .weight_type = detail::data_type_of<Weight>(),
                        .gradient_type = detail::data_type_of<Gradient>()});
    return *this;
  }

  // These serve the library and are not part of the interface.
  [[nodiscard]] const std::vector<detail::FlatTensor>& impl_tensors() const { return tensors_; }
  [[nodiscard]] std::vector<detail::FlatTensor>& impl_tensors() { return tensors_; }

 private:
  std::vector<detail::FlatTensor> tensors_;
};

/// Allocates the weights and gradients of many tensors side by side, in the execution space's
/// memory. With this in Sharding::storage, Transport::pairwise sends and receives them in place,
/// without packing. Copies of a storage share its memory, which lives as long as any of them.
class FlatStorage {
 public:
  /// Allocates and zeroes the tensors. Each starts on a multiple of `alignment` bytes, which must
  /// be a power of two.
  FlatStorage(const Execution& execution, const FlatLayout& layout, std::int64_t alignment = 128);

  /// Returns a tensor's weight as an unmanaged View. `View` must have the tensor's element type and
  /// rank, dynamic extents, and LayoutLeft or LayoutRight.
  template <class View>
  [[nodiscard]] View weight(std::string_view tensor) const {
    return view<View>(tensor, false);
  }
  /// Returns a tensor's gradient as an unmanaged View. The conditions of `weight` apply.
  template <class View>
  [[nodiscard]] View gradient(std::string_view tensor) const {
    return view<View>(tensor, true);
  }

  // Serves the library and is not part of the interface.
  [[nodiscard]] const detail::FlatBuffers& impl_buffers() const { return *buffers_; }

 private:
  /// Returns the tensor's address and extents, after checking that it fits a View like `wanted`.
  [[nodiscard]] detail::ViewRecord find(std::string_view tensor, bool gradient,
                                        const detail::ViewRecord& wanted) const;

  template <class View>
  [[nodiscard]] View view(std::string_view tensor, bool gradient) const {
    using Layout = typename View::array_layout;
    static_assert(
        (std::is_same_v<Layout, Kokkos::LayoutLeft> ||
         std::is_same_v<Layout, Kokkos::LayoutRight>) &&
            View::rank() == View::rank_dynamic(),
        "FlatStorage hands out LayoutLeft and LayoutRight Views whose extents are all dynamic");
    using Element = typename View::non_const_value_type;
    static_assert(std::is_same_v<Element, typename detail::PartOf<Element>::type>,
                  "FlatStorage holds real numbers");
    const detail::ViewRecord found = find(tensor, gradient, detail::record_of(View{}));
    return [&]<std::size_t... axis>(std::index_sequence<axis...>) {
      return View(static_cast<typename View::pointer_type>(found.data),
                  static_cast<std::size_t>(found.extents[axis])...);
    }(std::make_index_sequence<View::rank()>{});
  }

  std::shared_ptr<const detail::FlatBuffers> buffers_;
};

}  // namespace fusestep
