// SPDX-License-Identifier: Apache-2.0
#pragma once

// SOAP's work on the blocks of one tensor. The factors and the moments are kept in the present
// bases, where the factors are nearly diagonal. So the KL form needs no further products.

#include "../linalg/bases.hpp"
#include "../linalg/block_copies.hpp"
#include "../linalg/products.hpp"
#include "adam_moments.hpp"
#include "declaration.hpp"

#include <fusestep/rules.hpp>

#include <Kokkos_Core.hpp>

#include <algorithm>
#include <cstdint>
#include <type_traits>

namespace fusestep::detail {

struct SoapArrays {
  enum : std::uint8_t { first, second, row_basis, row_factor, column_basis, column_factor, size };
};

template <class Real>
struct SoapStep {
  AdamMoments<Real> adam;
  Real rate, decay;
  Real largest_ratio;  ///< see AdamInBases
  double eps, corrected_eps;
  double factor_rate;  ///< the share of this gradient in the factors
  double size_decay;   ///< no part of the state decays more slowly

  KOKKOS_INLINE_FUNCTION SoapStep(const Soap& rule, std::int64_t step)
      : SoapStep(rule, BiasCorrections(rule, step), static_cast<double>(step)) {}

  KOKKOS_INLINE_FUNCTION SoapStep(const Soap& rule, BiasCorrections corrections, double step)
      : adam(rule, corrections),
        rate(Real(rule.lr * corrections.of_step)),
        decay(Real(rule.lr * rule.weight_decay)),
        largest_ratio(Real(10 / corrections.of_step)),
        eps(rule.eps),
        corrected_eps(rule.eps * corrections.of_eps),
        factor_rate((1 - rule.shampoo_beta) /
                    (rule.bias_correction ? 1 - Kokkos::pow(rule.shampoo_beta, step) : 1)),
        size_decay(Kokkos::fmax(Kokkos::fmax(rule.beta1, 0.5),
                                Kokkos::sqrt(Kokkos::fmax(rule.beta2, rule.shampoo_beta)))) {}

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Real moved(Real weight, Real direction) const {
    return weight - (rate * direction + decay * finite_part(weight));
  }
};

/// A block's state is kept in a unit near the size of its gradients, so that no square overflows.
/// The unit is a power of 2^48, and so it is 1 for all ordinary gradients.
template <class Real>
struct alignas(32) SoapUnit {
  double inverse;
  Real of_former;  ///< turns the state from its former unit into this one
  Real eps, corrected_eps;

  KOKKOS_INLINE_FUNCTION static double for_size(double size) {
    if (size == 0) return 1;
    const double power = Kokkos::floor((Kokkos::logb(size) + 24) / 48);
    return Kokkos::exp2(48 * Kokkos::clamp(power, -20.0, 20.0));
  }

  /// The least result hides what squares lose by underflow.
  [[nodiscard]] KOKKOS_INLINE_FUNCTION Real eps_in_unit(double given) const {
    constexpr bool is_single = std::is_same_v<Real, float>;
    return Real(Kokkos::clamp(given * inverse, is_single ? 0x1p-62 : 0x1p-500,
                              is_single ? 0x1p100 : 0x1p900));
  }
};

/// Chooses each block's unit, and starts bases that are still zeros as the identity.
template <class Real>
struct StartSoapBlock {
  const SoapStep<Real>* step;
  double* sizes;
  MatrixRun<SoapUnit<Real>> units;
  MatrixRun<Real> bases[2];

