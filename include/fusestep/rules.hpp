// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/error.hpp>

#include <array>
#include <cstddef>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

// docs/rules.md gives the arithmetic. Rates, eps and decay are finite and at least 0; betas lie in
// [0, 1).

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

namespace detail {
/// Room for the settings of any rule.
struct alignas(double) SettingsBytes {
  std::array<std::byte, 96> bytes{};
};
}  // namespace detail

/// The settings of any one rule: a parameter type that Adam, Lion and Lamb convert to.
class Rule {
 public:
  template <class Settings>
    requires std::is_convertible_v<decltype(Settings::rule_name), std::string_view>
  Rule(const Settings& settings) : name_(Settings::rule_name) {
    static_assert(sizeof(Settings) <= sizeof(settings_) && std::is_trivially_copyable_v<Settings>);
    std::memcpy(settings_.bytes.data(), &settings, sizeof(Settings));
  }

  [[nodiscard]] std::string_view name() const { return name_; }

  /// The settings as their own struct. Throws if they belong to another rule.
  template <class Settings>
  [[nodiscard]] Settings as() const {
    if (name_ != Settings::rule_name) {
      throw Error("the rule is " + std::string(name_) + ", expected " +
                  std::string(Settings::rule_name));
    }
    Settings settings;
    std::memcpy(static_cast<void*>(&settings), settings_.bytes.data(), sizeof(Settings));
    return settings;
  }

  // The two members below serve the library and are not part of the interface.
  [[nodiscard]] const detail::SettingsBytes& impl_settings() const { return settings_; }
  [[nodiscard]] detail::SettingsBytes& impl_settings() { return settings_; }

 private:
  std::string_view name_;
  detail::SettingsBytes settings_;
};

}  // namespace fusestep
