// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/format/hdf5.hpp"
#include "hdf5/format/memory_driver.hpp"
#include "plan/range.hpp"

#include <cstddef>
#include <cstdint>
#include <exception>
#include <string>

namespace fusestep::detail::hdf5 {

/// An existing file as HDF5 reads it, on one rank.
class SourceFile {
 public:
  explicit SourceFile(InputFile& input);

  /// Runs `work`, which uses this file, and classifies its failures. An error from HDF5 becomes
  /// Damaged, unless a failure of the machine caused it. SystemFault and Unreadable pass unchanged.
  template <class Work>
  auto blaming_file(const Work& work) try {
    image_.fault = nullptr;
    return work();
  } catch (const Error&) {
    rethrow_as_found();
  }

  [[nodiscard]] hid_t id() const { return *file_; }
  [[nodiscard]] std::int64_t size() const { return image_.end(); }
  [[nodiscard]] const Types& types() const { return types_; }
  /// These elements of a dataset, in row-major order. The dataset stays open for the next call.
  void read(const std::string& path, const ArrayType& array, Range elements, std::byte* target);

 private:
  [[noreturn]] void rethrow_as_found() const;

  Silence silence_;
  SparseImage image_;
  MemoryDriver driver_{image_};
  Types types_;
  Handle file_;
  std::string dataset_path_;
  Handle dataset_;
};

/// The file is in a form that we do not read, which does not prove it damaged.
class Unreadable : public Error {
 public:
  using Error::Error;
};

}  // namespace fusestep::detail::hdf5
