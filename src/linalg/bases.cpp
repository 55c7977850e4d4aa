// SPDX-License-Identifier: Apache-2.0
#include "linalg/bases.hpp"

#include "linalg/blocks.hpp"
#include "linalg/cpu_libraries.hpp"
#include "linalg/products.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

namespace fusestep::detail {
namespace {

template <class Real>
void turn_one(const MatrixRun<Real>& squares, const Turn<Real>& turn, std::int64_t matrix,
              Accuracy accuracy) {
  const std::int64_t side = squares.rows;
  const std::span order(turn.order.column(matrix, 0), static_cast<std::size_t>(side));
  std::iota(order.begin(), order.end(), 0);
  const auto diagonal = [&](std::int32_t k) { return squares.column(matrix, k)[k]; };
  Real* basis = turn.basis.column(matrix, 0);
  if (!std::ranges::all_of(order, [](Real x) { return std::isfinite(x); }, diagonal)) {
    std::fill_n(basis, side * side, std::numeric_limits<Real>::quiet_NaN());
    return;
  }
  // With its largest element near 1, a square gives the same basis in any units.
  const Real largest = std::max(diagonal(*std::ranges::max_element(order, {}, diagonal)),
                                std::numeric_limits<Real>::min());
  const Real scale = std::ldexp(Real(1), -std::ilogb(largest));
  const auto copy_columns = [&] {
    for (std::int64_t k = 0; k < side; ++k) {
      const Real* column = squares.column(matrix, order[k]);
      std::transform(column, column + side, basis + k * side,
                     [&](Real x) { return kept_in_state(x * scale, true); });
    }
  };
  if (accuracy == Accuracy::eigenvectors) {
    copy_columns();
    if (replace_by_eigenvectors(basis, side)) {
      for (std::int64_t k = 0; k < side / 2; ++k)
        std::swap_ranges(basis + k * side, basis + (k + 1) * side, basis + (side - 1 - k) * side);
      return;
    }
  }
  std::ranges::stable_sort(order, std::ranges::greater(), diagonal);
  copy_columns();
  replace_by_q(basis, side);
}

template <class Real>
struct FixedFactors {
  double of_first, of_identity;

  KOKKOS_FORCEINLINE_FUNCTION Combination<Real> operator()(std::int64_t /*matrix*/) const {
    return {Real(of_first), 0, Real(of_identity)};
  }
};

template <class Number>
std::int64_t span_in_bytes(const MatrixRun<Number>& run) {
  return ((run.count - 1) * run.room + (run.columns - 1) * run.stride + run.rows) *
         std::int64_t{sizeof(Number)};
}

}  // namespace

template <class Real>
void find_turn(const Device& device, const Turn<Real>& turn, const MatrixRun<Real>& squares,
               Accuracy accuracy) {
  if (device.host_reaches_memory()) {
    return share_out(device, squares.count,
                     [&](std::int64_t matrix, int) { turn_one(squares, turn, matrix, accuracy); });
  }
  const Device host(Kokkos::DefaultHostExecutionSpace(), {});
  const std::int64_t square_bytes = round_up(span_in_bytes(squares), 64);
  Scratch counter(squares.count);
  [[maybe_unused]] const Turn<Real> counted(counter, squares.rows);
  const Buffer memory = host.allocate("FuseStep::linalg::bases", square_bytes + counter.bytes());
  MatrixRun<Real> copies = squares;
  copies.data = reinterpret_cast<Real*>(memory.get());
  Scratch scratch(squares.count, memory.get() + square_bytes);
  const Turn<Real> found(scratch, squares.rows);

  device.download(copies.data, squares.data, span_in_bytes(squares));
  find_turn(host, found, copies, accuracy);
  device.upload(turn.basis.data, found.basis.data, span_in_bytes(found.basis));
  device.upload(turn.order.data, found.order.data, span_in_bytes(found.order));
}

template <class Real>
void apply_turn(const Device& device, const Turn<Real>& turn, const MatrixRun<Real>& bases,
                const MatrixRun<Real>& squares, bool restores, const MatrixRun<Real> (&room)[2]) {
  multiply(device, room[0], squares, turn.basis);
  multiply(device, squares, transposed(turn.basis), room[0], Symmetry::symmetric);
  multiply(device, room[0], bases, turn.basis);
  if (!restores) return combine(device, bases, room[0], room[0], FixedFactors<Real>{1, 0});
  // One step of Newton and Schulz: U (3 I - U^T U) / 2.
  multiply(device, room[1], transposed(room[0]), room[0], Symmetry::symmetric);
  combine(device, room[1], room[1], room[1], FixedFactors<Real>{-0.5, 1.5});
  multiply(device, bases, room[0], room[1]);
}

template void find_turn(const Device&, const Turn<float>&, const MatrixRun<float>&, Accuracy);
template void find_turn(const Device&, const Turn<double>&, const MatrixRun<double>&, Accuracy);
template void apply_turn(const Device&, const Turn<float>&, const MatrixRun<float>&,
                         const MatrixRun<float>&, bool, const MatrixRun<float> (&)[2]);
template void apply_turn(const Device&, const Turn<double>&, const MatrixRun<double>&,
                         const MatrixRun<double>&, bool, const MatrixRun<double> (&)[2]);

}  // namespace fusestep::detail
