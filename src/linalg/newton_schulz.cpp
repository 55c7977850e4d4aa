// SPDX-License-Identifier: Apache-2.0
#include "linalg/newton_schulz.hpp"

#include "device/launch.hpp"
#include "linalg/products.hpp"

#include <utility>

namespace fusestep::detail {
namespace {

template <class Real>
struct TransposeKernel {
  static constexpr const char* label = "FuseStep::linalg::transpose";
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
                    Real* workspace, const Quintic* quintics, std::int64_t steps) {
  // A row-major matrix is read as its column-major transpose. That needs no copy, because the
  // iteration commutes with transposition.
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
                                    Combination combination) {
    multiply<Real>(device,
                   {a, b, result, count, combination, Transposed::second, Symmetry::symmetric});
  };
  // An iteration multiplies X by a I + Z, with Z = b A + c A A. Adding a to the diagonal of Z would
  // treble the rounding error, so its term is added after each product.
  const auto find_z = [&](Matrices<Real> z, int step) {
    multiply_squares(gram, gram, z, {&quintics[step].c, &quintics[step].b});
  };
  // For an oblong matrix, a second iteration is done on the small Gram matrix A alone. A third
  // would lose accuracy, since rounding errors in A grow as the square of those in X.
  const bool is_oblong = 4 * shape.size() >= 5 * side * side;
  for (int step = 0; step < steps;) {
    const Transposed for_gram = is_wide ? Transposed::second : Transposed::first;
    multiply<Real>(device, {x, x, gram, count, {}, for_gram, Symmetry::symmetric});
    find_z(first, step);
    const double* a = &quintics[step].a;
    const bool takes_two = is_oblong && step + 1 < steps;
    if (takes_two) {
      // A becomes (a I + Z) A (a I + Z). Then the two iterations' factors are multiplied.
      multiply_squares(gram, first, second, {.of_first = a});
      multiply_squares(second, first, gram, {.of_first = a});
      find_z(second, step + 1);
      multiply_squares(second, first, gram, {.of_first = a, .of_second = &quintics[step + 1].a});
    }
    const Matrices<Real> z = takes_two ? gram : first;
    const double* of_x = takes_two ? &quintics[step].a_times_next_a : a;
    if (is_wide) {
      const Combination plus_x{.of_second = of_x};
      multiply<Real>(device, {z, x, next, count, plus_x, Transposed::neither, Symmetry::none});
    } else {
      const Combination plus_x{.of_first = of_x};
      multiply<Real>(device, {x, z, next, count, plus_x, Transposed::second, Symmetry::none});
    }
    std::swap(x, next);
    step += takes_two ? 2 : 1;
  }
  if (transposes) transpose(device, count, x, next);
  return x.data;
}

template float* orthogonalise(const Device&, const MatrixShape&, std::int64_t, float*,
                              const Quintic*, std::int64_t);
template double* orthogonalise(const Device&, const MatrixShape&, std::int64_t, double*,
                               const Quintic*, std::int64_t);

}  // namespace fusestep::detail
