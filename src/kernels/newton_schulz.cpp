// SPDX-License-Identifier: Apache-2.0
#include "kernels/newton_schulz.hpp"

#include "device/launch.hpp"
#include "kernels/products.hpp"

#include <utility>

namespace fusestep::detail {
namespace {

template <class Real>
struct TransposeKernel {
  static constexpr const char* label = "FuseStep::Muon::transpose";
  Matrices<Real> source;
  Real* target;

  KOKKOS_FUNCTION void operator()(std::int64_t index) const {
    const std::int64_t size = source.rows * source.columns;
    const std::int64_t start = index / size * source.room;
    const std::int64_t i = index % size;
    target[start + i] = source.data[start + i / source.columns + i % source.columns * source.rows];
  }
};

/// Afterwards `matrices` are their transposes, and `spare` is room for others of that shape.
template <class Real>
void transpose(const Device& device, std::int64_t count, Matrices<Real>& matrices,
               Matrices<Real>& spare) {
  launch_each(device, count * matrices.rows * matrices.columns,
              TransposeKernel<Real>{matrices, spare.data});
  std::swap(matrices.data, spare.data);
  std::swap(matrices.rows, matrices.columns);
  std::swap(spare.rows, spare.columns);
}

}  // namespace

template <class Real>
Real* orthogonalise(const Device& device, const MatrixShape& shape, std::int64_t count,
                    Real* workspace, const Muon* settings, std::int64_t steps) {
  // Read as column-major, a row-major matrix is its transpose, whose result is the transposed one.
  const std::int64_t rows = shape.is_row_major ? shape.columns : shape.rows;
  const std::int64_t side = shape.short_side();
  const auto take = [&](std::int64_t height, std::int64_t width, std::int64_t room) {
    return Matrices<Real>{std::exchange(workspace, workspace + count * room), height, width, room};
  };
  Matrices<Real> x = take(rows, shape.size() / rows, shape.matrix_room());
  Matrices<Real> next = take(x.rows, x.columns, x.room);
  const Matrices<Real> gram = take(side, side, shape.square_room());
  const Matrices<Real> first = take(side, side, gram.room);
  const Matrices<Real> second = take(side, side, gram.room);

  // On a device, Kokkos Kernels sums the Gram matrix of a tall, thin one with atomic additions,
  // whose order changes from run to run.
  const bool transposes = x.rows > x.columns && !device.is_host();
  if (transposes) transpose(device, count, x, next);
  const bool is_wide = x.rows <= x.columns;

  // All squares here are symmetric and commute, so their products are symmetric too. The form with
  // a transpose is the faster.
  const auto multiply_squares = [&](Matrices<Real> a, Matrices<Real> b, Matrices<Real> result,
                                    Polynomial polynomial = {}) {
    multiply<Real>(device,
                   {a, b, result, count, polynomial, Transposed::second, Symmetry::symmetric});
  };
  // The Gram form takes a second iteration on the short side alone. A third would lose accuracy,
  // since rounding errors in A grow as the square of those in X.
  const bool is_oblong = 4 * shape.size() >= 5 * side * side;
  for (std::int64_t step = 0; step < steps;) {
    multiply<Real>(device, {x,
                            x,
                            gram,
                            count,
                            {},
                            is_wide ? Transposed::second : Transposed::first,
                            Symmetry::symmetric});
    multiply_squares(gram, gram, first, {settings, step++});
    Matrices<Real> factor = first;
    if (is_oblong && step < steps) {
      multiply_squares(gram, first, second);
      multiply_squares(first, second, gram);
      multiply_squares(gram, gram, second, {settings, step++});
      multiply_squares(second, first, gram);
      factor = gram;
    }
    if (is_wide) {
      multiply<Real>(device, {factor, x, next, count, {}, Transposed::neither, Symmetry::none});
    } else {
      multiply<Real>(device, {x, factor, next, count, {}, Transposed::second, Symmetry::none});
    }
    std::swap(x, next);
  }
  if (transposes) transpose(device, count, x, next);
  return x.data;
}

template float* orthogonalise(const Device&, const MatrixShape&, std::int64_t, float*, const Muon*,
                              std::int64_t);
template double* orthogonalise(const Device&, const MatrixShape&, std::int64_t, double*,
                               const Muon*, std::int64_t);

}  // namespace fusestep::detail
