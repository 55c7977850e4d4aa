// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"
#include "hdf5/catalog.hpp"
#include "hdf5/slice.hpp"
#include "plan/range.hpp"

#include <hdf5.h>

#include <array>
#include <string>
#include <string_view>
#include <utility>

// What the reader and the writer share of HDF5's C interface.

namespace fusestep::detail::hdf5 {

inline constexpr std::string_view set_up = "set up HDF5";

/// Throws "cannot <action>", with the innermost cause on HDF5's error stack: as a SystemFault if it
/// is one.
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

  /// For when a failure matters.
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
  /// With the fields "r" and "i", as h5py has it, or with those of them that are in `parts`.
  [[nodiscard]] Handle complex_of(DataType element, Range parts = {0, 2}) const;
  /// Without its shape. Throws for a type that is none of ours.
  [[nodiscard]] ArrayType array_of(hid_t type) const;

 private:
  std::array<Handle, element_types> types_;
};

Handle make_space(const Shape& shape);

/// Properties for opening any file: no locks and a bounded cache.
Handle file_access();

/// Open MPI 5.0 overflows a buffer of 256 bytes with a long path, and ROMIO takes what stands
/// before a colon for the name of a file system.
inline bool uses_mpi_io(const Channel& ranks, const std::string& path) {
  return ranks.size() > 1 && ranks.is_mpi() && path.size() <= 230 &&
         path.find(':') == std::string::npos;
}

/// An existing file that all ranks open together: through MPI-IO if there are several and the path
/// suits it. Opening and closing are collective; all else is independent, so one rank's failure
/// cannot block another.
class SharedFile {
 public:
  SharedFile(const std::string& path, unsigned flags, const Channel& ranks);

  [[nodiscard]] hid_t id() const { return *file_; }
  [[nodiscard]] const Types& types() const { return types_; }
  /// Opens a dataset without following a link into another file.
  [[nodiscard]] Handle open(const std::string& path) const;
  void read(hid_t dataset, const ArrayType& array, const Box& box, std::byte* elements) const;
  void write(hid_t dataset, const ArrayType& array, const Box& box,
             const std::byte* elements) const;
  void close() { file_.close("close the file"); }

 private:
  Types types_;
  Handle dataset_access_;
  Handle file_;
};

}  // namespace fusestep::detail::hdf5
