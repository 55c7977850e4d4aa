// SPDX-License-Identifier: Apache-2.0
// The arrays of fusestep.h.

#include "bindings/c/arrays.hpp"

#include "bindings/c/calls.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <span>

namespace fusestep::detail {
namespace {

constexpr int misplaced_component = -2;  // a rank that arrays.f90 gives
constexpr std::int64_t most_bytes = std::numeric_limits<std::int64_t>::max() / 64;

bool is_complex(const fusestep_array& array) {
  return array.type == FUSESTEP_COMPLEX64 || array.type == FUSESTEP_COMPLEX128;
}

/// The element type, or for a complex array the type of its parts. Also checks the array's rank.
DataType type_of(const fusestep_array& array, const std::string& what) {
  constexpr std::array types{
      DataType::float32, DataType::float64, DataType::float16, DataType::bfloat16,
      DataType::int32,   DataType::int64,   DataType::float32, DataType::float64,
      DataType::int8,    DataType::int16,   DataType::uint8,   DataType::uint16,
      DataType::uint32,  DataType::uint64,  DataType::uint8,   DataType::int32};
  if (array.rank == misplaced_component) {
    throw Error(what +
                " is a component such as nodes%w, whose address this Fortran compiler passes "
                "wrongly, expected a pointer that you have set to it");
  }
  if (const int most = max_rank - (is_complex(array) ? 1 : 0);
      array.rank < 0 || array.rank > most) {
    throw Error(what + " has rank " + std::to_string(array.rank) + ", expected 0 to " +
                std::to_string(most));
  }
  if (array.type < 0 || array.type >= std::ssize(types)) {
    throw Error(what + " has type " + std::to_string(array.type) +
                ", expected one such as FUSESTEP_FLOAT32");
  }
  return types.at(array.type);
}

/// Replaces the record's dense strides.
void take_strides(const fusestep_array& array, ViewRecord& record, const std::string& what) {
  for (int axis = 0; axis < array.rank; ++axis) {
    const std::int64_t bytes = array.impl_byte_strides[axis];
    const std::int64_t most = most_bytes / std::max<std::int64_t>(array.shape[axis], 1);
    if (bytes % size_of(record.type) != 0 || bytes < -most || bytes > most) {
      throw Error(what + " has a stride of " + std::to_string(bytes) +
                  " bytes, expected a whole number of elements that memory can hold");
    }
    record.strides[axis] = bytes / size_of(record.type);
  }
}

/// The axis of the weight that a profile lies along, counted from 0.
int axis_of(const fusestep_array& profile, const fusestep_array& weight, bool is_piece,
            const std::string& what) {
  if (const std::int64_t axis = profile.impl_axis; axis != 0) {
    if (axis >= 1 && axis <= weight.rank) return static_cast<int>(axis - 1);
    throw Error(what + " has axis " + std::to_string(std::max<std::int64_t>(axis, 0)) +
                ", expected 1 to " + std::to_string(weight.rank));
  }
  // The lengths of a block's axes depend on the number of ranks, and may match by chance.
  const std::span shape(weight.shape, weight.rank);
  if (!is_piece && std::ranges::count(shape, profile.shape[0]) == 1) {
    return static_cast<int>(std::ranges::find(shape, profile.shape[0]) - shape.begin());
  }
  throw Error(what + " has one axis of length " + std::to_string(profile.shape[0]) +
              ", which does not tell along which axis of the weight it lies; say so, as in "
              "fusestep_array(x, axis=3), or in C give the other axes a stride of 0");
}

}  // namespace

AnyView view_of(const fusestep_array* array, const std::string& what) {
  if (array == nullptr) return {};
  const DataType type = type_of(*array, what);
  const bool is_strided = array->impl_has_strides == 1;
  if (array->impl_axis != 0 && is_strided && array->rank == 1) {
    throw Error(what + " has an axis, expected that only for a bound or a step_factor");
  }
  if (array->impl_axis != 0 || (array->impl_has_strides != 0 && !is_strided)) {
    throw Error(
        what + " has reserved fields that are set, expected zeros; give the struct an initialiser");
  }
  ViewRecord record = record_in(array->on_device);
  record.data = array->data;
  if (record.on_device) record.gpu = backend::gpu_holding(array->data).value_or(-1);
  record.type = type;
  record.is_logical = array->type == FUSESTEP_BOOL || array->type == FUSESTEP_LOGICAL32;
  record.rank = array->rank;
  constexpr std::int64_t most_elements = std::numeric_limits<std::int64_t>::max() / 16;
  std::int64_t stride = 1;
  for (int place = 0; place < array->rank; ++place) {
    const int axis = array->column_major ? place : array->rank - 1 - place;
    const std::int64_t extent = array->shape[axis];
    if (extent < 0 || extent > most_elements / stride) {
      throw Error(what + " has extent " + std::to_string(extent) +
                  ", expected a size that memory can hold");
    }
    record.extents[axis] = extent;
    record.strides[axis] = stride;
    stride *= std::max<std::int64_t>(extent, 1);
  }
  if (is_complex(*array)) record.split_complex();
  if (is_strided) take_strides(*array, record, what);
  return AnyView(std::move(record));
}

AnyView view_of(const fusestep_array* array, const char* tensor, const char* role) {
  if (array == nullptr) return {};
  return view_of(array, "tensor \"" + std::string(tensor) + "\": " + role);
}

AnyView view_of_cells(const fusestep_array* array, const fusestep_array& weight, bool is_piece,
                      const std::string& what) {
  if (array == nullptr || array->rank != 1 || (weight.rank <= 1 && array->impl_axis == 0)) {
    return view_of(array, what);
  }
  const int axis = axis_of(*array, weight, is_piece, what);
  const std::int64_t dense = size_of(type_of(*array, what)) * (is_complex(*array) ? 2 : 1);
  fusestep_array spread = *array;
  spread.rank = weight.rank;
  std::ranges::copy(weight.shape, std::begin(spread.shape));
  std::ranges::fill(spread.impl_byte_strides, 0);
  spread.shape[axis] = array->shape[0];
  spread.impl_byte_strides[axis] =
      array->impl_has_strides == 1 ? array->impl_byte_strides[0] : dense;
  spread.impl_has_strides = 1;
  spread.impl_axis = 0;
  return view_of(&spread, what);
}

}  // namespace fusestep::detail

fusestep_status fusestep_set_strides(fusestep_array* array, const int64_t* strides) {
  using namespace fusestep::detail;
  return guarded([&] {
    std::array<std::int64_t, max_rank> byte_strides{};
    const DataType type = type_of(*given(array, "the array"), "the array");
    const std::int64_t bytes = size_of(type) * (is_complex(*array) ? 2 : 1);
    for (int axis = 0; axis < array->rank; ++axis) {
      const std::int64_t stride = given(strides, "the list of strides")[axis];
      if (stride < -most_bytes || stride > most_bytes) {
        throw fusestep::Error("a stride is " + std::to_string(stride) +
                              ", expected one that memory can hold");
      }
      byte_strides.at(axis) = stride * bytes;
    }
    std::ranges::copy(byte_strides, std::begin(array->impl_byte_strides));
    array->impl_has_strides = 1;
  });
}
