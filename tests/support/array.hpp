// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "support/numbers.hpp"

#include <fusestep/any_view.hpp>

#include <Kokkos_Core.hpp>

#include <cstdint>
#include <vector>

namespace fusestep::test {

using Shape = std::vector<std::int64_t>;

/// How an Array's elements lie in memory. All but `transposed` keep the order of its axes.
enum class Spacing : std::uint8_t { dense, ghost_cells, one_component, reversed, transposed };

/// Numbers in the default execution space's memory, read and written by copy. Copies of an Array
/// share the memory.
class Array {
 public:
  /// Starts `offset` elements past an aligned address, with guard bytes on both sides. The shape is
  /// row-major; an empty one means a vector. Whatever the spacing, values are in row-major order,
  /// and any gaps hold NaN.
  Array(Type type, const Values& values, std::size_t offset = 0, const Shape& shape = {},
        Spacing spacing = Spacing::dense);
  /// Wraps a contiguous View. Values are read and written in memory order.
  explicit Array(const AnyView& view);

  [[nodiscard]] const AnyView& view() const { return view_; }
  [[nodiscard]] Shape shape() const;
  [[nodiscard]] std::size_t size() const;
  [[nodiscard]] Type type() const { return type_; }

  /// Rounds to the array's type.
  void write(const Values& values) const;
  [[nodiscard]] Values read() const;
  /// For the 16-bit types.
  void write_bits(const std::vector<std::uint16_t>& bits) const;
  [[nodiscard]] bool guards_intact() const;

 private:
  /// Returns everything between the guard bytes, including the gaps between elements.
  template <class T>
  [[nodiscard]] std::vector<T> span() const;
  template <class T>
  [[nodiscard]] std::vector<T> elements() const;
  template <class T>
  void set_elements(const std::vector<T>& values) const;

  Type type_;
  void* start_ = nullptr;
  std::size_t span_size_ = 0;
  std::vector<std::size_t> places_{};  // from `start_`; empty if the array is dense
  Kokkos::View<unsigned char*> allocation_;
  AnyView view_;
};

/// One int32 in the default execution space's memory.
AnyView device_flag(std::int32_t value);

}  // namespace fusestep::test
