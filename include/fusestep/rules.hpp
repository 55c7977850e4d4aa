// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/error.hpp>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <typeinfo>

/// @file
/// The built-in rules and their settings; docs/rules.md gives the arithmetic. `lr`, `eps` and
/// `weight_decay` must be finite and at least 0. The betas must lie in [0, 1).

namespace fusestep {

// begin generated in_cpp.rules
/// Muon's factor on `lr` for a matrix of r rows and c columns.
enum class RateAdjustment : std::uint8_t {
  /// sqrt(max(1, r / c))
  original,
  /// 0.2 sqrt(max(r, c))
  match_rms_adamw,
  /// sqrt(r / c)
  spectral_unclamped,
  /// 1
  none,
};

/// The precision of Muon's matrix products. fp64 weights always get `full`.
enum class Products : std::uint8_t {
  /// bf16 if the hardware multiplies it and no side is below 64, or else full.
  automatic,
  /// fp32, or fp64 for fp64 weights.
  full,
  /// bf16 with sums in fp32, as in PyTorch, also where that is slower.
  bfloat16,
};

/// The settings of Adam. By default its weight decay is decoupled, as in AdamW.
struct Adam {
  static constexpr std::string_view rule_name = "adam";
  double lr = 0.001;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  /// Decays the weight directly, as AdamW does. Without this, the decay is added to the gradient
  /// (L2).
  bool decoupled_decay = true;
  bool bias_correction = true;
  /// Uses the running maximum of the second moment. It cannot change in a live optimizer.
  bool amsgrad = false;
};

/// The settings of self-scaled Broyden, which searches as L-BFGS does but keeps a dense inverse
/// Hessian. For N weights that takes 4 N^2 bytes.
struct Broyden {
  static constexpr std::string_view rule_name = "broyden";
  /// The search has converged when the projected gradient's norm has fallen to this share of the
  /// first, and the step to the square root of this share of the longest.
  double tolerance = 1e-8;
  /// The search stops after so many evaluations of one objective. 0 sets no limit.
  std::int64_t max_evaluations = 0;
};

/// The settings of LAMB, which scales Adam's update by a trust ratio for each tensor.
struct Lamb {
  static constexpr std::string_view rule_name = "lamb";
  double lr = 0.001;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-6;
  double weight_decay = 0;
  bool bias_correction = true;
  /// For 16-bit weights, takes the trust ratio from the master's norm, not the weight's.
  bool norm_of_master = true;
};

/// The settings of L-BFGS, for a loss that is the same function at every step. Each step needs the
/// loss, and sets the next point of a line search.
struct Lbfgs {
  static constexpr std::string_view rule_name = "lbfgs";
  /// The number of pairs of a step and its change of the gradient that it keeps. It cannot change
  /// in a live optimizer.
  std::int64_t history_size = 10;
  /// Keeps the pairs of fp64 weights in fp32. It cannot change in a live optimizer.
  bool narrow_history = false;
  /// The search has converged when the projected gradient's norm has fallen to this share of the
  /// first, and the step to the square root of this share of the longest.
  double tolerance = 1e-8;
  /// The search stops after so many evaluations of one objective. 0 sets no limit.
  std::int64_t max_evaluations = 0;
};

/// The settings of Lion, which moves each weight by the sign of its momentum.
struct Lion {
  static constexpr std::string_view rule_name = "lion";
  double lr = 0.0001;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double weight_decay = 0;
};

/// The settings of Muon, which orthogonalises each matrix's update. It needs Kokkos Kernels.
struct Muon {
  static constexpr std::string_view rule_name = "muon";
  double lr = 0.001;
  double weight_decay = 0;
  /// The share of the moment that each step keeps, in [0, 1).
  double momentum = 0.95;
  bool nesterov = true;
  /// The first of the three coefficients of the Newton-Schulz iteration.
  double ns_a = 3.4445;
  double ns_b = -4.775;
  double ns_c = 2.0315;
  /// A matrix is divided by its norm, or by this if that is larger. It must be above 0.
  double eps = 1e-7;
  /// The number of iterations, below 100. A captured graph keeps the number that it had.
  std::int64_t ns_steps = 5;
  /// Chooses a factor on the learning rate that depends on the matrix's shape.
  RateAdjustment adjust_lr = RateAdjustment::original;
  /// The three coefficients for each iteration. Three zeros stand for ns_a, ns_b and ns_c.
  double ns_schedule[16][3] = {};
  /// The precision of the matrix products. A captured graph keeps the one that it had.
  Products products = Products::automatic;
};

/// The settings of schedule-free AdamW, whose learning rate needs no decay. Evaluate it with the
/// weights that `swap_averages` gives.
struct ScheduleFree {
  static constexpr std::string_view rule_name = "schedule_free";
  double lr = 0.0025;
  /// The share of the average in the weights at which gradients are taken, in (0, 1).
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  /// The rate rises linearly over so many updates of a tensor.
  std::int64_t warmup_steps = 0;
  /// In the average, update t is weighted by t to this power.
  double r = 0;
  /// It is also weighted by the largest rate so far, to this power.
  double weight_lr_power = 2;
};

/// The settings of stochastic gradient descent with momentum, as in PyTorch.
struct Sgd {
  static constexpr std::string_view rule_name = "sgd";
  double lr = 0.001;
  /// The share of the moment that each step keeps, in [0, 1].
  double momentum = 0;
  /// The share of the gradient that is left out of the moment, in [0, 1].
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

/// The settings of SOAP, which runs Adam in bases that it learns for each matrix. Vectors take
/// Adam's step. It needs Kokkos Kernels and LAPACK.
struct Soap {
  static constexpr std::string_view rule_name = "soap";
  double lr = 0.003;
  double beta1 = 0.95;
  double beta2 = 0.95;
  double eps = 1e-8;
  double weight_decay = 0;
  /// The share of the factors that each step keeps, in [0, 1). The bases are their eigenvectors.
  double shampoo_beta = 0.95;
  /// The bases are renewed at a tensor's first update, and at each multiple of this.
  std::int64_t precondition_frequency = 10;
  /// A matrix with a longer side is cut into blocks, each with its own bases. It cannot change in a
  /// live optimizer.
  std::int64_t max_block_size = 1024;
  /// Uses the KL form, in which each factor sees the gradient divided by the other. It cannot
  /// change in a live optimizer.
  bool kl = false;
  bool bias_correction = true;
};

namespace detail {
inline constexpr std::size_t most_settings_bytes =
    std::max({sizeof(Adam), sizeof(Broyden), sizeof(Lamb), sizeof(Lbfgs), sizeof(Lion),
              sizeof(Muon), sizeof(ScheduleFree), sizeof(Sgd), sizeof(Soap)});
}
// end generated

namespace detail {

/// Room for the settings of any rule.
struct alignas(double) SettingsBytes {
  std::array<std::byte, most_settings_bytes> bytes{};
};

struct RuleKind;

template <class Settings>
concept NamesItsRule =
    requires { requires std::is_convertible_v<decltype(Settings::rule_name), std::string_view>; };

/// Whether this is a rule of the caller's own. Any one of the three members is enough, so that a
/// misspelling of another is reported.
template <class Settings>
concept BringsItsOwnRule = requires { Settings::state; } || requires { Settings::settings(); } ||
                           requires { typename Settings::template Step<float>; };

/// Defined in <fusestep/custom_rule.hpp>.
template <class Settings>
struct CustomRule;

}  // namespace detail

/// Holds the settings of any one rule. Each built-in rule converts to it, and so does a
/// rule of your own; see docs/custom-rules.md.
class Rule {
 public:
  /// Copies a rule's settings.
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

  /// Gives a clear compile error for a rule of your own that lacks `rule_name`.
  template <class Settings>
    requires(!detail::NamesItsRule<Settings>) &&
            requires { typename Settings::template Step<float>; }
  Rule(const Settings& /*settings*/) : custom_type_(nullptr) {
    static_assert(detail::NamesItsRule<Settings>,
                  "FuseStep: a rule needs `static constexpr std::string_view rule_name`");
  }

  /// Returns the rule's name, such as "adam".
  [[nodiscard]] std::string_view name() const { return name_; }

  /// Returns the settings as their own struct, as in `rule.as<Adam>()`. Throws if they belong to
  /// another rule.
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
