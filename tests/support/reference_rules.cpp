// SPDX-License-Identifier: Apache-2.0
#include "support/reference.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <stdexcept>

namespace fusestep::test {
namespace {

/// Updates the moments and returns Adam's direction.
Values adam_direction(const Adam& adam, const Values& g, ReferenceTensor& tensor) {
  const auto t = static_cast<double>(tensor.steps);
  const double c1 = adam.bias_correction ? 1 - std::pow(adam.beta1, t) : 1;
  const double c2 = adam.bias_correction ? 1 - std::pow(adam.beta2, t) : 1;
  Values& m = tensor.state.at(State::first_moment);
  Values& v = tensor.state.at(State::second_moment);
  Values& w = adam.amsgrad ? tensor.state.at(State::max_second_moment) : v;
  Values a(g.size());
  for (std::size_t i = 0; i < g.size(); ++i) {
    m[i] = adam.beta1 * m[i] + (1 - adam.beta1) * g[i];
    v[i] = adam.beta2 * v[i] + (1 - adam.beta2) * g[i] * g[i];
    w[i] = std::max(w[i], v[i]);
    const auto& [first, second] = tensor.rounded_moments;
    a[i] = (first.empty() ? m : first)[i] / c1 /
           (std::sqrt((second.empty() ? w : second)[i] / c2) + adam.eps);
  }
  return a;
}

void apply(const Adam& adam, Values g, ReferenceTensor& tensor) {
  Values& p = tensor.state.at(State::master);
  const double l2 = adam.decoupled_decay ? 0 : adam.weight_decay;
  const double decay = adam.decoupled_decay ? adam.weight_decay : 0;
  for (std::size_t i = 0; i < p.size(); ++i) g[i] += l2 * p[i];
  const Values a = adam_direction(adam, g, tensor);
  for (std::size_t i = 0; i < p.size(); ++i) p[i] -= adam.lr * (a[i] + decay * p[i]);
}

void apply(const Lion& lion, const Values& g, ReferenceTensor& tensor) {
  Values& p = tensor.state.at(State::master);
  Values& m = tensor.state.at(State::first_moment);
  for (std::size_t i = 0; i < p.size(); ++i) {
    const double c = lion.beta1 * m[i] + (1 - lion.beta1) * g[i];
    const double sign = c == 0 ? 0 : c / std::abs(c);
    if (std::abs(c) < 1e-5 * std::abs(m[i])) tensor.doubt[i] += 2 * lion.lr;
    p[i] = p[i] * (1 - lion.lr * lion.weight_decay) - lion.lr * sign;
    m[i] = lion.beta2 * m[i] + (1 - lion.beta2) * g[i];
  }
}

void apply(const Lamb& lamb, const Values& g, ReferenceTensor& tensor) {
  Values& p = tensor.state.at(State::master);
  Values u = adam_direction({.beta1 = lamb.beta1,
                             .beta2 = lamb.beta2,
                             .eps = lamb.eps,
                             .bias_correction = lamb.bias_correction},
                            g, tensor);
  for (std::size_t i = 0; i < p.size(); ++i) u[i] += lamb.weight_decay * p[i];
  TrustRatio trust{.tensor = tensor.spec.name,
                   .weight_norm = norm_of(lamb.norm_of_master ? p : round_to(tensor.spec.type, p)),
                   .update_norm = norm_of(u)};
  if (tensor.spec.options.use_trust_ratio && trust.weight_norm != 0 && trust.update_norm != 0) {
    trust.ratio = trust.weight_norm / trust.update_norm;
  }
  for (std::size_t i = 0; i < p.size(); ++i) p[i] -= lamb.lr * trust.ratio * u[i];
  tensor.trust_ratio = trust;
}

void apply(const Sgd& sgd, const Values& gradient, ReferenceTensor& tensor) {
  Values& p = tensor.state.at(State::master);
  Values& m = tensor.state.at(State::first_moment);
  for (std::size_t i = 0; i < p.size(); ++i) {
    const double g = gradient[i] + sgd.weight_decay * p[i];
    const bool starts = tensor.steps == 1 || sgd.momentum == 0;
    m[i] = starts ? g : sgd.momentum * m[i] + (1 - sgd.dampening) * g;
    p[i] -= sgd.lr * (sgd.nesterov ? g + sgd.momentum * m[i] : m[i]);
  }
}

/// X X^T Y, for row-major matrices of one shape.
Values gram_times(const Values& x, const Values& y, std::size_t rows) {
  const std::size_t columns = x.size() / rows;
  Values product(x.size());
  for (std::size_t i = 0; i < rows; ++i) {
    for (std::size_t k = 0; k < rows; ++k) {
      double gram = 0;
      for (std::size_t j = 0; j < columns; ++j) gram += x[i * columns + j] * x[k * columns + j];
      for (std::size_t j = 0; j < columns; ++j) {
        product[i * columns + j] += gram * y[k * columns + j];
      }
    }
  }
  return product;
}

double rate_factor(RateAdjustment adjustment, double rows, double columns) {
  if (adjustment == RateAdjustment::original) return std::sqrt(std::max(1.0, rows / columns));
  if (adjustment == RateAdjustment::spectral_unclamped) return std::sqrt(rows / columns);
  return adjustment == RateAdjustment::none ? 1 : 0.2 * std::sqrt(std::max(rows, columns));
}

void apply(const Muon& muon, const Values& g, ReferenceTensor& tensor) {
  Values& p = tensor.state.at(State::master);
  Values& m = tensor.state.at(State::first_moment);
  if (p.empty()) return;
  Values x(p.size());
  for (std::size_t i = 0; i < p.size(); ++i) {
    m[i] = std::lerp(g[i], m[i], muon.momentum);
    x[i] = muon.nesterov ? std::lerp(g[i], m[i], muon.momentum) : m[i];
  }
  const double norm = std::max(norm_of(x), muon.eps);
  for (double& value : x) value /= norm;

  const auto rows = static_cast<std::size_t>(tensor.spec.shape.at(0));
  for (std::int64_t step = 0; step < muon.ns_steps; ++step) {
    const Values third = gram_times(x, x, rows);
    const Values fifth = gram_times(x, third, rows);
    Values abc(3);
    if (step < std::ssize(muon.ns_schedule)) std::ranges::copy(muon.ns_schedule[step], abc.begin());
    if (abc == Values(3)) abc = {muon.ns_a, muon.ns_b, muon.ns_c};
    for (std::size_t i = 0; i < x.size(); ++i) {
      x[i] = abc[0] * x[i] + abc[1] * third[i] + abc[2] * fifth[i];
    }
  }
  const std::size_t columns = p.size() / rows;
  const double factor =
      rate_factor(muon.adjust_lr, static_cast<double>(rows), static_cast<double>(columns));
  for (std::size_t i = 0; i < p.size(); ++i) {
    p[i] = p[i] * (1 - muon.lr * muon.weight_decay) - muon.lr * factor * x[i];
  }
}

/// In the paper's three sequences, of which the library keeps two.
void apply(const ScheduleFree& rule, const Values& g, ReferenceTensor& tensor,
           const GroupOptions& bounds) {
  Values& y = tensor.state.at(State::master);
  Values& v = tensor.state.at(State::second_moment);
  if (tensor.z.empty()) tensor.z = y;
  const auto t = static_cast<double>(tensor.steps);
  const auto warmup = static_cast<double>(rule.warmup_steps);
  const double rate = t < warmup ? rule.lr * t / warmup : rule.lr;
  tensor.largest_rate = std::max(tensor.largest_rate, rate);
  const double weight = std::pow(t, rule.r) * std::pow(tensor.largest_rate, rule.weight_lr_power);
  tensor.weight_sum += weight;
  for (std::size_t i = 0; i < y.size(); ++i) {
    double& z = tensor.z[i];
    double x = (y[i] - (1 - rule.beta1) * z) / rule.beta1;
    v[i] = rule.beta2 * v[i] + (1 - rule.beta2) * g[i] * g[i];
    const double u = g[i] / (std::sqrt(v[i] / (1 - std::pow(rule.beta2, t))) + rule.eps);
    z = std::clamp(z - rate * (u + rule.weight_decay * y[i]), bounds.lower_bound,
                   bounds.upper_bound);
    if (tensor.weight_sum > 0) x = std::lerp(x, z, weight / tensor.weight_sum);
    y[i] = std::lerp(z, x, rule.beta1);
  }
}

template <class Settings>
bool apply_if(const GroupSpec& group, double lr_factor, const Values& gradient,
              ReferenceTensor& tensor) {
  const Rule& rule = group.rule;
  if (rule.name() != Settings::rule_name) return false;
  auto settings = rule.as<Settings>();
  settings.lr *= lr_factor;
  if (!tensor.spec.options.use_weight_decay) settings.weight_decay = 0;
  if constexpr (std::is_same_v<Settings, ScheduleFree>) {
    apply(settings, gradient, tensor, group.options);
  } else {
    apply(settings, gradient, tensor);
  }
  return true;
}

}  // namespace

void apply_rule(const GroupSpec& group, double lr_factor, const Values& gradient,
                ReferenceTensor& tensor) {
  for (const auto attempt : {apply_if<Adam>, apply_if<Lion>, apply_if<Lamb>, apply_if<Sgd>,
                             apply_if<Muon>, apply_if<ScheduleFree>}) {
    if (attempt(group, lr_factor, gradient, tensor)) return;
  }
  throw std::invalid_argument("the reference lacks the rule " + std::string(group.rule.name()));
}

double schedule_factor(const Schedule& schedule, std::int64_t steps) {
  const auto n = static_cast<double>(steps);
  const auto warmup = static_cast<double>(schedule.warmup_steps);
  if (n < warmup) return (n + 1) / warmup;
  if (schedule.decay == Decay::constant) return 1;
  const double start = warmup + static_cast<double>(schedule.stable_steps);
  const double x =
      std::clamp((n - start) / (static_cast<double>(schedule.total_steps) - start), 0.0, 1.0);
  double d = 1 - x;
  if (schedule.decay == Decay::cosine) d = (1 + std::cos(std::numbers::pi * x)) / 2;
  if (schedule.decay == Decay::polynomial) d = std::pow(1 - x, schedule.power);
  return schedule.final_factor + (1 - schedule.final_factor) * d;
}

double norm_of(const Values& values) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  return std::sqrt(squares);
}

}  // namespace fusestep::test
