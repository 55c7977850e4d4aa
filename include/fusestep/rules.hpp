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
};

namespace detail {
/// Room for the settings of any rule.
struct alignas(double) SettingsBytes {
  std::array<std::byte, 96> bytes{};
};
}  // namespace detail

/// The settings of any one rule: a parameter type that each struct above converts to.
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
