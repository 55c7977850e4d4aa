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

/// The weights that go with these masters.
Values weights_of(Values masters, Type type, Master master) {
  // Remainders round ties away from zero.
  const double nudge = master == Master::remainder && type == Type::bf16 ? 1 + 0x1p-40 : 1;
  for (double& value : masters) value = round_to(type, value * nudge);
  return masters;
}

}  // namespace

Verdict Twin::step_both(const Gradients& gradients, const Call& call) {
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
  reference.step(gradients, call);

  Verdict verdict = compare();
  for (const auto& [name, values] : gradients) {
    verdict.require(same_bits(tensors.at(name).gradient.read(), values), name + " gradient");
  }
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
    // Looser, as the update of a tensor of one element can be the difference of near equals.
    verdict.require(near({found->weight_norm, found->update_norm, found->ratio},
                         {wanted.weight_norm, wanted.update_norm, wanted.ratio}, 1e-4),
                    wanted.tensor + " norms and trust ratio");
  }
  return verdict;
}

Verdict Twin::compare_tensor(ReferenceTensor& expected) {
  const std::string& name = expected.spec.name;
  const Type type = expected.spec.type;
  const Master master = reference.group(expected.group).options.master;
  const bool masterless =
      bytes_of(type) == 2 && (master == Master::none || master == Master::stochastic_rounding);
  Verdict verdict;
  if (optimizer.step_count(name) != expected.steps) verdict = {"wrong step count"};
  if (!tensors.at(name).weight.guards_intact()) verdict = {"a write beside the weights"};

  for (auto& [kind, wanted] : expected.state) {
    double& largest = largest_[name + " " + name_of(kind)];
    for (const double value : wanted) largest = std::max(largest, std::abs(value));
    Values distances(wanted.size(),
                     largest * (type == Type::fp64 ? fp64_tolerance : fp32_tolerance));
    const Values found = state(name, kind);
    if (kind == State::master) {
      const double rounding = master == Master::none ? 0.5 : 1;
      for (std::size_t i = 0; i < wanted.size(); ++i) {
        distances[i] += expected.doubt[i] + (masterless ? rounding * spacing(type, wanted[i]) : 0);
      }
      verdict.require(same_bits(weights(name), weights_of(found, type, master)), "weights");
    }
    verdict.require(within(found, wanted, distances), name_of(kind));
    if (kind == State::master && masterless) wanted = found;
  }
  return verdict;
}

}  // namespace fusestep::test