  KOKKOS_FUNCTION void operator()(std::int64_t block, double largest) const {
    const double former = SoapUnit<Real>::for_size(sizes[block]);
    sizes[block] = Kokkos::fmax(largest, step->size_decay * sizes[block]);
    SoapUnit<Real>& unit = *units.column(block, 0);
    unit.inverse = 1 / SoapUnit<Real>::for_size(sizes[block]);
    unit.of_former = Real(Kokkos::fmin(former * unit.inverse, 0x1p48));
    unit.eps = unit.eps_in_unit(step->eps);
    unit.corrected_eps = unit.eps_in_unit(step->corrected_eps);
    for (const MatrixRun<Real>& basis : bases) {
      std::int64_t zeros = 0;
      while (zeros < basis.rows && basis.column(block, 0)[zeros] == 0) ++zeros;
      for (std::int64_t k = 0; zeros == basis.rows && k < basis.rows; ++k)
        basis.column(block, k)[k] = 1;
    }
  }
};

template <class Real>
struct IntoSoapUnit {
  MatrixRun<SoapUnit<Real>> units;

  KOKKOS_FORCEINLINE_FUNCTION double operator()(std::int64_t block) const {
    return units.column(block, 0)->inverse;
  }
};

/// For the KL form: the gradient divided by the diagonal of each factor, and by its length.
template <class Real>
struct DivideByFactors {
  static constexpr const char* label = "FuseStep::Soap::divide";
  MatrixRun<Real> gradient, by_left, by_right, left, right;
  MatrixRun<SoapUnit<Real>> units;

  FUSESTEP_FLAT_FUNCTION void operator()(const ColumnPart& part) const {
    const auto [block, column, rows] = part;
    const SoapUnit<Real> unit = *units.column(block, 0);
    const auto divisor = [unit](Real diagonal) {
      return diagonal * unit.of_former > unit.eps ? diagonal * unit.of_former : unit.eps;
    };
    const Real of_column = 1 / divisor(right.column(block, column)[column]) / Real(right.rows);
    const Real of_rows = 1 / Real(left.rows);
    const Real* values = gradient.column(block, column);
    const Real* diagonal = left.column(block, 0);
    const std::int64_t step = left.stride + 1;
    Real* first = by_left.column(block, column);
    Real* second = by_right.column(block, column);
    part.each([&](std::int64_t row) {
      first[row] = values[row] / divisor(diagonal[row * step]) * of_rows;
      second[row] = values[row] * of_column;
    });
  }
};

template <class Real>
struct SoapFactorMean {
  const SoapStep<Real>* step;
  MatrixRun<SoapUnit<Real>> units;
  std::int64_t power;  ///< of the gradient's unit in a factor's

  KOKKOS_FORCEINLINE_FUNCTION Combination<Real> operator()(std::int64_t block) const {
    const Real ratio = units.column(block, 0)->of_former;
    return {Real(1 - step->factor_rate) * ratio * (power == 2 ? ratio : 1), Real(step->factor_rate),
            0};
  }
};

/// The second moments follow their vectors to the new places.
template <class Real>
struct ReorderMoments {
  static constexpr const char* label = "FuseStep::Soap::reorder";
  BlocksOf<Real> target;
  MatrixRun<Real> source;
  MatrixRun<std::int32_t> of_rows, of_columns;

  FUSESTEP_FLAT_FUNCTION void operator()(const ColumnPart& part) const {
    Real* to = target.column(part.matrix, part.column);
    const Real* from = source.column(part.matrix, of_columns.column(part.matrix, 0)[part.column]);
    const std::int32_t* order = of_rows.column(part.matrix, 0);
    part.each(target.grid.row_stride,
              [&](std::int64_t row, std::int64_t at) { to[at] = from[order[row]]; });
  }
};

/// Replaces the gradient by Adam's ratio. Where a factor is singular, a new basis may turn the
/// first moment to where the second is 0, so the ratio has a limit. An oblong block's longer factor
/// starts out singular, and its limit is 10, which Adam alone does not reach with the usual betas.
/// That of a square is 1,000, so that a well-conditioned one follows the published method.
template <class Real>
struct AdamInBases {
  static constexpr const char* label = "FuseStep::Soap::adam";
  MatrixRun<Real> gradient;
  BlocksOf<Real> first_moments;
  Real* second_moments;
  const SoapStep<Real>* step;
  MatrixRun<SoapUnit<Real>> units;

