// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "support/problem.hpp"

#include <fusestep/rules.hpp>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <vector>

// SOAP for one matrix in fp64, as docs/rules.md states it. Unlike the library, it keeps the factors
// in the weights' own basis.

namespace fusestep::test {

struct Dense {
  std::size_t rows, columns;
  Values values = Values(rows * columns);  ///< row-major

  double& operator()(std::size_t i, std::size_t j) { return values[i * columns + j]; }
  double operator()(std::size_t i, std::size_t j) const { return values[i * columns + j]; }

  static Dense from(std::size_t rows, std::size_t columns, const auto& element) {
    Dense all{rows, columns};
    for (std::size_t k = 0; k < rows * columns; ++k)
      all.values[k] = element(k / columns, k % columns);
    return all;
  }
  static Dense identity(std::size_t side) {
    return from(side, side, [](auto i, auto j) { return i == j ? 1.0 : 0.0; });
  }
  [[nodiscard]] Dense turned() const {
    return from(columns, rows, [&](auto i, auto j) { return (*this)(j, i); });
  }
  Dense operator*(const Dense& other) const {
    return from(rows, other.columns, [&](auto i, auto j) {
      double sum = 0;
      for (std::size_t k = 0; k < columns; ++k) sum += (*this)(i, k) * other(k, j);
      return sum;
    });
  }
};

/// By Jacobi's rotations, in no order.
inline Dense eigenvectors_of(Dense square) {
  Dense vectors = Dense::identity(square.rows);
  for (int sweep = 0; sweep < 12; ++sweep) {
    for (std::size_t p = 0; p < square.rows; ++p) {
      for (std::size_t q = 0; q < p; ++q) {
        const double angle = std::atan2(2 * square(p, q), square(p, p) - square(q, q)) / 2;
        Dense rotation = Dense::identity(square.rows);
        rotation(p, p) = rotation(q, q) = std::cos(angle);
        rotation(p, q) = -(rotation(q, p) = std::sin(angle));
        square = rotation.turned() * square * rotation;
        vectors = vectors * rotation;
      }
    }
  }
  return vectors;
}

/// By Gram and Schmidt, twice.
inline Dense orthonormal_columns(Dense all) {
  for (std::size_t j = 0; j < all.columns; ++j) {
    for (std::size_t turn = 0; turn < 2 * (j + 1); ++turn) {
      const std::size_t k = turn % (j + 1);
      double dot = 0;
      for (std::size_t i = 0; i < all.rows; ++i) dot += all(i, j) * all(i, k);
      for (std::size_t i = 0; i < all.rows; ++i)
        all(i, j) = k == j ? all(i, j) / std::sqrt(dot) : all(i, j) - dot * all(i, k);
    }
  }
  return all;
}

class ReferenceSoap {
 public:
  ReferenceSoap(const Soap& rule, const Dense& start)
      : weights(start),
        rule_(rule),
        first_{start.rows, start.columns},
        second_(first_),
        factors_{{start.rows, start.rows}, {start.columns, start.columns}},
        bases_{Dense::identity(start.rows), Dense::identity(start.columns)} {}

  void step(const Dense& gradient) {
    const auto t = static_cast<double>(++steps_);
    const double rate = (1 - rule_.shampoo_beta) / (1 - std::pow(rule_.shampoo_beta, t));
    const Dense added[]{gradient * weighing(1) * gradient.turned(),
                        gradient.turned() * weighing(0) * gradient};
    for (const int side : {0, 1}) {
      for (std::size_t k = 0; double& value : factors_[side].values)
        value += rate * (added[side].values[k++] - value);
    }
    if (steps_ == 1 || steps_ % rule_.precondition_frequency == 0) renew();
    Dense ratio = bases_[0].turned() * gradient * bases_[1];
    for (std::size_t k = 0; double& value : ratio.values) {
      const double first = first_.values[k] = std::lerp(value, first_.values[k], rule_.beta1);
      const double second = second_.values[k] =
          std::lerp(value * value, second_.values[k], rule_.beta2);
      value = first / (1 - std::pow(rule_.beta1, t)) /
              (std::sqrt(second / (1 - std::pow(rule_.beta2, t))) + rule_.eps);
      const double most = ratio.rows == ratio.columns ? 1000 : 10;
      value = std::clamp(value, -most, most);
      ++k;
    }
    const Dense direction = bases_[0] * ratio * bases_[1].turned();
    for (std::size_t k = 0; double& weight : weights.values)
      weight = weight * (1 - rule_.lr * rule_.weight_decay) - rule_.lr * direction.values[k++];
  }

  Dense weights;

 private:
  [[nodiscard]] Dense in_basis(int side) const {
    return bases_[side].turned() * factors_[side] * bases_[side];
  }

  [[nodiscard]] Dense weighing(int side) const {
    Dense inverse = Dense::identity(bases_[side].rows);
    if (!rule_.kl) return inverse;
    const Dense factor = in_basis(side);
    for (std::size_t k = 0; k < inverse.rows; ++k)
      inverse(k, k) = 1 / std::max(factor(k, k), rule_.eps) / static_cast<double>(inverse.rows);
    return bases_[side] * inverse * bases_[side].turned();
  }

  void renew() {
    first_ = bases_[0] * first_ * bases_[1].turned();
    for (const int side : {0, 1}) {
      Dense& basis = bases_[side];
      if (steps_ == 1) basis = eigenvectors_of(factors_[side]);
      const Dense factor = in_basis(side);
      std::vector<std::size_t> order(basis.rows);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, std::greater(), [&](auto k) { return factor(k, k); });
      const Dense sorting = Dense::from(basis.rows, basis.rows,
                                        [&](auto i, auto j) { return i == order[j] ? 1.0 : 0.0; });
      second_ = side == 0 ? sorting.turned() * second_ : second_ * sorting;
      basis = basis * sorting;
      if (steps_ > 1) basis = orthonormal_columns(factors_[side] * basis);
    }
    first_ = bases_[0].turned() * first_ * bases_[1];
  }

  Soap rule_;
  std::int64_t steps_ = 0;
  Dense first_, second_, factors_[2], bases_[2];
};

}  // namespace fusestep::test
