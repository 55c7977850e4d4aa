// SPDX-License-Identifier: Apache-2.0
#pragma once

// Muon (Jordan et al., 2024), with the settings of torch.optim.Muon: a matrix moves along its
// momentum, made nearly orthogonal. The iteration runs in fp32 or fp64, where PyTorch's is in bf16.

/* table
[enum.RateAdjustment]
doc = "Muon's factor on `lr` for a matrix of r rows and c columns."
c = "adjust"
values.original = "sqrt(max(1, r / c))"
values.match_rms_adamw = "0.2 sqrt(max(r, c))"
values.spectral_unclamped = "sqrt(r / c)"
values.none = "1"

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
*/

#include "../device/launch.hpp"
#include "../linalg/newton_schulz.hpp"
#include "../settings/declared.hpp"
#include "declaration.hpp"

#include <Kokkos_Core.hpp>

#include <type_traits>

namespace fusestep::detail {

struct ListQuinticsKernel {
  static constexpr const char* label = "FuseStep::Muon::coefficients";
  const Muon* rule;
  Quintic* quintics;

  KOKKOS_FUNCTION void operator()(std::int64_t step) const {
    quintics[step] = of(step);
    quintics[step].a_times_next_a = of(step).a * of(step + 1).a;
  }

  [[nodiscard]] KOKKOS_FUNCTION Quintic of(std::int64_t step) const {
    if (step < std::int64_t{std::extent_v<decltype(Muon::ns_schedule)>}) {
      const double* row = rule->ns_schedule[step];
      if (row[0] != 0 || row[1] != 0 || row[2] != 0) return {row[0], row[1], row[2], 0};
    }
    return {rule->ns_a, rule->ns_b, rule->ns_c, 0};
  }
};

struct MuonRule : Declared<Muon> {
  /// `eps` bounds the norm of a whole matrix, and the iteration makes up for a factor of hundreds.
  static double tiny_gradient(const Muon& rule) {
    return rule.eps == Muon{}.eps ? rule.eps / 1e6 : 0;
  }
  static constexpr StateArray state[] = {{.name = "first_moment"}};

  template <class Real>
  struct Step {
    Real momentum, rest, of_gradient, of_momentum, decay;
    Real rate = 0;  ///< adjusted for the shape
    double lr;
    double norm;  ///< of the direction, but at least `eps`
    RateAdjustment adjustment;

    KOKKOS_INLINE_FUNCTION Step(const Muon& rule, std::int64_t /*step*/)
        : momentum(Real(rule.momentum)),
          rest(Real(1 - rule.momentum)),
          of_gradient(rule.nesterov ? rest : 0),
          of_momentum(rule.nesterov ? momentum : 1),
          decay(Real(rule.lr * rule.weight_decay)),
          lr(rule.lr),
          norm(rule.eps),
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
    static constexpr Pass pass{
        .weight = Access::none, .state = Access::write, .sums = {Sum::of_squares}};
    static constexpr Extras extras{.writes_matrix = true};

    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION static void apply(const Step<Real>& step, FullCell<Real>& cell) {
      cell.state[0] = step.momentum * cell.state[0] + step.rest * cell.gradient;
      cell.matrix = step.of_gradient * cell.gradient + step.of_momentum * cell.state[0];
      cell.terms[0] = cell.matrix;
    }

    template <class Real>
    KOKKOS_INLINE_FUNCTION static void finish(Step<Real>& step, Whole& tensor) {
      step.norm = Kokkos::fmax(Kokkos::sqrt(tensor.sums[0]), step.norm);
      step.rate = Real(step.lr * step.factor_for(tensor.rows, tensor.columns));
    }
  };

  /// Brings the singular values to at most 1, where the iteration converges.
  struct Normalise {
    static constexpr Pass pass{
        .reads_gradient = false, .weight = Access::none, .state = Access::none};
    static constexpr Extras extras{.reads_matrix = true, .writes_matrix = true};

    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION static void apply(const Step<Real>& step, FullCell<Real>& cell) {
      cell.matrix = Real(cell.matrix / step.norm - nan_unless_finite(step.norm));
    }
  };

  struct Orthogonalise : MatrixPass {
    template <class Real>
    static Real* on_matrices(const Device& device, const MatrixBatch<MuonRule, Real>& batch) {
      static_assert(100 * sizeof(Quintic) <= matrix_scratch_bytes);
      auto* quintics = static_cast<Quintic*>(batch.scratch);
      launch_each(device, batch.rule.ns_steps, ListQuinticsKernel{batch.rule_on_device, quintics});
      return orthogonalise(device, batch.shape, batch.count, batch.workspace, quintics,
                           batch.rule.ns_steps);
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

  using Passes = fusestep::Passes<FindDirection, Normalise, Orthogonalise, Move>;
};

}  // namespace fusestep::detail
