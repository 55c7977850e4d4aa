// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/bytes/slice.hpp"
#include "hdf5/files/writer.hpp"

#include <cstddef>
#include <cstdlib>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace fusestep::detail {

/// Runs one Writer at a time on a second thread, from a copy of its slices.
class BackgroundWriter {
 public:
  BackgroundWriter() = default;
  BackgroundWriter(const BackgroundWriter&) = delete;
  BackgroundWriter& operator=(const BackgroundWriter&) = delete;
  ~BackgroundWriter();

  /// Call `wait` first. Returns an empty text, or why the file was written at once. Collective.
  std::string start(hdf5::Writer writer, std::vector<hdf5::Slice> slices);
  /// Raises the latest save's error, once.
  void wait();

 private:
  struct Free {
    void operator()(std::byte* memory) const { std::free(memory); }
  };

  void reserve(std::int64_t bytes);
  void copy(const hdf5::Writer& writer, std::vector<hdf5::Slice>& slices);
  /// Waits, and reports a failure that `wait` has not raised.
  void finish() noexcept;

  std::unique_ptr<std::byte, Free> copy_;
  std::int64_t capacity_ = 0;
  std::optional<hdf5::Writer> writer_;
  std::vector<hdf5::Slice> slices_;
  std::future<void> done_;
  std::shared_ptr<void> ends_before_mpi_;
  std::shared_ptr<void> ends_before_exit_;
};

}  // namespace fusestep::detail
