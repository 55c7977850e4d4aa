// SPDX-License-Identifier: Apache-2.0
#include "support/problem.hpp"

#include "support/custom_rules.hpp"

#include <fusestep/config.hpp>

#include <utility>

namespace fusestep::test {

const std::vector<Precision>& all_precisions() {
  static const std::vector<Precision> precisions{
      {"fp32", Type::fp32},
      {"fp64", Type::fp64},
      {"fp16_master", Type::fp16},
      {"fp16_master_g32", Type::fp16, true},
      {"fp16_plain", Type::fp16, false, Master::none},
      {"fp16_plain_g32", Type::fp16, true, Master::none},
      {"bf16_master", Type::bf16},
      {"bf16_master_g32", Type::bf16, true},
      {"bf16_remainder", Type::bf16, false, Master::remainder},
      {"bf16_remainder_g32", Type::bf16, true, Master::remainder},
      {"bf16_stochastic", Type::bf16, false, Master::stochastic_rounding},
      {"bf16_stochastic_g32", Type::bf16, true, Master::stochastic_rounding},
      {"bf16_plain", Type::bf16, false, Master::none},
      {"bf16_plain_g32", Type::bf16, true, Master::none}};
  return precisions;
}

const std::vector<Rule>& all_rules() {
  static const std::vector<Rule> rules{
      Adam{.lr = 0.05, .weight_decay = 0.1},
      Adam{.lr = 0.02,
           .beta1 = 0.8,
           .eps = 1e-3,
           .weight_decay = 0.2,
           .decoupled_decay = false,
           .bias_correction = false},
      // beta2 is small, so that the second moment often falls below its maximum.
      Adam{.lr = 0.05, .beta2 = 0.6, .weight_decay = 0.1, .amsgrad = true},
      Lion{.lr = 0.03, .weight_decay = 0.3}, Lamb{.lr = 0.05, .weight_decay = 0.1},
      Lamb{.lr = 0.05, .beta2 = 0.9, .eps = 1e-2, .weight_decay = 0.5, .bias_correction = false},
      Sgd{.lr = 0.05, .momentum = 0.9, .dampening = 0.2, .weight_decay = 0.1},
      ScheduleFree{.lr = 0.05, .weight_decay = 0.1, .warmup_steps = 2}};
  return rules;
}

std::vector<State> states_of(const Rule& rule) {
  std::vector states{State::master};
  if (rule.name() == ScheduleFree::rule_name) return {State::master, State::second_moment};
  if (rule.name() == "adafactor") return states;
  if (!rule.name().ends_with("descent")) states.push_back(State::first_moment);
  if (rule.name() == Adam::rule_name || rule.name() == Lamb::rule_name ||
      rule.name() == Soap::rule_name || rule.name() == "ademamix") {
    states.push_back(State::second_moment);
  }
  if (rule.name() == Adam::rule_name && rule.as<Adam>().amsgrad) {
    states.push_back(State::max_second_moment);
  }
  return states;
}

std::vector<State> states_of(const GroupSpec& group) {
  std::vector<State> states = states_of(group.rule);
  if (group.options.average) states.push_back(State::average);
  return states;
}

std::vector<OtherArray> other_arrays_of(const Rule& rule, const TensorSpec& tensor) {
  const Type type = state_type(tensor.type);
  const Shape shape = tensor.shape.empty() ? Shape{std::ssize(tensor.weights)} : tensor.shape;
  if (rule.name() == ScheduleFree::rule_name)
    return {{"z", type, shape},
            {"largest_rate", Type::fp64, {}},
            {"weight_sum", Type::fp64, {}},
            {"last_beta1", Type::fp64, {}}};
  if (rule.name() == Soap::rule_name && shape.size() == 2) {
    const auto blocks = [&](int axis) {
      return (shape[axis] - 1) / rule.as<Soap>().max_block_size + 1;
    };
    const auto squares = [&](int axis) {
      const std::int64_t side = (shape[axis] - 1) / blocks(axis) + 1;
      return Shape{1, blocks(0), blocks(1), side, side};
    };
    return {{"row_basis", type, squares(0)},
            {"row_factor", type, squares(0)},
            {"column_basis", type, squares(1)},
            {"column_factor", type, squares(1)},
            {"gradient_size", Type::fp64, {1, blocks(0), blocks(1)}}};
  }
  if (rule.name() != "adafactor") return {};
  if (shape.size() == 1) return {{"squares", type, shape}};
  const Shape whole = tensor.options.piece ? tensor.options.piece->global_shape : shape;
  return {{"row_squares", type, {whole[0]}},
          {"column_squares", type, Shape(whole.begin() + 1, whole.end())}};
}

Problem one_group(const Rule& rule, std::vector<TensorSpec> tensors, const Options& options) {
  return {{{"group", rule, std::move(tensors)}}, options};
}

Master master_for(const Rule& rule, const Precision& precision) {
  const bool is_refused =
      rule.name() == ScheduleFree::rule_name && precision.master == Master::none;
  return is_refused ? Master::float32 : precision.master;
}

GroupSpec random_group(Random& random, const std::string& name, const Rule& rule,
                       const Precision& precision, const std::vector<std::size_t>& sizes) {
  GroupSpec group{name, rule, {}, {.master = master_for(rule, precision)}};
  for (const std::size_t size : sizes) {
    group.tensors.push_back({.name = name + "." + std::to_string(group.tensors.size()),
                             .weights = round_to(precision.type, random.values(size)),
                             .type = precision.type,
                             .fp32_gradient = precision.fp32_gradient,
                             .offset = random.chance(0.5) ? 0 : random.below(8)});
  }
  return group;
}

GroupSpec random_matrices(Random& random, const std::string& name, const Rule& rule,
                          const Precision& precision,
                          const std::vector<std::vector<std::int64_t>>& shapes) {
  std::vector<std::size_t> sizes(shapes.size(), 1);
  for (std::size_t k = 0; k < shapes.size(); ++k) {
    for (const std::int64_t extent : shapes[k]) sizes[k] *= static_cast<std::size_t>(extent);
  }
  GroupSpec group = random_group(random, name, rule, precision, sizes);
  for (std::size_t k = 0; k < shapes.size(); ++k) {
    group.tensors[k].shape = shapes[k];
    group.tensors[k].options.matrices = Matrices::filter;
  }
  return group;
}

Problem with_moments(Problem problem, Moments moments) {
  for (GroupSpec& group : problem.groups) group.options.moments = moments;
  return problem;
}

Problem spaced(Problem problem, Spacing weights, Spacing gradients) {
  for (GroupSpec& group : problem.groups) {
    for (TensorSpec& tensor : group.tensors) {
      tensor.spacing = weights;
      tensor.gradient_spacing = gradients;
    }
  }
  return problem;
}

Problem every_coded_kind(Random& random, const Options& options) {
  Problem problem{{}, options};
  for (const std::size_t index : {0, 2, 3, 4}) {
    problem.groups.push_back(random_group(random, "coded" + std::to_string(index),
                                          all_rules()[index], all_precisions()[index * 2],
                                          {4096 + 7 * index, 5}));
    problem.groups.back().options.moments = Moments::int8;
  }
  return problem;
}

Problem every_family(Random& random, const Options& options) {
  std::vector<Rule> rules = all_rules();
  rules.insert(rules.end(), {adafactor(), delayed_descent(0.5), plain_descent(0.5)});
  if (FUSESTEP_HAS_KOKKOS_KERNELS) rules.emplace_back(Muon{});
  if (FUSESTEP_HAS_LAPACK)
    rules.emplace_back(Soap{.precondition_frequency = 2, .max_block_size = 8});
  Problem problem{{}, options};
  for (const Rule& rule : rules) {
    const std::size_t k = problem.groups.size();
    GroupSpec& group = problem.groups.emplace_back(
        random_matrices(random, std::string(rule.name()) + std::to_string(k), rule,
                        all_precisions()[k * 5 % all_precisions().size()],
                        {{k == 2 ? 700 : 22, k == 2 ? 6 : 3}, {2, 5}}));
    group.options.moments = k == 2 ? Moments::int8 : k % 3 == 1 ? Moments::bfloat16 : Moments::full;
    if (rule.name() == Soap::rule_name) group.options.moments = Moments::full;
    if (k % 4 == 0) group.keep_average({.decay = 0.5});
  }
  return problem;
}

Problem every_kind(Random& random, const std::vector<std::size_t>& sizes, const Options& options) {
  Problem problem{{}, options};
  for (std::size_t index = 0; index < all_rules().size(); ++index) {
    const Rule& rule = all_rules()[index];
    for (const Precision& precision : all_precisions()) {
      const std::string name =
          std::string(rule.name()) + std::to_string(index) + "_" + precision.name;
      problem.groups.push_back(random_group(random, name, rule, precision, sizes));
    }
  }
  return problem;
}

Problem every_precision(Random& random, const std::vector<std::size_t>& sizes,
                        const Options& options) {
  Problem problem{{}, options};
  for (const Precision& precision : all_precisions()) {
    // The rules start at the fifth, so that LAMB gets fp32 and fp64.
    const Rule rule = all_rules()[(4 + problem.groups.size()) % all_rules().size()];
    problem.groups.push_back(random_group(random, precision.name, rule, precision, sizes));
  }
  return problem;
}

Problem random_problem(Random& random, std::size_t largest_size, const Options& options) {
  Problem problem{{}, options};
  for (std::size_t index = 1 + random.below(4); index-- > 0;) {
    const Rule& rule = all_rules()[random.below(all_rules().size())];
    const Precision& precision =
        all_precisions()[random.below(random.chance(0.4) ? 2 : all_precisions().size())];
    std::vector<std::size_t> sizes(1 + random.below(5));
    for (std::size_t& size : sizes) size = random.below(random.chance(0.3) ? 4 : largest_size + 1);
    const std::string name =
        std::string(rule.name()) + std::to_string(index) + "_" + precision.name;
    GroupSpec group = random_group(random, name, rule, precision, sizes);
    for (TensorSpec& tensor : group.tensors) {
      tensor.options = {.use_weight_decay = random.chance(0.7),
                        .use_trust_ratio = random.chance(0.7)};
    }
    group.options.schedule = {.decay = static_cast<Decay>(random.below(4)),
                              .warmup_steps = static_cast<std::int64_t>(random.below(3)),
                              .total_steps = 6,
                              .final_factor = random.uniform(0, 0.5),
                              .power = random.uniform(0.5, 3)};
    if (group.options.schedule.decay == Decay::constant) group.options.schedule.final_factor = 1;
    if (random.chance(0.3)) group.options.lower_bound = random.uniform(-1, -0.2);
    if (random.chance(0.3)) group.options.upper_bound = random.uniform(0.2, 1);
    problem.groups.push_back(std::move(group));
  }
  return problem;
}

Gradients random_gradients(Random& random, const Problem& problem, double size, double absence) {
  Gradients gradients;
  for (const GroupSpec& group : problem.groups) {
    for (const TensorSpec& tensor : group.tensors) {
      if (random.chance(absence)) continue;
      gradients[tensor.name] =
          round_to(tensor.gradient_type(), random.values(tensor.weights.size(), size));
    }
  }
  return gradients;
}

}  // namespace fusestep::test
