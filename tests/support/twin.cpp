// SPDX-License-Identifier: Apache-2.0
#include "support/twin.hpp"

#include <algorithm>
#include <cmath>

namespace fusestep::test {
namespace {

constexpr double fp32_tolerance = 1e-5;
constexpr double fp64_tolerance = 1e-12;

Values counts_of(const Report& report) {
  return {static_cast<double>(report.outcome), static_cast<double>(report.applied),
          static_cast<double>(report.steps), static_cast<double>(report.skips),
          static_cast<double>(report.window_calls)};
}

/// Whether `tensor` can be compared at fp64 precision. With clipping, all tensors must be fp64, as
/// every update then depends on their joint norm.
bool is_all_double(const Reference& reference, const ReferenceTensor& tensor) {
  const auto is_double = [](const ReferenceTensor& each) { return each.spec.type == Type::fp64; };
  return reference.options.clip_norm ? std::ranges::all_of(reference.tensors, is_double)
                                     : is_double(tensor);
}

/// The weights that go with these masters.
Values weights_of(Values masters, Type type, Master master) {
  // Remainders round ties away from zero.
  const double nudge = master == Master::remainder && type == Type::bf16 ? 1 + 0x1p-40 : 1;
  for (double& value : masters) value = round_to(type, value * nudge);
  return masters;
}

bool is_coded(Reference& reference, const ReferenceTensor& tensor) {
  return reference.group(tensor.group).options.moments == Moments::int8 &&
         tensor.spec.type != Type::fp64 && tensor.spec.weights.size() >= 4096;
}

bool has_bf16_moments(Reference& reference, const ReferenceTensor& tensor) {
  return reference.group(tensor.group).options.moments == Moments::bfloat16 &&
         tensor.spec.type != Type::fp64;
}

/// A bound on the gap between 8-bit codes at `moment[index]`. A code has three bits of mantissa,
/// and its range ends at 2^-14 (unsigned: 2^-30) of the largest value in its group of 16.
double code_spacing(const Values& moment, std::size_t index, bool is_signed) {
  double largest = 0;
  for (std::size_t i = index / 16 * 16; i < std::min(moment.size(), index / 16 * 16 + 16); ++i) {
    largest = std::max(largest, std::abs(moment[i]));
  }
  return std::abs(moment[index]) / 8 + std::ldexp(largest, is_signed ? -14 : -30);
}

}  // namespace

void Twin::step_reference(const Gradients& gradients, const Call& call) {
  for (ReferenceTensor& tensor : reference.tensors) {
    const bool is_lamb = reference.group(tensor.group).rule.name() == Lamb::rule_name;
    if (!is_lamb || !(is_coded(reference, tensor) || has_bf16_moments(reference, tensor))) continue;
    tensor.rounded_moments = {first_moment(tensor.spec.name),
                              state(tensor.spec.name, State::second_moment)};
  }
  reference.step(gradients, call);
}

void Twin::succeed(const Twin& former) {
  reference = former.reference;
  // A checkpoint does not hold the latest step's report.
  reference.report = {.steps = reference.report.steps,
                      .skips = reference.report.skips,
                      .window_calls = reference.report.window_calls,
                      .loss_scale = reference.report.loss_scale};
  for (ReferenceTensor& tensor : reference.tensors) tensor.trust_ratio.reset();
  largest_ = former.largest_;
}

void Twin::step_library(const Gradients& gradients, const Call& call) {
  StepOptions options{.gradient_multiplier = call.gradient_multiplier,
                      .last_in_window = call.last_in_window};
  if (call.loss_scale) options.loss_scale = Array(Type::fp64, {*call.loss_scale}).view();
  if (call.overflow) options.overflow = device_flag(1);
  load(gradients);
  if (call.gradient_norm || call.veto) {
    optimizer.measure(options);
    optimizer.apply({.gradient_norm = call.gradient_norm, .veto = call.veto});
  } else {
    optimizer.step(options);
  }
}

Verdict Twin::step_both(const Gradients& gradients, const Call& call) {
  step_library(gradients, call);
  step_reference(gradients, call);
  Verdict verdict = compare();
  verdict.require(gradients_are(gradients), "gradients");
  return verdict;
}

Verdict Twin::compare() {
  Verdict verdict = compare_report();
  for (ReferenceTensor& expected : reference.tensors) {
    verdict.require(compare_tensor(expected), expected.spec.name);
  }
  return verdict;
}

Verdict Twin::compare_report() const {
  const Report actual = optimizer.report();
  const Report& expected = reference.report;
  Verdict verdict;
  verdict.require(same_bits(counts_of(actual), counts_of(expected)),
                  "outcome, applied, steps, skips, window calls");
  verdict.require(same_bits({actual.loss_scale}, Values{expected.loss_scale}), "loss scale");
  if (actual.non_finite_tensor != expected.non_finite_tensor) {
    verdict.require({actual.non_finite_tensor.value_or("none") + ", expected " +
                     expected.non_finite_tensor.value_or("none")},
                    "non-finite tensor");
  }
  if (std::isfinite(expected.gradient_norm) || std::isfinite(actual.gradient_norm)) {
    verdict.require(near({actual.gradient_norm}, {expected.gradient_norm}), "gradient norm");
  }
  for (const ReferenceTensor& tensor : reference.tensors) {
    if (!tensor.trust_ratio) continue;
    const TrustRatio& wanted = *tensor.trust_ratio;
    const auto found = std::ranges::find(actual.trust_ratios, wanted.tensor, &TrustRatio::tensor);
    if (found == actual.trust_ratios.end()) return {"no trust ratio for " + wanted.tensor};
    // An update's elements are sums of terms near 1. The terms may cancel while their rounding
    // errors remain, so the tolerance has an absolute part.
    const double rounding = 2e-7 * std::sqrt(static_cast<double>(tensor.spec.weights.size()));
    const double relative = wanted.update_norm == 0 ? 0 : rounding / wanted.update_norm;
    verdict.require(near({found->weight_norm}, {wanted.weight_norm}), wanted.tensor + " norm");
    verdict.require(near(Values{found->update_norm, found->ratio},
                         {wanted.update_norm, wanted.ratio}, fp32_tolerance + relative),
                    wanted.tensor + " update norm and trust ratio");
  }
  return verdict;
}

Verdict Twin::compare_tensor(ReferenceTensor& expected) {
  const std::string& name = expected.spec.name;
  const Type type = expected.spec.type;
  const Master master = reference.group(expected.group).options.master;
  const bool masterless =
      bytes_of(type) == 2 && (master == Master::none || master == Master::stochastic_rounding);
  const double tolerance = is_all_double(reference, expected) ? fp64_tolerance : fp32_tolerance;
  Verdict verdict;
  if (optimizer.step_count(name) != expected.steps) verdict.difference = "wrong step count";
  if (!tensors.at(name).weight.guards_intact()) verdict.difference = "a write beside the weights";

  for (auto& [kind, wanted] : expected.state) {
    double& largest = largest_[name + " " + name_of(kind)];
    for (const double value : wanted) largest = std::max(largest, std::abs(value));
    Values distances(wanted.size(), largest * tolerance);
    const Values found = state(name, kind);
    const bool follows_weight = kind == State::master || kind == State::average;
    if (follows_weight) {
      const Values& weight = expected.state.at(State::master);
      const double rounding = master == Master::none ? 0.5 : 1;
      for (std::size_t i = 0; i < wanted.size(); ++i) {
        distances[i] += expected.doubt[i] + (masterless ? rounding * spacing(type, weight[i]) : 0);
      }
    }
    if (kind == State::master) {
      verdict.require(same_bits(weights(name), weights_of(found, type, master)), "weights");
    }
    const bool coded = !follows_weight && is_coded(reference, expected);
    for (std::size_t i = 0; coded && i < wanted.size(); ++i) {
      distances[i] += code_spacing(wanted, i, kind == State::first_moment);
    }
    const bool is_bf16 = !follows_weight && has_bf16_moments(reference, expected);
    for (std::size_t i = 0; is_bf16 && i < wanted.size(); ++i) {
      distances[i] += spacing(Type::bf16, wanted[i]);
    }
    if (is_bf16) verdict.require(same_bits(found, round_to(Type::bf16, found)), "bf16 moments");
    verdict.require(within(found, wanted, distances), name_of(kind));
    if (coded || is_bf16 || (follows_weight && masterless)) wanted = found;
  }
  return verdict;
}

}  // namespace fusestep::test
