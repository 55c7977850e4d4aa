// SPDX-License-Identifier: Apache-2.0
#pragma once

// Adafactor (Shazeer and Stern, arXiv 1804.04235) as a rule of a program's own. For a matrix it
// keeps one mean square for each row and each column, and not one for each weight.

#include <fusestep/custom_rule.hpp>

#include <array>
#include <cstdint>
#include <string_view>

namespace example {

struct Adafactor {
  static constexpr std::string_view rule_name = "adafactor";
  double lr = 0.01;  ///< a share of the root mean square of the tensor's weights
  double decay_rate = 0.8;
  double clipping_threshold = 1;
  double eps = 1e-30;
  double least_scale = 1e-3;  ///< lets weights that start at zero move
  double weight_decay = 0;
  std::int64_t least_side = 128;  ///< of a matrix that is factored

  static constexpr auto settings() {
    namespace limits = fusestep::limits;
    return std::array{FUSESTEP_SETTING(Adafactor, lr, limits::non_negative),
                      FUSESTEP_SETTING(Adafactor, decay_rate, limits::up_to_one),
                      FUSESTEP_SETTING(Adafactor, clipping_threshold, limits::positive),
                      FUSESTEP_SETTING(Adafactor, eps, limits::normal_float),
                      FUSESTEP_SETTING(Adafactor, least_scale, limits::non_negative),
                      FUSESTEP_SETTING(Adafactor, weight_decay, limits::non_negative),
                      FUSESTEP_SETTING(Adafactor, least_side, limits::count, fusestep::fixed)};
  }

  using Access = fusestep::Access;
  using Extent = fusestep::Extent;
  using Pass = fusestep::Pass;
  using Sum = fusestep::Sum;

  template <class Real>
  struct Step {
    double share;  ///< of this step's square in the mean square
    double lr, clipping_threshold, least_scale;
    Real eps, kept;
    // The passes set these.
    Real root_of_mean_row = 0;
    Real rate = 0;

    KOKKOS_INLINE_FUNCTION Step(const Adafactor& rule, std::int64_t step)
        : share(Kokkos::pow(static_cast<double>(step), -rule.decay_rate)),
          lr(rule.lr),
          clipping_threshold(rule.clipping_threshold),
          least_scale(rule.least_scale),
          eps(Real(rule.eps)),
          kept(Real(1 - rule.lr * rule.weight_decay)) {}
  };

  /// Scales the rate to the weights, and lowers it if the direction is too long.
  template <class Form>
  struct ChooseRate {
    static constexpr Pass pass{.sums = {Sum::of_squares, Sum::of_squares}};

    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION static void apply(const Step<Real>& step,
                                                  fusestep::Cell<Real>& cell) {
      cell.terms[0] = Kokkos::isinf(cell.weight) ? 0 : cell.weight;  // such as a masked logit
      cell.terms[1] = Form::direction(step, cell);
    }

    template <class Real>
    KOKKOS_INLINE_FUNCTION static void finish(Step<Real>& step, fusestep::Whole& tensor) {
      const double size = tensor.rows * tensor.columns;
      const double scale = Kokkos::fmax(Kokkos::sqrt(tensor.sums[0] / size), step.least_scale);
      const double excess = Kokkos::sqrt(tensor.sums[1] / size) / step.clipping_threshold;
      step.rate = Real(step.lr * scale / (excess < 1 ? 1 : excess));
    }
  };

  template <class Form>
  struct Move {
    static constexpr Pass pass{.weight = Access::write};

    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION static void apply(const Step<Real>& step,
                                                  fusestep::Cell<Real>& cell) {
      cell.weight = step.kept * cell.weight - step.rate * Form::direction(step, cell);
    }
  };

  struct Factored {
    static constexpr fusestep::StateArray state[] = {
        {.name = "row_squares", .can_be_negative = false, .extent = Extent::rows},
        {.name = "column_squares", .can_be_negative = false, .extent = Extent::columns}};
    template <class Real>
    using Step = Adafactor::Step<Real>;

    struct AddUpSquares {
      static constexpr Pass pass{.weight = Access::none, .state = Access::none, .sums_lines = true};

      template <class Real>
      KOKKOS_FORCEINLINE_FUNCTION static void apply(const Step<Real>& step,
                                                    fusestep::Cell<Real>& cell) {
        cell.line_term = cell.gradient * cell.gradient + step.eps;
      }
    };

    struct AverageRows {
      static constexpr Pass pass{
          .over = Extent::rows, .state = Access::write, .sums = {Sum::of_terms}};

      template <class Real>
      KOKKOS_INLINE_FUNCTION static void apply(const Step<Real>& step, fusestep::Line& row) {
        row.state[0] = (1 - step.share) * row.state[0] + step.share * row.sum / row.length;
        row.terms[0] = row.state[0];
      }

      template <class Real>
      KOKKOS_INLINE_FUNCTION static void finish(Step<Real>& step, fusestep::Whole& tensor) {
        step.root_of_mean_row = Real(Kokkos::sqrt(tensor.sums[0] / tensor.rows));
      }
    };

    struct AverageColumns {
      static constexpr Pass pass{.over = Extent::columns, .state = Access::write};

      template <class Real>
      KOKKOS_INLINE_FUNCTION static void apply(const Step<Real>& step, fusestep::Line& column) {
        column.state[1] =
            (1 - step.share) * column.state[1] + step.share * column.sum / column.length;
      }
    };

    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION static Real direction(const Step<Real>& step,
                                                      const fusestep::Cell<Real>& cell) {
      return cell.gradient * step.root_of_mean_row /
             (Kokkos::sqrt(cell.state[0]) * Kokkos::sqrt(cell.state[1]));
    }

    using Passes = fusestep::Passes<AddUpSquares, AverageRows, AverageColumns, ChooseRate<Factored>,
                                    Move<Factored>>;
  };

  /// For vectors and small matrices.
  struct Unfactored {
    static constexpr fusestep::StateArray state[] = {{.name = "squares", .can_be_negative = false}};
    template <class Real>
    using Step = Adafactor::Step<Real>;

    struct AverageSquares {
      static constexpr Pass pass{.weight = Access::none, .state = Access::write};

      template <class Real>
      KOKKOS_FORCEINLINE_FUNCTION static void apply(const Step<Real>& step,
                                                    fusestep::Cell<Real>& cell) {
        cell.state[0] = Real(1 - step.share) * cell.state[0] +
                        Real(step.share) * (cell.gradient * cell.gradient + step.eps);
      }
    };

    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION static Real direction(const Step<Real>& /*step*/,
                                                      const fusestep::Cell<Real>& cell) {
      return cell.gradient / Kokkos::sqrt(cell.state[0]);
    }

    using Passes = fusestep::Passes<AverageSquares, ChooseRate<Unfactored>, Move<Unfactored>>;
  };

  using Forms = fusestep::Forms<Factored, Unfactored>;

  [[nodiscard]] int form(const fusestep::TensorShape& shape) const {
    const bool is_large = shape.rows >= least_side && shape.columns >= least_side;
    return shape.axes >= 2 && !shape.is_complex && is_large ? 0 : 1;
  }
};

}  // namespace example
