// SPDX-License-Identifier: Apache-2.0
#pragma once

// DLPack tensors as the library's Views. Nothing is copied.

#include "bindings/runtime.hpp"
#include "formats/data_type.hpp"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <string_view>

namespace fusestep::detail {

namespace nb = nanobind;

/// DLPack's device types for the memory of this build's device. Managed memory names no GPU.
inline constexpr int served_gpu = backend::kind == backend::Kind::cuda   ? nb::device::cuda::value
                                  : backend::kind == backend::Kind::hip  ? nb::device::rocm::value
                                  : backend::kind == backend::Kind::sycl ? nb::device::oneapi::value
                                                                         : -1;
inline constexpr int served_managed_memory =
    backend::kind == backend::Kind::cuda ? nb::device::cuda_managed::value : -1;

/// Names an array in an error, without building a string until there is one.
struct ArrayName {
  std::string_view role;
  std::string_view tensor{};

  [[noreturn]] void refuse(const std::string& fault) const {
    const std::string context = tensor.empty() ? "" : "tensor \"" + std::string(tensor) + "\": ";
    throw Error(context + std::string(role) + " " + fault);
  }
};

/// The element type, or for a complex type the type of its parts.
inline DataType data_type_from(nb::dlpack::dtype type, const ArrayName& name) {
  using Code = nb::dlpack::dtype_code;
  struct Row {
    Code code;
    int bits;
    DataType type;
  };
  static constexpr Row rows[] = {
      {Code::Float, 32, DataType::float32}, {Code::Bfloat, 16, DataType::bfloat16},
      {Code::Float, 16, DataType::float16}, {Code::Float, 64, DataType::float64},
      {Code::Int, 8, DataType::int8},       {Code::UInt, 8, DataType::uint8},
      {Code::Int, 16, DataType::int16},     {Code::UInt, 16, DataType::uint16},
      {Code::Int, 32, DataType::int32},     {Code::UInt, 32, DataType::uint32},
      {Code::Int, 64, DataType::int64},     {Code::UInt, 64, DataType::uint64},
      {Code::Bool, 8, DataType::uint8}};
  if (static_cast<Code>(type.code) == Code::Complex) {
    type = {static_cast<std::uint8_t>(Code::Float), static_cast<std::uint8_t>(type.bits / 2),
            type.lanes};
  }
  for (const Row& row : rows) {
    if (static_cast<Code>(type.code) == row.code && type.bits == row.bits && type.lanes == 1) {
      return row.type;
    }
  }
  name.refuse("has DLPack type code " + std::to_string(type.code) + " with " +
              std::to_string(type.bits) +
              " bits, expected floating-point numbers, integers or bools");
}

inline bool is_on_gpu(nb::dlpack::device device, const ArrayName& name) {
  if (device.device_type == nb::device::cpu::value ||
      device.device_type == nb::device::cuda_host::value ||
      device.device_type == nb::device::rocm_host::value) {
    return false;
  }
  constexpr std::array served{served_gpu, served_managed_memory};
  if (std::ranges::count(served, device.device_type) == 0) {
    name.refuse("is on DLPack device type " + std::to_string(device.device_type) +
                ", which this build does not serve; move it to the CPU, or build FuseStep with a "
                "Kokkos for that device");
  }
  return true;
}

inline ViewRecord record_from(const nb::dlpack::dltensor& tensor, const ArrayName& name) {
  const bool is_complex =
      static_cast<nb::dlpack::dtype_code>(tensor.dtype.code) == nb::dlpack::dtype_code::Complex;
  if (const int most = max_rank - (is_complex ? 1 : 0); tensor.ndim > most) {
    name.refuse("has " + std::to_string(tensor.ndim) + " axes, expected at most " +
                std::to_string(most));
  }
  ViewRecord record = record_in(is_on_gpu(tensor.device, name));
  if (tensor.device.device_type == served_gpu) record.gpu = tensor.device.device_id;
  if (tensor.data != nullptr) record.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  record.type = data_type_from(tensor.dtype, name);
  record.rank = tensor.ndim;
  std::int64_t row_major_stride = 1;
  for (int axis = tensor.ndim; axis-- > 0;) {
    record.extents[axis] = tensor.shape[axis];
    record.strides[axis] = tensor.strides != nullptr ? tensor.strides[axis] : row_major_stride;
    row_major_stride *= tensor.shape[axis];
  }
  if (is_complex) record.split_complex();
  return record;
}

/// PyTorch conjugates and negates by setting a flag, which DLPack does not carry.
inline void refuse_lazy(nb::handle object, const ArrayName& name) {
  if (!nb::hasattr(object, "is_neg")) return;
  if (nb::bool_(object.attr("is_conj")()) || nb::bool_(object.attr("is_neg")())) {
    name.refuse(
        "is a lazily conjugated or negated tensor, whose memory holds other numbers, "
        "expected one from resolve_conj().resolve_neg()");
  }
}

/// These libraries export their arrays as writable, and count on them never changing.
inline bool is_immutable(nb::handle object) {
  const nb::str type = nb::type_name(object.type());
  const std::string_view name = type.c_str();
  return name.starts_with("jax.") || name.starts_with("jaxlib.") || name.starts_with("tensorflow.");
}

/// NumPy exports no stride for an axis of length 1, but that tells the order of a thin block's
/// axes.
inline void take_thin_strides(nb::handle object, ViewRecord& record) {
  const int axes = record.rank - (record.is_complex ? 1 : 0);
  if (axes < 2 || std::count(record.extents.begin(), record.extents.begin() + axes, 1) == 0) return;
  if (!nb::hasattr(object, "__array_interface__") || !nb::hasattr(object, "strides")) return;
  const nb::object strides = object.attr("strides");
  for (int axis = 0; axis < axes; ++axis) {
    if (record.extents[axis] == 1)
      record.strides[axis] = nb::cast<std::int64_t>(strides[axis]) / size_of(record.type);
  }
}

template <class Array>
AnyView view_that_keeps(nb::handle object, const Array& array, const ArrayName& name) {
  refuse_lazy(object, name);
  nb::dlpack::dltensor tensor;
  tensor.data = const_cast<void*>(array.data());
  tensor.device = {.device_type = array.device_type(), .device_id = array.device_id()};
  tensor.ndim = static_cast<std::int32_t>(array.ndim());
  tensor.dtype = array.dtype();
  tensor.shape = const_cast<std::int64_t*>(array.shape_ptr());
  tensor.strides = const_cast<std::int64_t*>(array.stride_ptr());
  ViewRecord record = record_from(tensor, name);
  take_thin_strides(object, record);
  record.writable = !Array::ReadOnly && !is_immutable(object);
  record.owner = std::make_shared<const Array>(array);
  return AnyView(std::move(record));
}

/// A View that keeps the array alive. None gives no View.
inline AnyView view_from(nb::handle object, const ArrayName& name) {
  if (object.is_none()) return {};
  if (nb::ndarray<> array; nb::try_cast(object, array, false))
    return view_that_keeps(object, array, name);
  if (nb::ndarray<nb::ro> array; nb::try_cast(object, array, false)) {
    return view_that_keeps(object, array, name);
  }
  name.refuse(std::string("is a ") + nb::inst_name(object).c_str() +
              " that exports no memory, expected a NumPy array or another DLPack tensor (detach "
              "one that requires a gradient)");
}

/// A View of a DLPack capsule's memory, which the caller keeps alive. The capsule stays unused.
inline AnyView view_borrowed_from(nb::handle capsule, const ArrayName& name) {
  // A DLManagedTensor starts with its DLTensor.
  const void* tensor = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
  if (tensor == nullptr) throw nb::python_error();
  return AnyView(record_from(*static_cast<const nb::dlpack::dltensor*>(tensor), name));
}

}  // namespace fusestep::detail
