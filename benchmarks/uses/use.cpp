// SPDX-License-Identifier: Apache-2.0
#include "uses/use.hpp"

#include <algorithm>
#include <functional>
#include <string_view>
#include <utility>

namespace bench {
namespace {

using fusestep::Master;
using fusestep::Moments;

/// Two traits of one family exclude each other.
struct Trait {
  std::string_view name;
  std::string_view family;
  std::function<void(Use&)> apply;
};

template <class T>
Trait setting(std::string_view name, std::string_view family, T Use::* member, T value) {
  return {name, family, [=](Use& use) { use.*member = value; }};
}

Trait rule(std::string_view name) { return setting(name, "rule", &Use::rule, std::string(name)); }

Trait option(std::string_view name, bool Use::* member) {
  return setting(name, name, member, true);
}

Trait weights(std::string_view name, DataType type, Master master = Master::float32) {
  return {name, "type", [=](Use& use) {
            use.type = type;
            use.master = master;
          }};
}

Trait layout(std::string_view name, Shape shape, Lie weight, Lie gradient) {
  return {name, "layout", [=](Use& use) {
            use.shape = shape;
            use.weight = weight;
            use.gradient = gradient;
          }};
}

Trait limits(std::string_view name, Lie bounds, Lie factor, bool is_mask = false) {
  return {name, "limits", [=](Use& use) {
            use.bounds = bounds;
            use.factor = factor;
            use.factor_is_mask = is_mask;
          }};
}

std::vector<Trait> all_traits() {
  using enum Lie;
  return {rule("adamw"),
          rule("adam_l2"),
          rule("amsgrad"),
          rule("tiny_eps"),
          rule("lion"),
          rule("sgd"),
          rule("lamb"),
          rule("schedule_free"),
          weights("fp64", DataType::float64),
          weights("fp16", DataType::float16),
          weights("bf16", DataType::bfloat16),
          weights("bf16 remainder", DataType::bfloat16, Master::remainder),
          weights("bf16 stochastic", DataType::bfloat16, Master::stochastic_rounding),
          setting("complex64", "type", &Use::is_complex, true),
          setting("bf16 moments", "moments", &Use::moments, Moments::bfloat16),
          setting("8-bit moments", "moments", &Use::moments, Moments::int8),
          layout("ghost cells", Shape::box, in_ghost_cells, in_ghost_cells),
          layout("one of three", Shape::box, one_of_three, one_of_three),
          layout("rows of 4", Shape::short_rows, in_ghost_cells, in_ghost_cells),
          layout("blocks of 3 by 3", Shape::tiny_blocks, in_ghost_cells, dense),
          layout("column-major", Shape::box, transposed, transposed),
          layout("transposed 3-D gradient", Shape::box, dense, transposed),
          layout("transposed gradient", Shape::matrix, dense, transposed),
          layout("transposed 2^n gradient", Shape::power_of_two, dense, transposed),
          layout("many tensors", Shape::many_tensors, dense, dense),
          limits("bounds", dense, absent),
          limits("mask", absent, dense, true),
          limits("bounds and mask", dense, dense, true),
          limits("bounds and factor", dense, dense),
          limits("slow profile", along_slowest_axis, absent),
          limits("fast profile", along_fastest_axis, absent),
          option("group bounds", &Use::has_group_bounds),
          option("clipping", &Use::clips),
          option("loss scaling", &Use::scales_loss),
          option("average", &Use::averages),
          option("zero_grad", &Use::zeroes_gradients),
          option("tensor_norms", &Use::takes_norms),
          setting("accumulation", "accumulation", &Use::calls, 2)};
}

Use use_of(const std::vector<Trait>& traits, const std::vector<std::string_view>& names) {
  Use use;
  for (const std::string_view name : names) {
    std::ranges::find(traits, name, &Trait::name)->apply(use);
    use.name.append(use.name.empty() ? "" : " + ").append(name);
  }
  return use;
}

}  // namespace

std::vector<Use> list_uses(bool singles, int drawn_pairs, std::mt19937& random) {
  const std::vector<Trait> traits = all_traits();
  std::vector<Use> uses;
  for (const Trait& trait : traits) {
    if (singles) uses.push_back(use_of(traits, {trait.name}));
  }
  const std::vector<std::vector<std::string_view>> likely{
      {"fp64", "bounds and mask"},
      {"complex64", "bounds and mask"},
      {"ghost cells", "bounds and factor"},
      {"ghost cells", "slow profile"},
      {"one of three", "mask"},
      {"mask", "clipping"},
      {"lamb", "mask"},
      {"schedule_free", "bounds and mask"},
      {"transposed 2^n gradient", "zero_grad"},
      {"rows of 4", "zero_grad"},
      {"fp16", "loss scaling"},
      {"bf16 remainder", "accumulation"},
      {"bf16 remainder", "average"},
      {"bf16 remainder", "8-bit moments", "tensor_norms"},
      {"many tensors", "clipping"}};
  for (const auto& names : likely) uses.push_back(use_of(traits, names));
  while (drawn_pairs > 0) {
    const Trait& first = traits[1 + random() % (traits.size() - 1)];
    const Trait& second = traits[1 + random() % (traits.size() - 1)];
    Use use = use_of(traits, {first.name, second.name});
    const bool has_two_averages = use.rule == "schedule_free" && use.averages;
    if (first.family == second.family || has_two_averages) continue;
    uses.push_back(std::move(use));
    --drawn_pairs;
  }
  return uses;
}

}  // namespace bench
