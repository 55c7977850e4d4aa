// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../backend/backend.hpp"

#include <fusestep/rule_declaration.hpp>

#include <Kokkos_Core.hpp>

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <string_view>
#include <type_traits>
#include <utility>

// What a rule must declare. Nothing is optional, so a misspelt member cannot go unnoticed.

namespace fusestep::detail {

inline constexpr int max_state_arrays = 8;

template <class Rule>
inline constexpr int state_count = static_cast<int>(std::size(Rule::state));
/// The length of a C array with one element per state array. It is at least 1, as C++ requires.
template <class Rule>
inline constexpr int state_room = state_count<Rule> == 0 ? 1 : state_count<Rule>;

/// Bit k says whether array k has the property.
template <class Arrays>
constexpr unsigned mask_of(const Arrays& arrays, bool StateArray::* property) {
  unsigned mask = 0;
  for (unsigned k = 0; k < std::size(arrays); ++k) mask |= arrays[k].*property ? 1U << k : 0;
  return mask;
}

template <class Rule>
inline constexpr unsigned signed_arrays = mask_of(Rule::state, &StateArray::can_be_negative);
template <class Rule>
inline constexpr unsigned weight_like_arrays = mask_of(Rule::state, &StateArray::starts_as_weight);

template <class Rule, class Real>
using StepOf = typename Rule::template Step<Real>;

template <class Rule>
concept HasRateAndDecay =
    std::same_as<decltype(Rule::lr), double> && std::same_as<decltype(Rule::weight_decay), double>;

template <class Rule>
concept ListsSettings = requires {
  { *Rule::settings().data() } -> std::convertible_to<Field>;
};

template <class Rule>
concept ListsState = requires {
  { *std::data(Rule::state) } -> std::convertible_to<StateArray>;
};

/// A step's constants are formed once for a tensor, and kept as bytes.
template <class Rule, class Real>
concept HasStep =
    requires { typename StepOf<Rule, Real>; } && std::is_trivially_copyable_v<StepOf<Rule, Real>> &&
    std::is_constructible_v<StepOf<Rule, Real>, const Rule&, std::int64_t> &&
    alignof(StepOf<Rule, Real>) <= alignof(double);

template <class Rule, class Real>
concept UpdatesElements =
    requires(const StepOf<Rule, Real> step, Real x, Real (&state)[state_room<Rule>]) {
      { step.update(x, x, state) } -> std::same_as<Real>;
    };

/// Initialises one member of a struct of numbers, and never a base class.
struct AnyNumber {
  template <class T>
    requires std::is_arithmetic_v<T> || std::is_enum_v<T>
  operator T() const;
};

template <class Struct, std::size_t... indices>
constexpr bool has_members(std::index_sequence<indices...> /*one for each*/) {
  return requires { Struct{(static_cast<void>(indices), AnyNumber{})...}; };
}

template <class Struct, std::size_t count>
inline constexpr bool has_exactly = has_members<Struct>(std::make_index_sequence<count>()) &&
                                    !has_members<Struct>(std::make_index_sequence<count + 1>());

template <class Rule>
constexpr bool lists_each_setting_once() {
  constexpr auto list = Rule::settings();
  for (const Field& field : list) {
    if (std::ranges::count(list, field.offset, &Field::offset) != 1) return false;
  }
  return has_exactly<Rule, list.size()>;
}

/// Whether the entries' names are non-empty, distinct and not `taken`. A checkpoint stores the
/// entries beside others that have those fixed names.
template <class Entries, std::size_t count>
constexpr bool has_own_names(const Entries& entries,
                             const std::array<std::string_view, count>& taken) {
  for (const auto& entry : entries) {
    int equals = entry.name.empty() ? 1 : 0;
    for (const auto& other : entries) equals += other.name == entry.name ? 1 : 0;
    for (const std::string_view name : taken) equals += name == entry.name ? 1 : 0;
    if (equals != 1) return false;
  }
  return true;
}

inline constexpr std::array<std::string_view, 4> names_beside_state{"weight", "master", "average",
                                                                    "window"};
inline constexpr std::array<std::string_view, 6> names_beside_settings{
    "rule", "master", "moments", "average", "lower_bound", "upper_bound"};

/// Asserted in place of a concept, which the compiler would explain at length.
template <class Rule>
inline constexpr bool is_valid_rule = false;

/// What every family of rules needs. Stops at the first mistake, so that the compiler prints one
/// error and not its consequences.
template <class Rule>
constexpr bool is_well_declared() {
  bool valid = false;
  if constexpr (!HasRateAndDecay<Rule>) {
    static_assert(is_valid_rule<Rule>,
                  "FuseStep: a rule needs the settings `double lr` and `double weight_decay`");
  } else if constexpr (!ListsSettings<Rule>) {
    static_assert(is_valid_rule<Rule>,
                  "FuseStep: a rule needs `static constexpr auto settings()`, which returns a "
                  "std::array of FUSESTEP_SETTING");
  } else if constexpr (!lists_each_setting_once<Rule>()) {
    static_assert(is_valid_rule<Rule>,
                  "FuseStep: `settings()` must list each data member once, and the rule must have "
                  "no constructor");
  } else if constexpr (!has_own_names(Rule::settings(), names_beside_settings)) {
    static_assert(is_valid_rule<Rule>,
                  "FuseStep: no setting may be called rule, master, moments, average, lower_bound "
                  "or upper_bound");
  } else if constexpr (!ListsState<Rule>) {
    static_assert(is_valid_rule<Rule>,
                  "FuseStep: a rule needs `static constexpr StateArray state[]`");
  } else if constexpr (state_count<Rule> > max_state_arrays) {
    static_assert(is_valid_rule<Rule>, "FuseStep: a rule may keep at most 8 state arrays");
  } else if constexpr (!has_own_names(Rule::state, names_beside_state)) {
    static_assert(is_valid_rule<Rule>,
                  "FuseStep: each state array needs a name of its own, other than weight, master, "
                  "average and window");
  } else if constexpr (!HasStep<Rule, float> || !HasStep<Rule, double>) {
    static_assert(is_valid_rule<Rule>,
                  "FuseStep: a rule needs `template <class Real> struct Step`, a struct of plain "
                  "numbers with the constructor `Step(const YourRule&, std::int64_t step)`");
  } else {
    valid = true;
  }
  return valid;
}

template <class Rule>
constexpr bool is_element_wise_rule() {
  if constexpr (is_well_declared<Rule>()) {
    constexpr bool updates = UpdatesElements<Rule, float> && UpdatesElements<Rule, double>;
    static_assert(updates,
                  "FuseStep: Step needs `Real update(Real gradient, Real weight, Real (&state)[N]) "
                  "const`, where N is the number of state arrays");
    return updates;
  } else {
    return false;
  }
}

/// The weight as decay and trust ratios see it. An infinite one, such as a masked logit, counts as
/// 0. It would otherwise become NaN, even by a decay of 0.
template <class Real>
KOKKOS_FORCEINLINE_FUNCTION Real finite_part(Real weight) {
  return Kokkos::fabs(weight) == Kokkos::Experimental::infinity_v<Real> ? Real(0) : weight;
}

/// 0 for a finite number, and otherwise NaN. It is a product, so that subtracting it takes one
/// fused operation.
template <class Real>
KOKKOS_FORCEINLINE_FUNCTION Real nan_unless_finite(Real number) {
  return Real(0) * number;
}

/// A built-in Step derives from this if its `update` itself does what `updated_weight` promises. It
/// can do so beside its longest chain of operations, which saves 5% on data in a CPU's cache.
struct ShowsBadState {};

/// The rule's new weight, or NaN if one of its moments is not finite. An infinite moment would
/// otherwise freeze the weight or drive it one way for ever, behind a loss that looks sound.
template <class Rule, class Real>
KOKKOS_FORCEINLINE_FUNCTION Real updated_weight(const StepOf<Rule, Real>& step, Real gradient,
                                                Real weight, Real (&state)[state_room<Rule>]) {
  const Real result = step.update(gradient, weight, state);
  if constexpr (std::is_base_of_v<ShowsBadState, StepOf<Rule, Real>>) return result;
  Real moments = -Real(0);  // the compiler drops an addition of -0
  FUSESTEP_UNROLL_STATE
  for (int k = 0; k < state_count<Rule>; ++k) {
    if ((weight_like_arrays<Rule> >> static_cast<unsigned>(k) & 1U) == 0) moments += state[k];
  }
  return result - nan_unless_finite(moments);
}

/// A built-in Step may derive from this. The kernel then adds `gradient_decay` times the weight to
/// the gradient before `update`.
template <class Real>
struct GradientDecay {
  Real gradient_decay;
};

}  // namespace fusestep::detail
