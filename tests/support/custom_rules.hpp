// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/rules.hpp>

// Rules as a program would declare them. Their kernels are compiled once, in custom_rules.cpp.

namespace fusestep::test {

/// The example's rule. With an `alpha` of 0 it is AdamW.
Rule ademamix(const Adam& adam, double beta3, double alpha);
/// The other example's rule, which here factors every matrix that has so many rows and columns.
Rule adafactor(std::int64_t least_side = 0);
/// Keeps eight arrays: the last seven gradients, "past1" to "past7", and "start", the first weight.
/// The weight becomes `start` minus `lr` times the gradient of seven steps ago.
Rule delayed_descent(double lr);
/// Keeps no state.
Rule plain_descent(double lr);

}  // namespace fusestep::test
