// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "support/numbers.hpp"

#include <functional>
#include <iosfwd>
#include <map>
#include <string>
#include <vector>

namespace fusestep::test {

/// The result of a comparison, for CHECK: true, or false with the first difference.
struct [[nodiscard]] Verdict {
  std::string difference{};

  explicit operator bool() const { return difference.empty(); }
  /// Keeps the first difference, with `where` in front.
  void require(const Verdict& part, const std::string& where);
};

std::ostream& operator<<(std::ostream& stream, const Verdict& verdict);

/// Named arrays: all that can be seen of an optimizer.
using Readout = std::map<std::string, Values>;

/// Each element within its own distance. Infinities must be equal; a NaN matches a NaN.
Verdict within(const Values& actual, const Values& expected, const Values& distances);
/// Each element within `tolerance` times its expected size.
Verdict near(const Values& actual, const Values& expected, double tolerance = 1e-5);
/// Each element within `tolerance` times the largest expected size in its array.
Verdict near(const Readout& actual, const Readout& expected, double tolerance);
/// Compares bit for bit, so 0 differs from -0, except that any NaN matches any other.
Verdict same_bits(const Values& actual, const Values& expected);
Verdict same_bits(const Readout& actual, const Readout& expected);

/// The text of the fusestep::Error that `action` throws; empty if it throws none.
std::string error_of(const std::function<void()>& action);
Verdict mentions(const std::string& error, const std::vector<std::string>& words);
/// `action` throws a fusestep::Error whose text holds all of `words`.
Verdict refused(const std::function<void()>& action, const std::vector<std::string>& words);

}  // namespace fusestep::test
