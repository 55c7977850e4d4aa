// SPDX-License-Identifier: Apache-2.0
#include "formats/binned_sum.hpp"
#include "support/verdict.hpp"

#include <catch2/catch_test_macros.hpp>

#include <algorithm>
#include <cmath>

namespace fusestep::test {
namespace {

double binned_sum(const Values& terms) {
  detail::BinnedSum sum;
  for (const double term : terms) sum += detail::BinnedSum(term);
  return sum.value();
}

TEST_CASE("A binned sum of either sign is exact, in any order", "[formats]") {
  Random random(1);
  for (int trial = 0; trial < 200; ++trial) {
    // Terms of up to 60 bits that cancel in pairs, and small ones that an integer can add.
    const int scale = static_cast<int>(random.below(1800)) - 900;
    Values terms;
    std::int64_t rest = 0;
    for (int pair = 0; pair < 20; ++pair) {
      const double large = std::round(random.uniform(-1, 1) * 0x1p60);
      const auto small = static_cast<std::int64_t>(random.uniform(-1e9, 1e9));
      rest += small;
      for (const double term : {large, static_cast<double>(small), -large}) {
        terms.insert(terms.begin() + static_cast<long>(random.below(terms.size() + 1)),
                     std::ldexp(term, scale));
      }
    }
    const double expected = std::ldexp(static_cast<double>(rest), scale);
    CHECK(binned_sum(terms) == expected);
    std::ranges::reverse(terms);
    CHECK(binned_sum(terms) == expected);
  }
}

TEST_CASE("A binned sum treats infinities as IEEE addition does", "[formats]") {
  CHECK(binned_sum({1, -infinity, 3, -infinity}) == -infinity);
  CHECK(binned_sum({-1, infinity}) == infinity);
  CHECK(std::isnan(binned_sum({infinity, 1, -infinity})));
  CHECK(std::isnan(binned_sum({-infinity, not_a_number})));
}

}  // namespace
}  // namespace fusestep::test
