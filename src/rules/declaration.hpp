// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../backend/backend.hpp"
#include "passes.hpp"

#include <fusestep/rule_declaration.hpp>

#include <Kokkos_Core.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <string_view>
#include <type_traits>
#include <utility>

// What a rule declares: its settings, and for each of its forms the state, the Step and the passes.
// A rule that lists no forms is its own only form.

namespace fusestep::detail {

template <class Form>
inline constexpr int array_count = static_cast<int>(std::size(Form::state));

/// Bit k says whether array k has this extent.
template <class Arrays>
constexpr unsigned mask_of(const Arrays& arrays, Extent extent) {
  unsigned mask = 0;
  for (unsigned k = 0; k < std::size(arrays); ++k) mask |= arrays[k].extent == extent ? 1U << k : 0;
  return mask;
}

template <class Form, Extent extent>
inline constexpr unsigned arrays_over = mask_of(Form::state, extent);

/// The number of arrays with an element for each weight, which come first.
template <class Form>
inline constexpr int state_count = std::countr_one(arrays_over<Form, Extent::weight>);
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

template <class Rule>
concept ChoosesForm = requires(const Rule rule, TensorShape shape) {
  { rule.form(shape) } -> std::convertible_to<int>;
};

/// A step's constants are formed once for a tensor, and kept as bytes.
template <class Form, class Rule, class Real>
concept HasStep =
    requires { typename StepOf<Form, Real>; } && std::is_trivially_copyable_v<StepOf<Form, Real>> &&
    std::is_constructible_v<StepOf<Form, Real>, const Rule&, std::int64_t> &&
    alignof(StepOf<Form, Real>) <= alignof(double);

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
  constexpr std::size_t numbers = [list] {
    std::size_t count = 0;
    for (const Field& field : list) count += std::max<std::size_t>(1, field.rows * field.columns);
    return count;
  }();
  return has_exactly<Rule, numbers>;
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

/// In the order of TensorArray.
inline constexpr std::array<std::string_view, 4> names_beside_state{"master", "average", "window",
                                                                    "weight"};
inline constexpr std::array<std::string_view, 6> names_beside_settings{
    "rule", "master", "moments", "average", "lower_bound", "upper_bound"};

/// Asserted in place of a concept, which the compiler would explain at length.
template <class Rule>
inline constexpr bool is_valid_rule = false;

// These checks stop at the first mistake, so that the compiler prints one error and not its
// consequences.

template <class Form, class... Each>
constexpr bool are_well_declared(Passes<Each...> /*all*/) {
  constexpr std::array<Pass, sizeof...(Each)> all{pass_of<Each>...};
  constexpr auto moves = [](const Pass& each) {
    return each.over == Extent::weight && each.weight == Access::write;
  };
  bool valid = false;
  if constexpr (!((IsMatrixPass<Each> || DeclaresPass<Each>) && ...)) {
    static_assert(is_valid_rule<Form>, "FuseStep: each pass needs `static constexpr Pass pass`");
  } else if constexpr (std::ranges::count_if(all, moves) != 1 || !moves(all.back()) ||
                       has_sums(all.back()) || all.back().sums_lines) {
    static_assert(is_valid_rule<Form>,
                  "FuseStep: the last pass must write the weights and sum nothing, and no other "
                  "may write them");
  } else if constexpr (!(HasApply<Each, StepOf<Form, float>, float> && ...) ||
                       !(HasApply<Each, StepOf<Form, double>, double> && ...)) {
    static_assert(is_valid_rule<Form>,
                  "FuseStep: a pass needs `template <class Real> static void apply(const "
                  "Step<Real>&, Cell<Real>&)`, or with `Line&` over rows or columns");
  } else if constexpr (!((HasFinish<Each, StepOf<Form, float>> || !needs_finish(pass_of<Each>)) &&
                         ...)) {
    static_assert(is_valid_rule<Form>,
                  "FuseStep: a pass with sums, or over a number, needs `template <class Real> "
                  "static void finish(Step<Real>&, Whole&)`");
  } else if constexpr (!(IsMatrixPass<Each> || ...) &&
                       (std::ranges::any_of(Form::state, is_of_blocks, &StateArray::extent) ||
                        std::ranges::any_of(all, is_of_blocks, &Pass::over))) {
    static_assert(is_valid_rule<Form>, "FuseStep: only built-in rules have the extents of blocks");
  } else if constexpr (!sums_lines_in_time(all)) {
    static_assert(is_valid_rule<Form>,
                  "FuseStep: a pass over rows or columns needs an earlier pass over the weights "
                  "with `sums_lines`");
  } else {
    valid = true;
  }
  return valid;
}

template <class Form, class Rule>
constexpr bool is_well_declared_form() {
  bool valid = false;
  if constexpr (!ListsState<Form>) {
    static_assert(is_valid_rule<Form>,
                  "FuseStep: a rule needs `static constexpr StateArray state[]`");
  } else if constexpr (array_count<Form> > max_state_arrays) {
    static_assert(is_valid_rule<Form>, "FuseStep: a rule may keep at most 8 state arrays");
  } else if constexpr (!has_own_names(Form::state, names_beside_state)) {
    static_assert(is_valid_rule<Form>,
                  "FuseStep: each state array needs a name of its own, other than weight, master, "
                  "average and window");
  } else if constexpr ((arrays_over<Form, Extent::weight> | weight_like_arrays<Form>) >>
                           state_count<Form> !=
                       0) {
    static_assert(is_valid_rule<Form>,
                  "FuseStep: the state arrays of the weight's extent must come first, and only "
                  "they can start as the weight");
  } else if constexpr (!HasStep<Form, Rule, float> || !HasStep<Form, Rule, double>) {
    static_assert(is_valid_rule<Form>,
                  "FuseStep: a rule needs `template <class Real> struct Step`, a struct of plain "
                  "numbers with the constructor `Step(const YourRule&, std::int64_t step)`");
  } else if constexpr (requires { typename Form::Passes; }) {
    valid = are_well_declared<Form>(typename Form::Passes{});
  } else if constexpr (state_count<Form> < array_count<Form>) {
    static_assert(is_valid_rule<Form>,
                  "FuseStep: a rule with state of another extent than the weight's needs `Passes`");
  } else if constexpr (!UpdatesElements<Form, float> || !UpdatesElements<Form, double>) {
    static_assert(is_valid_rule<Form>,
                  "FuseStep: Step needs `Real update(Real gradient, Real weight, Real (&state)[N]) "
                  "const`, where N is the number of state arrays");
  } else {
    valid = true;
  }
  return valid;
}

template <class Rule>
constexpr auto forms_of() {
  if constexpr (requires { typename Rule::Forms; }) {
    return typename Rule::Forms{};
  } else {
    return Forms<Rule>{};
  }
}

template <class Rule, class... Each>
constexpr bool is_well_declared(Forms<Each...> /*all*/) {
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
  } else if constexpr (sizeof...(Each) > 1 && !ChoosesForm<Rule>) {
    static_assert(is_valid_rule<Rule>,
                  "FuseStep: a rule with several forms needs `int form(const TensorShape&) const`");
  } else {
    valid = (is_well_declared_form<Each, Rule>() && ...);
  }
  return valid;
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

/// A built-in Step derives from this if its `update` itself does what UpdateElements promises. It
/// can do so beside its longest chain of operations, which saves 5% on data in a CPU's cache.
struct ShowsBadState {};

/// The only pass of a form that lists none. A weight becomes NaN if one of its moments is not
/// finite, which would otherwise freeze it or drive it one way for ever, behind a loss that looks
/// sound.
template <class Form>
struct UpdateElements {
  static constexpr Pass pass{.weight = Access::write, .state = Access::write};

  template <class Real>
  KOKKOS_FORCEINLINE_FUNCTION static void apply(const StepOf<Form, Real>& step, Cell<Real>& cell) {
    Real state[state_room<Form>]{};
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < state_count<Form>; ++k) state[k] = cell.state[k];
    cell.weight = step.update(cell.gradient, cell.weight, state);
    Real moments = -Real(0);  // the compiler drops an addition of -0
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < state_count<Form>; ++k) {
      cell.state[k] = state[k];
      if ((weight_like_arrays<Form> >> static_cast<unsigned>(k) & 1U) == 0) moments += state[k];
    }
    if constexpr (!std::is_base_of_v<ShowsBadState, StepOf<Form, Real>>) {
      cell.weight -= nan_unless_finite(moments);
    }
  }
};

template <class Form>
constexpr auto passes_of() {
  if constexpr (requires { typename Form::Passes; }) {
    return typename Form::Passes{};
  } else {
    return Passes<UpdateElements<Form>>{};
  }
}

/// A built-in Step may derive from this. The kernel then adds `gradient_decay` times the weight to
/// the gradient before `update`.
template <class Real>
struct GradientDecay {
  Real gradient_decay;
};

}  // namespace fusestep::detail
