// SPDX-License-Identifier: Apache-2.0
#pragma once

// At every step, fusestep.torch asks whether its dictionaries and tensors have changed. On a small
// model, asking in Python would take as long as the kernels.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <cstdint>
#include <vector>

namespace fusestep::detail {

/// Whether the containers still hold the very objects in `items`. That lists each dictionary's keys
/// and values in turn, or each list's elements, with None after each container. An Ellipsis in
/// `items` matches any object.
inline bool contents_are(const nanobind::tuple& containers, const nanobind::list& items) {
  Py_ssize_t next = 0;
  const auto matches = [&](PyObject* object) {
    if (next == NB_LIST_GET_SIZE(items.ptr())) return false;
    const PyObject* known = NB_LIST_GET_ITEM(items.ptr(), next++);
    return known == object || known == Py_Ellipsis;
  };
  for (const nanobind::handle container : containers) {
    if (PyDict_Check(container.ptr())) {
      PyObject* key = nullptr;
      PyObject* value = nullptr;
      for (Py_ssize_t place = 0; PyDict_Next(container.ptr(), &place, &key, &value) != 0;) {
        if (!matches(key) || !matches(value)) return false;
      }
    } else if (PyList_Check(container.ptr())) {
      for (Py_ssize_t place = 0; place < NB_LIST_GET_SIZE(container.ptr()); ++place) {
        if (!matches(NB_LIST_GET_ITEM(container.ptr(), place))) return false;
      }
    } else {
      return false;
    }
    if (!matches(Py_None)) return false;
  }
  return next == NB_LIST_GET_SIZE(items.ptr());
}

/// The start of DLPack's table of C functions, in major version 1.
struct DlpackExchange {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  std::array<const void*, 4> other_members;
  int (*describe)(PyObject* array, nanobind::dlpack::dltensor* description);
};

/// Each array's address, device, type, shape and strides. None if `array_type` has no such table,
/// or an object is neither None nor an array that it can describe.
inline nanobind::object placement_of(nanobind::type_object array_type,
                                     const nanobind::list& arrays) {
  static PyObject* const attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const nanobind::object capsule = nanobind::getattr(array_type, attribute, nanobind::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nanobind::none();
  const auto* exchange = static_cast<const DlpackExchange*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (exchange->major_version != 1 || exchange->describe == nullptr) return nanobind::none();

  std::vector<std::int64_t> words;
  words.reserve(8 * arrays.size());
  for (const nanobind::handle array : arrays) {
    nanobind::dlpack::dltensor tensor;
    if (!array.is_none() &&
        (PyObject_TypeCheck(array.ptr(), reinterpret_cast<PyTypeObject*>(array_type.ptr())) == 0 ||
         exchange->describe(array.ptr(), &tensor) != 0)) {
      PyErr_Clear();
      return nanobind::none();
    }
    words.push_back(reinterpret_cast<std::intptr_t>(tensor.data) +
                    static_cast<std::int64_t>(tensor.byte_offset));
    words.push_back(std::int64_t{tensor.device.device_type} << 32 | (tensor.device.device_id + 1));
    words.push_back(std::int64_t{tensor.ndim} << 16 | tensor.dtype.code << 8 | tensor.dtype.bits);
    for (int axis = 0; axis < tensor.ndim; ++axis) {
      words.push_back(tensor.shape[axis]);
      words.push_back(tensor.strides[axis]);
    }
  }
  return nanobind::bytes(words.data(), words.size() * sizeof(std::int64_t));
}

}  // namespace fusestep::detail
