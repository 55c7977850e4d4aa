// SPDX-License-Identifier: Apache-2.0
#include "support/verdict.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <cmath>
#include <ostream>
#include <sstream>

namespace fusestep::test {
namespace {

Verdict compare(const Values& actual, const Values& expected,
                const std::function<bool(std::size_t)>& agrees) {
  if (actual.size() != expected.size()) {
    return {std::to_string(actual.size()) + " elements, expected " +
            std::to_string(expected.size())};
  }
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (agrees(i) || (std::isnan(actual[i]) && std::isnan(expected[i]))) continue;
    std::ostringstream text;
    text.precision(17);
    text << "element " << i << " of " << actual.size() << " is " << actual[i] << ", expected "
         << expected[i];
    return {text.str()};
  }
  return {};
}

Verdict compare(const Readout& actual, const Readout& expected,
                const std::function<Verdict(const Values&, const Values&)>& compare_arrays) {
  if (actual.size() != expected.size()) return {"the readouts differ in their number of arrays"};
  Verdict verdict;
  for (const auto& [name, values] : expected) {
    verdict.require(compare_arrays(actual.at(name), values), name);
  }
  return verdict;
}

}  // namespace

void Verdict::require(const Verdict& part, const std::string& where) {
  if (*this && !part) difference = where + ": " + part.difference;
}

std::ostream& operator<<(std::ostream& stream, const Verdict& verdict) {
  return stream << (verdict ? "as expected" : verdict.difference);
}

Verdict within(const Values& actual, const Values& expected, const Values& distances) {
  return compare(actual, expected, [&](std::size_t i) {
    return std::isfinite(expected[i]) ? std::abs(actual[i] - expected[i]) <= distances[i]
                                      : actual[i] == expected[i];
  });
}

Verdict near(const Values& actual, const Values& expected, double tolerance) {
  Values distances = expected;
  for (double& distance : distances) distance = tolerance * std::abs(distance);
  return within(actual, expected, distances);
}

Verdict near(const Readout& actual, const Readout& expected, double tolerance) {
  return compare(actual, expected, [&](const Values& found, const Values& wanted) {
    double largest = 0;
    for (const double value : wanted) largest = std::max(largest, std::abs(value));
    return within(found, wanted, Values(wanted.size(), tolerance * largest));
  });
}

Verdict same_bits(const Values& actual, const Values& expected) {
  return compare(actual, expected, [&](std::size_t i) {
    return actual[i] == expected[i] && std::signbit(actual[i]) == std::signbit(expected[i]);
  });
}

Verdict same_bits(const Readout& actual, const Readout& expected) {
  return compare(actual, expected, [](const Values& found, const Values& wanted) {
    return same_bits(found, wanted);
  });
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

Verdict mentions(const std::string& error, const std::vector<std::string>& words) {
  if (error.empty()) return {"nothing was refused"};
  const auto missing = std::ranges::find_if(
      words, [&](const std::string& word) { return error.find(word) == std::string::npos; });
  if (missing == words.end()) return {};
  return {"\"" + error + "\" does not mention \"" + *missing + "\""};
}

Verdict refused(const std::function<void()>& action, const std::vector<std::string>& words) {
  return mentions(error_of(action), words);
}

}  // namespace fusestep::test
