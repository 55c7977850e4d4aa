// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/strided_copy.hpp"
#include "formats/coded_moments.hpp"
#include "kernels/kernels.hpp"
#include "plan/range.hpp"
#include "state/optimizer_state.hpp"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

namespace fusestep::detail {

/// Decodes `elements` of a moment in host memory to `values`, or encodes them from there. `moment`
/// and `values` start at the first of those elements.
void convert_coded(const CodedMoment& moment, float* values, Range elements, bool encodes);

/// Copies one tensor's arrays to and from host memory, whatever their format. Ranges count elements
/// in the order of the array's Layout, and lie within `owned`. Nothing here is collective.
class StateAccess {
 public:
  StateAccess(const OptimizerState& state, std::size_t tensor);

  /// Returns an access and a range with which `read` or `write` covers just `elements`, in one
  /// transfer on a GPU. The elements must all be owned, and `elements` must outlive the result.
  [[nodiscard]] std::pair<StateAccess, Range> select(const Selection& elements) const;

  /// Returns an access to that copy of an array which has several.
  [[nodiscard]] StateAccess at(const ArrayRow& row) const;

  [[nodiscard]] const TensorEntry& entry() const { return entry_; }
  [[nodiscard]] const Device& device() const { return state_.device; }
  [[nodiscard]] const ArrayTable& table() const { return *entry_.arrays; }
  [[nodiscard]] Extent extent_of(TensorArray array) const {
    return array < TensorArray::master ? table().find(array)->extent : Extent::weight;
  }
  /// The elements that this rank holds.
  [[nodiscard]] Range owned(TensorArray array) const;
  /// Of the ranks that hold `owned(array)`, exactly one is the first.
  [[nodiscard]] bool is_first_holder(TensorArray array) const {
    return is_sharded(extent_of(array)) ? record_.counts_in_norms : state_.channel().is_root();
  }

  /// The array's name in checkpoints.
  [[nodiscard]] std::string_view name_of(TensorArray array) const {
    return array < TensorArray::master ? std::string_view(table().find(array)[copy_].name)
                                       : name_beside_state(array);
  }
  /// Finds an array by name, among those that the caller may read and write.
  [[nodiscard]] std::optional<TensorArray> find(std::string_view name) const;

  /// `master` can always be read and written, but is kept only where it says more than `weight`.
  [[nodiscard]] bool keeps_master() const { return master_bytes(record_.master) > 0; }
  [[nodiscard]] bool keeps_average() const { return table().find(TensorArray::average) != nullptr; }
  [[nodiscard]] bool has_coded_moments() const { return record_.moment_type == DataType::int8; }
  [[nodiscard]] bool has_random_moments() const { return record_.has_random_moments; }
  /// Whether the array is held in 8 bits. Writing then rounds, except values that were read from
  /// such an array in the same element order. To write all of it in parts, `zero` it first.
  [[nodiscard]] bool is_coded(TensorArray array) const {
    return array < TensorArray::master && table().find(array)->format == DataType::int8;
  }
  /// Whether it is one of the rule's arrays, and does not start as the weight.
  [[nodiscard]] bool is_moment(TensorArray array) const {
    return array < TensorArray::master && !table().find(array)->starts_as_weight;
  }
  /// The array's bit in Progress::following, or 0 if it cannot follow the weight.
  [[nodiscard]] std::uint16_t following_bit(TensorArray array) const {
    return record_.followers & bit_of(array);
  }
  /// The type on the host side: the weight's own for `weight`, otherwise fp32 or fp64.
  [[nodiscard]] DataType type_of(TensorArray array) const;

  /// The elements themselves, if host code may touch them and they need no conversion; or null.
  [[nodiscard]] void* host_pointer(TensorArray array, Range range) const;
  void read(TensorArray array, Range range, void* target) const;
  /// Writing `master` sets `weight` too. Both may reach beyond `owned`, where only the weight is
  /// set. Writing `weight` leaves a master as it is.
  void write(TensorArray array, Range range, const void* source) const;

  /// Fills one of the rule's arrays with zeros.
  void zero(TensorArray array) const;
  /// Starts the average from the present weight.
  void start_average() const;
  void refresh_master() const;
  /// Takes the caller's edits of the weight into the arrays that follow it, before they are read.
  void follow_weight() const;
  /// Makes the array keep what is written to it, where it followed the weight.
  void stop_following(TensorArray array) const;
  /// Makes all arrays that start as the weight follow it until the next update.
  void follow_again() const;

 private:
  /// Where an array is, and which of the tensor's elements is its first.
  struct Place : StridedArray {
    std::int64_t first = 0;

    [[nodiscard]] Range from_first(Range range) const {
      return {range.begin - first, range.end - first};
    }
  };

  [[nodiscard]] Place locate(TensorArray array) const;
  [[nodiscard]] Place locate_all(TensorArray array) const;
  [[nodiscard]] Place locate_remainders() const;
  [[nodiscard]] Place selected(const Place& all) const;
  [[nodiscard]] Range owned_part(Range range) const {
    return selection_ != nullptr ? range : range.within(record_.owned);
  }
  // These two copy the elements as they are stored, without conversion.
  void download(TensorArray array, Range range, void* target) const;
  void upload(TensorArray array, Range range, const void* source) const;
  void read_converted(TensorArray array, Range range, float* target) const;
  void write_converted(TensorArray array, Range range, const float* source) const;
  /// Decodes the groups that `range` touches, a batch at a time, for `body(part, values)`; if it
  /// returns true, encodes them again.
  template <class Body>
  void visit_coded(TensorArray array, Range range, const Body& body) const;
  /// Like `visit_coded`, but calls `body(done, count, values)` for each run of the selection, or
  /// for `range` if there is no selection.
  template <class Body>
  void visit_coded_runs(TensorArray array, Range range, bool writes, const Body& body) const;

  const OptimizerState& state_;
  const TensorEntry& entry_;
  Progress* progress_;  // on the device
  BindingRecord binding_;
  TensorRecord record_;
  const Selection* selection_ = nullptr;
  std::int64_t copy_ = 0;
};

}  // namespace fusestep::detail
