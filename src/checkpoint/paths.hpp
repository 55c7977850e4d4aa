// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/catalog.hpp"

#include <string>
#include <string_view>
#include <utility>

// Where things lie in a file.

namespace fusestep::detail::hdf5 {

/// The kind of array that every tensor has. Its dataset carries the tensor's attributes.
inline constexpr const char* weight_kind = "weight";

/// On an optimizer's settings and on each group: see changed_settings.hpp.
inline constexpr const char* given_attribute = "fusestep.given";

struct OptimizerPaths {
  explicit OptimizerPaths(std::string_view name) : root(child_path(optimizers_path, name)) {}

  [[nodiscard]] std::string settings() const { return root + "/settings"; }
  [[nodiscard]] std::string groups() const { return root + "/groups"; }
  [[nodiscard]] std::string group(std::string_view name) const {
    return child_path(groups(), name);
  }
  [[nodiscard]] std::string search() const { return root + "/search"; }
  [[nodiscard]] std::string kinds() const { return root + "/tensors"; }
  [[nodiscard]] std::string kind(std::string_view name) const { return child_path(kinds(), name); }
  [[nodiscard]] std::string array(std::string_view kind_name, std::string_view tensor) const {
    return child_path(kind(kind_name), tensor);
  }

  std::string root;
};

}  // namespace fusestep::detail::hdf5