  FUSESTEP_FLAT_FUNCTION void operator()(const ColumnPart& part) const {
    const SoapUnit<Real> unit = *units.column(part.matrix, 0);
    AdamMoments<Real> adam = step->adam;
    adam.beta1 *= unit.of_former;
    adam.beta2 *= unit.of_former * unit.of_former;
    adam.eps = unit.corrected_eps;
    adam.has_floor = false;
    const Real most = step->largest_ratio * (gradient.rows == gradient.columns ? 100 : 1);
    Real* values = gradient.column(part.matrix, part.column);
    Real* firsts = first_moments.column(part.matrix, part.column);
    Real* seconds = second_moments + (firsts - first_moments.array);
    part.each(first_moments.grid.row_stride, [&](std::int64_t row, std::int64_t at) {
      Real first = firsts[at], second = seconds[at];
      adam.advance(values[row], first, second);
      firsts[at] = kept_in_state(first, true);
      seconds[at] = kept_in_state(second, false);
      const Real ratio = adam.quotient(first, second);
      values[row] = ratio > most ? most : ratio < -most ? -most : ratio;
    });
  }
};

template <class Real>
struct SoapRoom {
  MatrixRun<Real> gradient, spare[2], squares[2];
  Turn<Real> turns[2];
  MatrixRun<double> column_sizes;
  MatrixRun<SoapUnit<Real>> units;

  SoapRoom(Scratch& scratch, std::int64_t rows, std::int64_t columns)
      : gradient(scratch.take<Real>(rows, columns)),
        spare{scratch.take<Real>(rows, columns), scratch.take<Real>(rows, columns)},
        squares{scratch.take<Real>(std::max(rows, columns), std::max(rows, columns)),
                scratch.take<Real>(std::max(rows, columns), std::max(rows, columns))},
        turns{{scratch, rows}, {scratch, columns}},
        column_sizes(scratch.take<double>(1, columns)),
        units(scratch.take<SoapUnit<Real>>(1)) {}

  [[nodiscard]] MatrixRun<Real> square(int which, std::int64_t side) const {
    return {squares[which].data, gradient.count, side, side, side, squares[which].room};
  }
};

/// One run of blocks. Side 0 is that of the rows in its BlockGrid, and side 1 that of the columns.
template <class Real>
class SoapBlocks {
 public:
  SoapBlocks(const Device& device, const MatrixBatch& batch, const BlockRun& run)
      : device_(device),
        batch_(batch),
        run_(run),
        tensor_(run.first / batch.blocks_per_tensor),
        member_(batch.members[tensor_]),
        step_(static_cast<const SoapStep<Real>*>(member_.step)),
        scratch_(run.count, run.scratch),
        room_(scratch_, run.rows, run.columns),
        bases_{squares(SoapArrays::row_basis, 0), squares(SoapArrays::row_basis, 1)},
        factors_{squares(SoapArrays::row_factor, 0), squares(SoapArrays::row_factor, 1)} {}

  /// Replaces the gradient among the batch's values by the direction of the step.
  void update(const Soap& rule) const {
    const BlocksOf<Real> values{static_cast<Real*>(batch_.values), batch_.first_element, run_.first,
                                batch_.grid};
    double* sizes = static_cast<double*>(member_.arrays[SoapArrays::size]) + place_in_state();
    fold_blocks<LargestMagnitude>(
        device_, values, run_.rows, room_.column_sizes,
        StartSoapBlock<Real>{step_, sizes, room_.units, {bases_[0], bases_[1]}});
    gather_blocks(device_, room_.gradient, values, IntoSoapUnit<Real>{room_.units});
    rotate(room_.gradient, bases_[0], bases_[1]);
    update_factors(rule.kl);
    if (member_.steps == 1 || member_.steps % rule.precondition_frequency == 0)
      renew_bases(member_.steps / rule.precondition_frequency % 16 == 15);
    launch_over(device_, room_.gradient,
                AdamInBases<Real>{room_.gradient, moments(SoapArrays::first),
                                  moments(SoapArrays::second).array, step_, room_.units});
    multiply(device_, room_.spare[0], bases_[0], room_.gradient);
    multiply(device_, room_.gradient, room_.spare[0], transposed(bases_[1]));
    scatter_blocks(device_, values, room_.gradient);
  }

