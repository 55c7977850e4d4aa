// SPDX-License-Identifier: Apache-2.0
#pragma once

// SOAP (Vyas et al., arXiv 2409.11321): Adam, in the eigenvectors of running means of G G^T and
// G^T G. As in NVIDIA's form, a gradient enters those before it is used. The KL form is that of Lin
// et al., arXiv 2509.03378.

/* table
[struct.Soap]
rule_name = "soap"
doc = """The settings of SOAP, which runs Adam in bases that it learns for each matrix. Vectors \
  take Adam's step. It needs Kokkos Kernels and LAPACK."""
[struct.Soap.fields]
lr = { default = 3e-3, limits = "non_negative" }
beta1 = { default = 0.95, limits = "below_one" }
beta2 = { default = 0.95, limits = "below_one" }
eps = { default = 1e-8, limits = "non_negative" }
weight_decay = { default = 0.0, limits = "non_negative" }
shampoo_beta = { default = 0.95, limits = "below_one", doc = """The share of the factors that \
  each step keeps, in [0, 1). The bases are their eigenvectors.""" }
precondition_frequency = { default = 10, limits = "positive_count", doc = """The bases are \
  renewed at a tensor's first update, and at each multiple of this.""" }
max_block_size = { default = 1024, fixed = true, limits = ["1", "16384", "1 to 16384"], doc = """A \
  matrix with a longer side is cut into blocks, each with its own bases.""" }
kl = { default = false, fixed = true, doc = """Uses the KL form, in which each factor sees the \
  gradient divided by the other.""" }
bias_correction = { default = true }
*/

#include "../settings/declared.hpp"
#include "adam_moments.hpp"
#include "declaration.hpp"
#include "soap_blocks.hpp"

#include <Kokkos_Core.hpp>

#include <type_traits>

namespace fusestep::detail {

struct SoapOnVectors {
  static constexpr StateArray state[] = {{.name = "first_moment"},
                                         {.name = "second_moment", .can_be_negative = false}};

  template <class Real>
  struct Step : SoapStep<Real> {
    using SoapStep<Real>::SoapStep;

    KOKKOS_FORCEINLINE_FUNCTION Real update(Real gradient, Real weight, Real (&moments)[2]) const {
      // The square of a larger gradient would overflow. NaN and infinity still spoil the weight.
      constexpr Real most = Real(std::is_same_v<Real, float> ? 0x1p62 : 0x1p510);
      const Real held = gradient > most ? most : gradient < -most ? -most : gradient;
      this->adam.advance(held + nan_unless_finite(gradient), moments[0], moments[1]);
      return this->moved(weight, this->adam.quotient(moments[0], moments[1]));
    }
  };
};

struct SoapRule : Declared<Soap> {
  using Forms = fusestep::Forms<SoapRule, SoapOnVectors>;
  [[nodiscard]] static int form(const TensorShape& shape) {
    const bool is_matrix = shape.axes == 2 || shape.long_axes >= 2;
    return is_matrix && !shape.is_complex && shape.rows * shape.columns > 0 ? 0 : 1;
  }

  static double tiny_gradient(const Soap& rule) {
    return rule.eps == Soap{}.eps ? rule.eps / 100 : 0;
  }
  /// In the order of SoapArrays.
  static constexpr StateArray state[] = {
      SoapOnVectors::state[0],
      SoapOnVectors::state[1],
      {.name = "row_basis", .extent = Extent::impl_row_squares},
      {.name = "row_factor", .extent = Extent::impl_row_squares},
      {.name = "column_basis", .extent = Extent::impl_column_squares},
      {.name = "column_factor", .extent = Extent::impl_column_squares},
      {.name = "gradient_size", .can_be_negative = false, .extent = Extent::impl_blocks}};

  template <class Real>
  using Step = SoapStep<Real>;

  struct TakeGradient {
    static constexpr Pass pass{.weight = Access::none, .state = Access::none};
    static constexpr Extras extras{.writes_matrix = true};

    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION static void apply(const Step<Real>& /*step*/,
                                                  FullCell<Real>& cell) {
      cell.matrix = cell.gradient;
    }
  };

  struct Precondition : MatrixPass {
    static constexpr bool waits_for_device = true;  // to learn whether new bases are due
    static std::int64_t max_block_size(const Soap& rule) { return rule.max_block_size; }
    /// With new bases every few steps.
    static double cost(double a, double b) {
      return 6 * a * b * (a + b) + 2 * (a * a * a + b * b * b);
    }

    template <class Real>
    static std::int64_t scratch_bytes(std::int64_t rows, std::int64_t columns) {
      Scratch scratch(1);
      [[maybe_unused]] const SoapRoom<Real> room(scratch, rows, columns);
      return scratch.bytes();
    }

    template <class Real>
    static void on_matrices(const Device& device, const Soap& rule, const MatrixBatch& batch) {
      for_each_run(device, batch.grid, batch.blocks, batch.blocks_per_tensor, batch.scratch,
                   [&](const Device& worker, const BlockRun& run) {
                     if (batch.members[run.first / batch.blocks_per_tensor].updates)
                       SoapBlocks<Real>(worker, batch, run).update(rule);
                   });
    }
  };

  struct Move {
    static constexpr Pass pass{
        .reads_gradient = false, .weight = Access::write, .state = Access::none};
    static constexpr Extras extras{.reads_matrix = true};

    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION static void apply(const Step<Real>& step, FullCell<Real>& cell) {
      cell.weight = step.moved(cell.weight, cell.matrix);
    }
  };

  using Passes = fusestep::Passes<TakeGradient, Precondition, Move>;
};

}  // namespace fusestep::detail
