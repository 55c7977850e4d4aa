// SPDX-License-Identifier: Apache-2.0
#pragma once

// Muon (Jordan et al., 2024), with the settings of torch.optim.Muon: a matrix moves along its
// momentum, made nearly orthogonal.

/* table
[enum.RateAdjustment]
doc = "Muon's factor on `lr` for a matrix of r rows and c columns."
c = "adjust"
values.original = "sqrt(max(1, r / c))"
values.match_rms_adamw = "0.2 sqrt(max(r, c))"
values.spectral_unclamped = "sqrt(r / c)"
values.none = "1"

[enum.Products]
doc = "The precision of Muon's matrix products. fp64 weights always get `full`."
values.automatic = "bf16 if the hardware multiplies it and no side is below 64, or else full."
values.full = "fp32, or fp64 for fp64 weights."
values.bfloat16 = "bf16 with sums in fp32, as in PyTorch, also where that is slower."

[struct.Muon]
rule_name = "muon"
doc = "The settings of Muon, which orthogonalises each matrix's update. It needs Kokkos Kernels."
[struct.Muon.fields]
lr = { default = 1e-3, limits = "non_negative" }
weight_decay = { default = 0.0, limits = "non_negative" }
momentum = { default = 0.95, limits = "below_one", doc = """The share of the moment that each \
  step keeps, in [0, 1).""" }
nesterov = { default = true }
ns_a = { default = 3.4445, limits = "finite", doc = """The first of the three coefficients of \
  the Newton-Schulz iteration.""" }
ns_b = { default = -4.775, limits = "finite" }
ns_c = { default = 2.0315, limits = "finite" }
eps = { default = 1e-7, limits = "normal_float", doc = """A matrix is divided by its norm, or by \
  this if that is larger. It must be above 0.""" }
ns_steps = { default = 5, limits = ["0", "99", "a count below 100"], doc = """The number of \
  iterations, below 100. A captured graph keeps the number that it had.""" }
adjust_lr = { type = "RateAdjustment", default = "original", doc = """Chooses a factor on the \
  learning rate that depends on the matrix's shape.""" }
ns_schedule = { default = 0.0, extents = [16, 3], limits = "finite", doc = """The three \
  coefficients for each iteration. Three zeros stand for ns_a, ns_b and ns_c.""" }
products = { type = "Products", default = "automatic", doc = """The precision of the matrix \
  products. A captured graph keeps the one that it had.""" }
*/

#include "../device/launch.hpp"
#include "../linalg/newton_schulz.hpp"
#include "../linalg/products.hpp"
#include "../settings/declared.hpp"
#include "../settings/fields.hpp"
#include "declaration.hpp"

#include <Kokkos_Core.hpp>

#include <algorithm>
#include <type_traits>

namespace fusestep::detail {

struct ListQuinticsKernel {
  static constexpr const char* label = "FuseStep::Muon::coefficients";
  const Muon* rule;
  Quintic* quintics;

  KOKKOS_FUNCTION void operator()(std::int64_t step) const {
    quintics[step] = {rule->ns_a, rule->ns_b, rule->ns_c};
    if (step >= std::int64_t{std::extent_v<decltype(Muon::ns_schedule)>}) return;
    const double* row = rule->ns_schedule[step];
    if (row[0] != 0 || row[1] != 0 || row[2] != 0) quintics[step] = {row[0], row[1], row[2]};
  }
};

struct MuonRule : Declared<Muon> {
  /// `eps` bounds the norm of a whole matrix, and the iteration makes up for a factor of hundreds.
  static double tiny_gradient(const Muon& rule) {
    return rule.eps == Muon{}.eps ? rule.eps / 1e6 : 0;
  }
  static NamedNumbers former_settings() {
    return {{"products", static_cast<std::int64_t>(Products::full)}};
  }
  static constexpr StateArray state[] = {{.name = "first_moment"}};

  template <class Real>
  struct Step {
    Real momentum, rest, of_gradient, of_momentum, decay;
    Real rate = 0;  ///< adjusted for the shape
    double lr;
    RateAdjustment adjustment;

    KOKKOS_INLINE_FUNCTION Step(const Muon& rule, std::int64_t /*step*/)
        : momentum(Real(rule.momentum)),
          rest(Real(1 - rule.momentum)),
          of_gradient(rule.nesterov ? rest : 0),
          of_momentum(rule.nesterov ? momentum : 1),
          decay(Real(rule.lr * rule.weight_decay)),
          lr(rule.lr),
          adjustment(rule.adjust_lr) {}

    [[nodiscard]] KOKKOS_INLINE_FUNCTION double factor_for(double rows, double columns) const {
      switch (adjustment) {
        case RateAdjustment::original: return Kokkos::sqrt(Kokkos::fmax(1.0, rows / columns));
        case RateAdjustment::match_rms_adamw:
          return 0.2 * Kokkos::sqrt(Kokkos::fmax(rows, columns));
        case RateAdjustment::spectral_unclamped: return Kokkos::sqrt(rows / columns);
        default: return 1;
      }
    }
  };

  struct FindDirection {
    static constexpr Pass pass{.weight = Access::none, .state = Access::write};
    static constexpr Extras extras{.writes_matrix = true};

    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION static void apply(const Step<Real>& step, FullCell<Real>& cell) {
      cell.state[0] = step.momentum * cell.state[0] + step.rest * cell.gradient;
      cell.matrix = step.of_gradient * cell.gradient + step.of_momentum * cell.state[0];
    }

    template <class Real>
    KOKKOS_INLINE_FUNCTION static void finish(Step<Real>& step, Whole& tensor) {
      step.rate = Real(step.lr * step.factor_for(tensor.rows, tensor.columns));
    }
  };

  struct Orthogonalise : MatrixPass {
    static double cost(double side, double length) {
      return side * side * (9 * length + 11 * side);
    }

    template <class Real>
    static std::int64_t scratch_bytes(std::int64_t rows, std::int64_t columns) {
      return newton_schulz_bytes<Real>(rows, columns);
    }

    template <class Real>
    static void on_matrices(const Device& device, const Muon& rule, const MatrixBatch& batch) {
      static_assert(100 * sizeof(Quintic) <= matrix_constants_bytes);
      auto* quintics = static_cast<Quintic*>(batch.constants);
      const auto* on_device = static_cast<const Muon*>(batch.settings_on_device);
      launch_each(device, rule.ns_steps, ListQuinticsKernel{on_device, quintics});
      // On smaller matrices bf16 would gain no time.
      const bool gains =
          std::min(batch.grid.rows, batch.grid.columns) >= 64 && multiplies_bfloat16(device);
      const NewtonSchulz iteration{
          quintics, &on_device->eps, rule.ns_steps,
          rule.products == Products::bfloat16 || (rule.products == Products::automatic && gains)};
      for_each_run(device, batch.grid, batch.blocks, batch.grid.blocks(), batch.scratch,
                   [&](const Device& worker, const BlockRun& run) {
                     const BlocksOf<Real> matrices{static_cast<Real*>(batch.values),
                                                   batch.first_element, run.first, batch.grid};
                     orthogonalise(worker, matrices, run, iteration);
                   });
    }
  };

  struct Move {
    static constexpr Pass pass{
        .reads_gradient = false, .weight = Access::write, .state = Access::none};
    static constexpr Extras extras{.reads_matrix = true};

    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION static void apply(const Step<Real>& step, FullCell<Real>& cell) {
      cell.weight -= step.rate * cell.matrix + step.decay * finite_part(cell.weight);
    }
  };

  using Passes = fusestep::Passes<FindDirection, Orthogonalise, Move>;
};

}  // namespace fusestep::detail
