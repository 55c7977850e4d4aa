// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <variant>

namespace fusestep::detail {

/// What a caller's Value holds, for an error's message.
inline std::string kind_text(const std::variant<std::int64_t, double, std::string>& value) {
  return std::array{"an integer", "a real number", "a string"}.at(value.index());
}

}  // namespace fusestep::detail
