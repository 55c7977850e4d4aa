// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "plan/range.hpp"
#include "step/engine.hpp"

#include <cstddef>
#include <cstdint>

namespace fusestep::detail {

/// The arrays of a tensor. The first four are numbered as in State.
enum class Array : std::uint8_t {
  first_moment,
  second_moment,
  max_second_moment,
  master,  ///< the weight in full precision, however it is held
  weight,  ///< the caller's View, in its own type
  window   ///< the sum of an open window, after Engine::fold_window or Engine::restore
};

/// Copies one tensor's arrays to and from host memory, whatever their format. Ranges count elements
/// in the memory order of this rank's View, and lie within `owned()`. Nothing here is collective.
class StateAccess {
 public:
  StateAccess(const Engine& engine, std::size_t tensor);

  [[nodiscard]] const TensorEntry& entry() const { return entry_; }
  /// The elements whose state this rank holds.
  [[nodiscard]] Range owned() const { return owned_; }
  /// Of the replicas that hold `owned()`, exactly one is the first.
  [[nodiscard]] bool is_first_replica() const { return record_.counts_in_norms; }

  /// Whether the array is kept. `master` can always be read and written, but is kept only where it
  /// says more than `weight`.
  [[nodiscard]] bool keeps(Array array) const;
  /// Whether the array is held in 8 bits. Writing then rounds, except values that were read from
  /// such an array in the same element order. To write all of it in parts, call `zero_moments`
  /// first.
  [[nodiscard]] bool is_coded(Array array) const {
    return array < Array::master && record_.moment_type == DataType::int8;
  }
  /// The type on the host side: the weight's own for `weight`, otherwise fp32 or fp64.
  [[nodiscard]] DataType type_of(Array array) const;

  /// The elements themselves, if host code may touch them and they need no conversion; or null.
  [[nodiscard]] void* host_pointer(Array array, Range range) const;
  void read(Array array, Range range, void* target) const;
  /// Writing `master` sets `weight` too. Both may reach beyond `owned()`, where only the weight is
  /// set. Writing `weight` leaves a master as it is.
  void write(Array array, Range range, const void* source) const;

  void zero_moments() const;
  void refresh_master() const;

 private:
  /// The array from element `first` on.
  [[nodiscard]] Numbers locate(Array array, std::int64_t first) const;
  void read_converted(Array array, Range range, float* target) const;
  void write_converted(Array array, Range range, const float* source) const;
  /// Decodes the groups that `range` touches, a batch at a time, for `body(part, values)`; if it
  /// returns true, encodes them again.
  template <class Body>
  void visit_coded(Array array, Range range, const Body& body) const;

  const Engine& engine_;
  const TensorEntry& entry_;
  void* weight_;
  TensorRecord record_;
  Range owned_;
};

}  // namespace fusestep::detail
