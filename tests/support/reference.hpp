// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "support/problem.hpp"

#include <fusestep/report.hpp>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

// The optimizer written from its formulas: plain loops in double, sharing no code with the library.

namespace fusestep::test {

/// StepOptions and ApplyOptions, with numbers in place of Views.
struct Call {
  double gradient_multiplier = 1;
  bool last_in_window = false;
  std::optional<double> loss_scale{};
  bool overflow = false;
  std::optional<double> gradient_norm{};
  bool veto = false;
};

struct ReferenceTensor {
  TensorSpec spec;
  std::string group;
  /// The master is never rounded here.
  std::map<State, Values> state{};
  std::int64_t steps = 0;
  std::optional<Values> window_sum{};
  std::optional<TrustRatio> trust_ratio{};
  /// How far each weight may be off because Lion took the sign of a number too near zero to tell.
  Values doubt{};
  /// LAMB's new 8-bit or bf16 moments, as the library rounded them. If they are set, the direction
  /// is computed from them instead of the exact moments.
  std::pair<Values, Values> rounded_moments{};
  /// ScheduleFree's own.
  Values z{};
  double largest_rate = 0;
  double weight_sum = 0;
};

/// Updates a tensor once. The caller has already advanced its step count. The reference for a new
/// rule belongs in this function.
void apply_rule(const GroupSpec& group, double lr_factor, const Values& gradient,
                ReferenceTensor& tensor);

double schedule_factor(const Schedule& schedule, std::int64_t steps);
double norm_of(const Values& values);

/// The members are public, so that a test can mirror an Optimizer's setter by assigning to them.
struct Reference {
  explicit Reference(const Problem& problem);

  void add_group(const GroupSpec& spec);
  void step(const Gradients& gradients, const Call& call = {});
  void close_window(const Call& call = {});

  ReferenceTensor& tensor(const std::string& name);
  GroupSpec& group(const std::string& name) { return groups.at(name); }

  Options options;
  std::map<std::string, GroupSpec> groups;
  std::vector<ReferenceTensor> tensors;
  Report report;

 private:
  void update_loss_scale(bool overflow);
  void update(ReferenceTensor& tensor, double gradient_factor);

  bool window_overflow_ = false;
  std::int64_t clean_steps_ = 0;
  std::int64_t overflows_left_ = 0;
};

}  // namespace fusestep::test
