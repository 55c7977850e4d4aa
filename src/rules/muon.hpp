// SPDX-License-Identifier: Apache-2.0
#pragma once

// Muon (Jordan et al., 2024), with the settings of torch.optim.Muon: a matrix moves along its
// momentum, made nearly orthogonal. The iteration runs in fp32 or fp64, where PyTorch's is in bf16.

#include "declaration.hpp"
#include "fields.hpp"

#include <fusestep/rules.hpp>

#include <Kokkos_Core.hpp>

#include <algorithm>
#include <array>
#include <cstddef>

namespace fusestep::detail {

/// Each number of Muon::ns_schedule is a setting by itself, called "ns_schedule[07][2]" and so on.
inline constexpr auto ns_schedule_names = [] {
  std::array<std::array<char, sizeof("ns_schedule[00][0]")>,
             sizeof(Muon::ns_schedule) / sizeof(double)>
      names{};
  for (std::size_t k = 0; k < names.size(); ++k) {
    auto& name = names[k];
    name = std::to_array("ns_schedule[00][0]");
    name[12] = static_cast<char>('0' + k / 30);
    name[13] = static_cast<char>('0' + k / 3 % 10);
    name[16] = static_cast<char>('0' + k % 3);
  }
  return names;
}();

struct MuonRule : Muon {
  static constexpr Limits iterations{0, 99, "a count below 100"};
  static constexpr Limits adjustment{0, 3, "one of the four adjustments"};
  static constexpr auto settings() {
    constexpr std::array single{FUSESTEP_SETTING(Muon, lr, limits::non_negative),
                                FUSESTEP_SETTING(Muon, weight_decay, limits::non_negative),
                                FUSESTEP_SETTING(Muon, momentum, limits::below_one),
                                FUSESTEP_SETTING(Muon, nesterov, limits::flag),
                                FUSESTEP_SETTING(Muon, ns_a, limits::finite),
                                FUSESTEP_SETTING(Muon, ns_b, limits::finite),
                                FUSESTEP_SETTING(Muon, ns_c, limits::finite),
                                FUSESTEP_SETTING(Muon, eps, normal_float),
                                FUSESTEP_SETTING(Muon, ns_steps, iterations),
                                FUSESTEP_SETTING(Muon, adjust_lr, adjustment)};
    std::array<Field, single.size() + ns_schedule_names.size()> all{};
    std::ranges::copy(single, all.begin());
    for (std::size_t k = 0; k < ns_schedule_names.size(); ++k) {
      all[single.size() + k] = {{ns_schedule_names[k].data(), ns_schedule_names[k].size() - 1},
                                offsetof(Muon, ns_schedule) + k * sizeof(double),
                                Field::Kind::real,
                                limits::finite};
    }
    return all;
  }
  /// `eps` bounds the norm of a whole matrix, and the iteration makes up for a factor of hundreds.
  static double tiny_gradient(const Muon& rule) {
    return rule.eps == Muon{}.eps ? rule.eps / 1e6 : 0;
  }
  static constexpr StateArray state[] = {{.name = "first_moment"}};

  template <class Real>
  struct Step {
    Real momentum, rest, of_gradient, of_momentum, decay;
    double lr, least_norm;
    RateAdjustment adjustment;

    KOKKOS_INLINE_FUNCTION Step(const Muon& rule, std::int64_t /*step*/)
        : momentum(Real(rule.momentum)),
          rest(Real(1 - rule.momentum)),
          of_gradient(rule.nesterov ? rest : 0),
          of_momentum(rule.nesterov ? momentum : 1),
          decay(Real(rule.lr * rule.weight_decay)),
          lr(rule.lr),
          least_norm(rule.eps),
          adjustment(rule.adjust_lr) {}

    /// An element of the matrix that is made orthogonal.
    KOKKOS_FORCEINLINE_FUNCTION Real direction(Real gradient, Real (&moments)[1]) const {
      moments[0] = momentum * moments[0] + rest * gradient;
      return of_gradient * gradient + of_momentum * moments[0];
    }

    [[nodiscard]] KOKKOS_INLINE_FUNCTION double rate(double rows, double columns) const {
      switch (adjustment) {
        case RateAdjustment::original: return lr * Kokkos::sqrt(Kokkos::fmax(1.0, rows / columns));
        case RateAdjustment::match_rms_adamw:
          return lr * (0.2 * Kokkos::sqrt(Kokkos::fmax(rows, columns)));
        case RateAdjustment::spectral_unclamped: return lr * Kokkos::sqrt(rows / columns);
        default: return lr;
      }
    }
  };
};

}  // namespace fusestep::detail
