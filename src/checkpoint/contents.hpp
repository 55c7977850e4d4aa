// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "checkpoint/paths.hpp"
#include "checkpoint/scalars.hpp"
#include "hdf5/bytes/slice.hpp"
#include "hdf5/catalog.hpp"
#include "state/state_access.hpp"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace fusestep::detail {

/// What a file is to hold, and this rank's share of it. All ranks add the same arrays in the same
/// order, but only rank 0 keeps their names.
class Contents {
 public:
  explicit Contents(bool is_root) : is_root_(is_root) {}

  hdf5::Catalog catalog{{"", {}}};
  std::vector<hdf5::Slice> slices;

  void add_group(const std::string& path, hdf5::Attributes attributes = {});
  /// Adds an array, and this rank's `share` of it unless that is empty. Sets `share.array`.
  void add_array(const std::string& path, const hdf5::ArrayType& type, hdf5::Slice share,
                 hdf5::Attributes attributes = {});

  void add_optimizer(const hdf5::OptimizerPaths& paths, const OptimizerState& state,
                     const Scalars& scalars, bool allows_non_finite);
  /// Adds only the weights, in the type of their arithmetic.
  void add_weights(const hdf5::OptimizerPaths& paths, const OptimizerState& state);

 private:
  bool is_root_;
  std::size_t arrays_ = 0;
};

}  // namespace fusestep::detail
