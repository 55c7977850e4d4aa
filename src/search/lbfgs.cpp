// SPDX-License-Identifier: Apache-2.0
// The direction of L-BFGS in the compact form of Byrd, Nocedal and Schnabel (1994), from the
// products of the pairs S and Y over the cells that are not held:
//
//   p = R^-1 S'g,  q = R^-T ((D + c Y'Y) p - c Y'g),  d = -(c g + S q - c Y p)
//
// R is the upper triangle of S'Y, D is its diagonal, and c is s.y / y.y of the newest pair.

#include "search/inverse_hessian.hpp"

#include <cmath>
#include <ranges>

namespace fusestep::detail {
namespace {

class LimitedMemory final : public InverseHessian {
 public:
  explicit LimitedMemory(std::int64_t history)
      : slots_(history + 1),
        of_slots_(static_cast<std::size_t>(slots_ * columns)),
        s_y_(static_cast<std::size_t>(slots_ * slots_)),
        y_y_(s_y_.size()) {}

  [[nodiscard]] std::vector<Pair> pairs(const SearchNumbers& numbers) const override {
    std::vector<Pair> all;
    for (std::int64_t age = 0; age < numbers.pairs; ++age) {
      const double* row = &of_slots_[slot_of(numbers, age) * columns];
      all.push_back(
          {slot_of(numbers, age), row[step_top], row[change_top], row[of_step], row[of_change]});
    }
    return all;
  }

  [[nodiscard]] std::int64_t spare_slot(const SearchNumbers& numbers) const override {
    return slot_of(numbers, numbers.pairs);
  }

  double update(const OptimizerState& /*state*/, SearchNumbers& numbers,
                const Evaluation& evaluation, bool keeps_pair) override {
    correct(numbers, evaluation.corrections);
    std::span<const Evaluation::Products> products = evaluation.products;
    if (keeps_pair) {
      add_pair(numbers, evaluation);
      products = products.last(numbers.pairs);
    }
    solve(numbers, products);
    return 0;
  }

  [[nodiscard]] Direction direction(const SearchNumbers& numbers) const override {
    return {-numbers.scale, pairs(numbers)};
  }

  [[nodiscard]] std::vector<SearchArray> arrays() override {
    return {{"pairs", {slots_, columns}, of_slots_.data(), {0, slots_ * columns}},
            {"steps_by_changes", {slots_, slots_}, s_y_.data(), {0, slots_ * slots_}},
            {"changes_by_changes", {slots_, slots_}, y_y_.data(), {0, slots_ * slots_}}};
  }

 private:
  enum Column : std::uint8_t { step_top, change_top, of_step, of_change, least_s_y, columns };

  [[nodiscard]] std::int64_t slot_of(const SearchNumbers& numbers, std::int64_t age) const {
    return (numbers.oldest_slot + age) % slots_;
  }
  /// The older pair comes first.
  [[nodiscard]] std::int64_t place(const SearchNumbers& numbers, std::int64_t a,
                                   std::int64_t b) const {
    return slot_of(numbers, a) * slots_ + slot_of(numbers, b);
  }

  void correct(const SearchNumbers& numbers, std::span<const double> corrections) {
    auto next = corrections.begin();
    for (std::int64_t b = 0; next != corrections.end(); ++b) {
      for (std::int64_t a = 0; a <= b; ++a) {
        s_y_[place(numbers, a, b)] += *next++;
        y_y_[place(numbers, a, b)] += *next++;
      }
    }
  }

  void add_pair(SearchNumbers& numbers, const Evaluation& evaluation) {
    const std::int64_t newest = numbers.pairs;
    for (std::int64_t age = 0; age <= newest; ++age) {
      s_y_[place(numbers, age, newest)] = evaluation.products[age].s_y;
      y_y_[place(numbers, age, newest)] = evaluation.products[age].y_y;
    }
    double* row = &of_slots_[slot_of(numbers, newest) * columns];
    row[step_top] = top_of(evaluation.largest_step);
    row[change_top] = top_of(evaluation.largest_change);
    // Corrections leave their rounding behind, so a product that has fallen this far is noise.
    row[least_s_y] = 1e-6 * evaluation.products.back().s_y;
    if (numbers.pairs + 1 < slots_) {
      ++numbers.pairs;
    } else {
      numbers.oldest_slot = slot_of(numbers, 1);
    }
  }

  void solve(SearchNumbers& numbers, std::span<const Evaluation::Products> products) {
    const auto s_y = [&](std::int64_t a, std::int64_t b) { return s_y_[place(numbers, a, b)]; };
    const auto y_y = [&](std::int64_t a, std::int64_t b) {
      return y_y_[place(numbers, std::min(a, b), std::max(a, b))];
    };
    const auto row_of = [&](std::int64_t age) {
      return &of_slots_[slot_of(numbers, age) * columns];
    };
    // A pair may have no positive curvature left on the cells that are free now.
    std::vector<std::int64_t> usable;
    for (std::int64_t age = 0; age < numbers.pairs; ++age) {
      if (s_y(age, age) > row_of(age)[least_s_y] && y_y(age, age) > 0) usable.push_back(age);
    }
    if (!usable.empty())
      numbers.scale = s_y(usable.back(), usable.back()) / y_y(usable.back(), usable.back());
    const double c = numbers.scale;

    std::vector<double> p(static_cast<std::size_t>(numbers.pairs));
    std::vector<double> q(p.size());
    for (const std::int64_t a : std::views::reverse(usable)) {
      double rest = products[a].s_g;
      for (std::int64_t b = a + 1; b < numbers.pairs; ++b) rest -= s_y(a, b) * p[b];
      p[a] = rest / s_y(a, a);
    }
    for (const std::int64_t b : usable) {
      double y_r = -products[b].y_g;
      for (const std::int64_t a : usable) y_r += y_y(a, b) * p[a];
      double rest = c * y_r;
      for (std::int64_t a = 0; a < b; ++a) rest -= s_y(a, b) * q[a];
      q[b] = p[b] + rest / s_y(b, b);
    }
    for (std::int64_t age = 0; age < numbers.pairs; ++age) {
      row_of(age)[of_step] = -q[age];
      row_of(age)[of_change] = c * p[age];
    }
  }

  std::int64_t slots_;
  std::vector<double> of_slots_;
  std::vector<double> s_y_;
  std::vector<double> y_y_;
};

}  // namespace

std::unique_ptr<InverseHessian> make_lbfgs(std::int64_t history) {
  return std::make_unique<LimitedMemory>(history);
}

}  // namespace fusestep::detail
