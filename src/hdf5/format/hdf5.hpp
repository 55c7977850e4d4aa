// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/catalog.hpp"

#include <hdf5.h>

#include <array>
#include <string>
#include <string_view>
#include <utility>

// What the reader and the writer share of HDF5's C interface.

namespace fusestep::detail::hdf5 {

inline constexpr std::string_view set_up = "set up HDF5";

/// Throws "cannot <action>", with the innermost cause on HDF5's error stack: as a SystemFault if
/// memory was lacking.
[[noreturn]] void fail(std::string_view action);

template <class Status>
Status check(Status status, std::string_view action) {
  if (status < 0) fail(action);
  return status;
}

/// Stops HDF5 from printing its errors for a scope.
class Silence {
 public:
  Silence();
  Silence(const Silence&) = delete;
  Silence& operator=(const Silence&) = delete;
  ~Silence();

 private:
  H5E_auto2_t printer_ = nullptr;
  void* printer_data_ = nullptr;
  bool changed_ = false;
};

/// Owns an identifier of any kind.
class Handle {
 public:
  Handle() = default;
  Handle(hid_t id, std::string_view action) : id_(check(id, action)) {}
  Handle(Handle&& other) noexcept : id_(std::exchange(other.id_, H5I_INVALID_HID)) {}
  Handle& operator=(Handle&& other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }
  ~Handle() {
    if (id_ >= 0) H5Idec_ref(id_);
  }

  /// Closes it now and throws on failure, which the destructor would ignore.
  void close(std::string_view action) {
    check(H5Idec_ref(std::exchange(id_, H5I_INVALID_HID)), action);
  }
  hid_t operator*() const { return id_; }

 private:
  hid_t id_ = H5I_INVALID_HID;
};

/// HDF5's types for ours. They serve for memory too, so HDF5 converts nothing.
class Types {
 public:
  Types();
  hid_t operator[](DataType element) const { return *types_[static_cast<std::size_t>(element)]; }
  /// A complex type: a compound of the fields "r" and "i", as h5py writes it.
  [[nodiscard]] Handle complex_of(DataType element) const;
  /// Our type for an HDF5 type, with an empty shape. Returns nothing if we have no such type.
  [[nodiscard]] std::optional<ArrayType> array_of(hid_t type) const;

 private:
  std::array<Handle, element_types> types_;
};

Handle make_space(const Shape& shape);

/// HDF5's cache of metadata counts bytes in the file. In memory an object's header takes some
/// twenty times as many, so a larger cache is slower.
inline constexpr std::size_t usual_cache_bytes = std::size_t{1} << 20;
H5AC_cache_config_t cache_of(std::size_t bytes);

}  // namespace fusestep::detail::hdf5
