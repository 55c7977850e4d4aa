// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "rules/declaration.hpp"

#include <fusestep/rules.hpp>

#include <algorithm>
#include <cstddef>
#include <type_traits>

// FUSESTEP_RULES calls RULE(C++ struct, C struct, C kind, fields) for each built-in rule.

// clang-format off
// begin generated rules: cmake/RuleBindings.cmake writes them from rules.hpp
#define FUSESTEP_ADAM_FIELDS(F) \
  F(lr) \
  F(beta1) \
  F(beta2) \
  F(eps) \
  F(weight_decay) \
  F(decoupled_decay) \
  F(bias_correction) \
  F(amsgrad)
#define FUSESTEP_LION_FIELDS(F) \
  F(lr) \
  F(beta1) \
  F(beta2) \
  F(weight_decay)
#define FUSESTEP_LAMB_FIELDS(F) \
  F(lr) \
  F(beta1) \
  F(beta2) \
  F(eps) \
  F(weight_decay) \
  F(bias_correction) \
  F(norm_of_master)
#define FUSESTEP_SGD_FIELDS(F) \
  F(lr) \
  F(momentum) \
  F(dampening) \
  F(weight_decay) \
  F(nesterov)
#define FUSESTEP_MUON_FIELDS(F) \
  F(lr) \
  F(weight_decay) \
  F(momentum) \
  F(nesterov) \
  F(ns_a) \
  F(ns_b) \
  F(ns_c) \
  F(eps) \
  F(ns_steps) \
  F(adjust_lr) \
  F(ns_schedule)
#define FUSESTEP_RULES(RULE) \
  RULE(Adam, fusestep_adam, FUSESTEP_ADAM, FUSESTEP_ADAM_FIELDS) \
  RULE(Lion, fusestep_lion, FUSESTEP_LION, FUSESTEP_LION_FIELDS) \
  RULE(Lamb, fusestep_lamb, FUSESTEP_LAMB, FUSESTEP_LAMB_FIELDS) \
  RULE(Sgd, fusestep_sgd, FUSESTEP_SGD, FUSESTEP_SGD_FIELDS) \
  RULE(Muon, fusestep_muon, FUSESTEP_MUON, FUSESTEP_MUON_FIELDS)
// end generated
// clang-format on

// This check stops the build if the script missed a member of a rule's struct.
// NOLINTBEGIN(bugprone-macro-parentheses): they spell a sum and a type
#define FUSESTEP_PLUS_NUMBERS(field) \
  +std::max<std::size_t>(            \
      1, std::extent_v<decltype(Struct::field), 0> * std::extent_v<decltype(Struct::field), 1>)
#define FUSESTEP_HAS_EVERY_FIELD(Settings, c_struct, kind, FIELDS)                        \
  template <class Struct>                                                                 \
  inline constexpr std::size_t numbers_in_##c_struct = 0 FIELDS(FUSESTEP_PLUS_NUMBERS);   \
  static_assert(fusestep::detail::has_exactly<fusestep::Settings,                         \
                                              numbers_in_##c_struct<fusestep::Settings>>, \
                "the bindings miss a setting of " #Settings                               \
                "; declare it as `type name = value;`");
// NOLINTEND(bugprone-macro-parentheses)
FUSESTEP_RULES(FUSESTEP_HAS_EVERY_FIELD)
