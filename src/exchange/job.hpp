// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "formats/strides.hpp"

#include <fusestep/data_type.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace fusestep::detail {

/// One of a tensor's arrays in device memory.
struct Address {
  void* data = nullptr;              ///< null reads as zeros
  std::int64_t first = 0;            ///< the element that is there
  const Strides* strides = nullptr;  ///< null for a dense array

  bool operator==(const Address&) const = default;
};

/// How a rank's gradients enter the sum over ranks.
struct Contribution {
  double factor = 1;
  std::shared_ptr<const std::vector<double>> factors{};  ///< by rank, if they differ
  bool onto_earlier_sum = false;
};

/// One bucket's way between the ranks. Its arrays are in the order of the bucket's members.
struct Job {
  enum class Kind : std::uint8_t {
    reduce,    ///< leaves the sum over all ranks of `arrays` in the owners' `sums`
    gather,    ///< gives every rank the owners' `arrays`
    broadcast  ///< gives every rank those of rank 0
  };

  Kind kind;
  std::size_t bucket;
  DataType type;
  std::vector<Address> arrays{};
  std::vector<Address> sums{};
  Contribution contribution{};
  /// If there are addends, `arrays` are accumulation windows, and are reduced as if the addends had
  /// been added to them.
  std::vector<Address> addends{};
  DataType addend_type{};
  Mark after{};  ///< the work that comes before the job, if that is on another stream
};

}  // namespace fusestep::detail
