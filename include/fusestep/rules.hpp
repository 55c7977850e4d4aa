// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/error.hpp>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <typeinfo>

// docs/rules.md gives the arithmetic. Rates, eps and decay are finite and at least 0; betas lie in
// [0, 1).
//
// cmake/RuleBindings.cmake writes the settings of C, Fortran and Python from these structs.
// A new rule goes after the others, and a new setting last in its struct.

namespace fusestep {

struct Adam {
  static constexpr std::string_view rule_name = "adam";
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled_decay = true;  ///< AdamW; false adds the decay to the gradient (L2)
  bool bias_correction = true;
  bool amsgrad = false;  ///< fixed once the group is in an optimizer
};

struct Lion {
  static constexpr std::string_view rule_name = "lion";
  double lr = 1e-4;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double weight_decay = 0;
};

struct Lamb {
  static constexpr std::string_view rule_name = "lamb";
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-6;
  double weight_decay = 0;
  bool bias_correction = true;
  bool norm_of_master = true;  ///< false takes the norm of the 16-bit weights instead
};

struct Sgd {
  static constexpr std::string_view rule_name = "sgd";
  double lr = 1e-3;
  double momentum = 0;   ///< in [0, 1]
  double dampening = 0;  ///< in [0, 1]
  double weight_decay = 0;
  bool nesterov = false;
};

/// Muon's factor on `lr` for a matrix of r rows and c columns. Checkpoints hold the numbers.
enum class RateAdjustment : std::uint8_t {
  original = 0,            ///< sqrt(max(1, r / c))
  match_rms_adamw = 1,     ///< 0.2 sqrt(max(r, c))
  spectral_unclamped = 2,  ///< sqrt(r / c)
  none = 3
};

/// For matrices, and tensors of higher rank flattened after their first axis. Needs a build with
/// Kokkos Kernels.
struct Muon {
  static constexpr std::string_view rule_name = "muon";
  double lr = 1e-3;
  double weight_decay = 0;
  double momentum = 0.95;  ///< in [0, 1)
  bool nesterov = true;
  double ns_a = 3.4445;  ///< with the next two, the Newton-Schulz coefficients
  double ns_b = -4.775;
  double ns_c = 2.0315;
  double eps = 1e-7;          ///< the least norm that a matrix is divided by; above 0
  std::int64_t ns_steps = 5;  ///< below 100; a recorded graph keeps the count it was recorded with
  RateAdjustment adjust_lr = RateAdjustment::original;
  /// Row i holds a, b and c for iteration i. A row of zeros stands for ns_a, ns_b and ns_c.
  double ns_schedule[16][3] = {};
};

namespace detail {

/// Room for the settings of any rule.
struct alignas(double) SettingsBytes {
  std::array<std::byte, sizeof(Muon)> bytes{};
};

struct RuleKind;

template <class Settings>
concept NamesItsRule =
    requires { requires std::is_convertible_v<decltype(Settings::rule_name), std::string_view>; };

/// Any one of these members marks a rule of the caller's own, so that a misspelt one is reported.
template <class Settings>
concept BringsItsOwnRule = requires { Settings::state; } || requires { Settings::settings(); } ||
                           requires { typename Settings::template Step<float>; };

/// Defined in <fusestep/custom_rule.hpp>.
template <class Settings>
struct CustomRule;

}  // namespace detail

/// The settings of any one rule: a parameter type that each struct above converts to, and so does a
/// rule of your own (see <fusestep/custom_rule.hpp>).
class Rule {
 public:
  template <detail::NamesItsRule Settings>
  Rule(const Settings& settings) : name_(Settings::rule_name), custom_type_(type_of<Settings>()) {
    constexpr std::size_t room = detail::BringsItsOwnRule<Settings> ? 128 : sizeof(settings_);
    static_assert(sizeof(Settings) <= room && std::is_trivially_copyable_v<Settings>,
                  "FuseStep: a rule's settings must be plain numbers, of at most 128 bytes in all");
    std::memcpy(settings_.bytes.data(), &settings, sizeof(Settings));
    if constexpr (detail::BringsItsOwnRule<Settings>) {
      custom_kind_ = detail::CustomRule<Settings>::kind();
    }
  }

  /// Reports a rule of your own that has no name.
  template <class Settings>
    requires(!detail::NamesItsRule<Settings>) &&
            requires { typename Settings::template Step<float>; }
  Rule(const Settings& /*settings*/) : custom_type_(nullptr) {
    static_assert(detail::NamesItsRule<Settings>,
                  "FuseStep: a rule needs `static constexpr std::string_view rule_name`");
  }

  [[nodiscard]] std::string_view name() const { return name_; }

  /// The settings as their own struct. Throws if they belong to another rule.
  template <class Settings>
  [[nodiscard]] Settings as() const {
    if (!is(Settings::rule_name, type_of<Settings>())) {
      throw Error("the rule is " + std::string(name_) + ", expected " +
                  (name_ == Settings::rule_name ? "the other struct that has this name"
                                                : std::string(Settings::rule_name)));
    }
    Settings settings;
    std::memcpy(static_cast<void*>(&settings), settings_.bytes.data(), sizeof(Settings));
    return settings;
  }

  // The members below serve the library and are not part of the interface.
  [[nodiscard]] const detail::SettingsBytes& impl_settings() const { return settings_; }
  [[nodiscard]] detail::SettingsBytes& impl_settings() { return settings_; }
  /// Null for a built-in rule.
  [[nodiscard]] const detail::RuleKind* impl_custom_kind() const { return custom_kind_; }
  [[nodiscard]] bool impl_is_same_rule(const Rule& other) const {
    return is(other.name_, other.custom_type_);
  }

 private:
  template <class Settings>
  static const std::type_info* type_of() {
    if constexpr (detail::BringsItsOwnRule<Settings>) {
      return detail::CustomRule<Settings>::type();
    } else {
      return nullptr;
    }
  }

  [[nodiscard]] bool is(std::string_view name, const std::type_info* type) const {
    if (type == nullptr || custom_type_ == nullptr) return type == custom_type_ && name == name_;
    return *type == *custom_type_;
  }

  std::string_view name_;
  const std::type_info* custom_type_;
  const detail::RuleKind* custom_kind_ = nullptr;
  detail::SettingsBytes settings_;
};

}  // namespace fusestep