 private:
  [[nodiscard]] std::int64_t place_in_state() const {
    return run_.first % batch_.blocks_per_tensor - batch_.blocks.begin;
  }

  /// `of_rows` is the array for the tensor's rows, which the grid may see as its columns.
  [[nodiscard]] MatrixRun<Real> squares(int of_rows, int side) const {
    constexpr int to_columns = SoapArrays::column_basis - SoapArrays::row_basis;
    void* array = member_.arrays[of_rows + (side == batch_.grid.is_transposed ? 0 : to_columns)];
    const std::int64_t stride = side == 0 ? batch_.grid.height : batch_.grid.width;
    const std::int64_t length = side == 0 ? run_.rows : run_.columns;
    return {static_cast<Real*>(array) + place_in_state() * stride * stride,
            run_.count,
            length,
            length,
            stride,
            stride * stride};
  }

  [[nodiscard]] BlocksOf<Real> moments(int array) const {
    return {static_cast<Real*>(member_.arrays[array]),
            batch_.first_element + tensor_ * batch_.tensor_room, run_.first, batch_.grid};
  }

  void rotate(const MatrixRun<Real>& matrices, const MatrixRun<Real>& left,
              const MatrixRun<Real>& right) const {
    multiply(device_, room_.spare[0], transposed(left), matrices);
    multiply(device_, matrices, room_.spare[0], right);
  }

  void update_factors(bool kl) const {
    const MatrixRun<Real>& gradient = room_.gradient;
    if (kl) {
      launch_over(device_, gradient,
                  DivideByFactors<Real>{gradient, room_.spare[0], room_.spare[1], factors_[0],
                                        factors_[1], room_.units});
    }
    for (const int side : {0, 1}) {
      const MatrixRun<Real> product = room_.square(0, factors_[side].rows);
      multiply(device_, product, Factor<Real>{kl ? room_.spare[1 - side] : gradient, side == 1},
               Factor<Real>{gradient, side == 0}, Symmetry::symmetric);
      combine(device_, factors_[side], factors_[side], product,
              SoapFactorMean<Real>{step_, room_.units, kl ? 1 : 2});
    }
  }

  void renew_bases(bool restores) const {
    const auto& turns = room_.turns;
    for (const int side : {0, 1}) {
      const std::int64_t length = factors_[side].rows;
      find_turn(device_, turns[side], factors_[side],
                member_.steps == 1 ? Accuracy::eigenvectors : Accuracy::one_iteration);
      apply_turn(device_, turns[side], bases_[side], factors_[side], restores,
                 {room_.square(0, length), room_.square(1, length)});
    }
    rotate(room_.gradient, turns[0].basis, turns[1].basis);
    const MatrixRun<Real>& copy = room_.spare[1];
    gather_blocks(device_, copy, moments(SoapArrays::first), Unscaled{});
    rotate(copy, turns[0].basis, turns[1].basis);
    scatter_blocks(device_, moments(SoapArrays::first), copy);
    gather_blocks(device_, copy, moments(SoapArrays::second), Unscaled{});
    launch_over(
        device_, copy,
        ReorderMoments<Real>{moments(SoapArrays::second), copy, turns[0].order, turns[1].order});
  }

  const Device& device_;
  const MatrixBatch& batch_;
  BlockRun run_;
  std::int64_t tensor_;
  const MatrixMember& member_;
  const SoapStep<Real>* step_;
  Scratch scratch_;
  SoapRoom<Real> room_;
  MatrixRun<Real> bases_[2], factors_[2];
};

}  // namespace fusestep::detail
