// SPDX-License-Identifier: Apache-2.0
#pragma once

// Include this to declare a rule of your own; see docs/custom-rules.md. A file that gives such a
// rule to a Group compiles its kernels, and needs the flags of the CMake target FuseStep::rules.

#include <fusestep/detail/kernels/rule_kernels.hpp>
#include <fusestep/rule_declaration.hpp>
#include <fusestep/rules.hpp>

#include <typeinfo>

namespace fusestep::detail {

#ifdef FUSESTEP_KERNEL_FLAGS
template <class>
inline constexpr bool has_kernel_flags = true;
#else
template <class>
inline constexpr bool has_kernel_flags = false;
#endif

template <class Settings>
struct CustomRule {
  // Not in rules.hpp, so that a program with built-in rules needs no RTTI.
  static const std::type_info* type() { return &typeid(Settings); }

  static const RuleKind* kind() {
    static_assert(has_kernel_flags<Settings>,
                  "FuseStep: link this file's target to FuseStep::rules. Without its compiler "
                  "flags a rule is slow, and its results depend on the number of ranks.");
    return kind_for<Settings>();
  }
};

}  // namespace fusestep::detail
