// SPDX-License-Identifier: Apache-2.0
// The interior of a 3-D field with ghost cells, as a simulation has it.

#include "race.hpp"
#include "sections.hpp"

#include "device/launch.hpp"

#include <fusestep/fusestep.hpp>

#include <Kokkos_Core.hpp>

#include <cmath>
#include <string>

namespace bench {
namespace {

constexpr int ghosts = 2;

/// AdamW as its user would write it by hand, with dense moments as the library has them.
template <class Layout>
struct HandWritten {
  using Field = Kokkos::View<double***, Layout>;
  static constexpr bool is_left = std::is_same_v<Layout, Kokkos::LayoutLeft>;

  Field weight, gradient, first, second;
  fusestep::Adam rule = adamw;
  double first_correction = 1, second_correction = 1;

  KOKKOS_FUNCTION void operator()(int i, int j, int k) const {
    const double g = gradient(i + ghosts, j + ghosts, k + ghosts);
    double& w = weight(i + ghosts, j + ghosts, k + ghosts);
    const double m = first(i, j, k) = rule.beta1 * first(i, j, k) + (1 - rule.beta1) * g;
    const double v = second(i, j, k) = rule.beta2 * second(i, j, k) + (1 - rule.beta2) * g * g;
    w -= rule.lr * (m * first_correction / (Kokkos::sqrt(v * second_correction) + rule.eps) +
                    rule.weight_decay * w);
  }

  /// Updates one row. On a CPU the compiler vectorises this loop.
  KOKKOS_FUNCTION void operator()(int row) const {
    const int side = first.extent_int(0);
    FUSESTEP_VECTORISE
    for (int along = 0; along < side; ++along) {
      (*this)(is_left ? along : row / side, row % side, is_left ? row / side : along);
    }
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& /*walk*/, std::int64_t row) const {
    (*this)(static_cast<int>(row));
  }

  [[nodiscard]] Work by_cells() const {
    constexpr auto order = is_left ? Kokkos::Iterate::Left : Kokkos::Iterate::Right;
    const int side = first.extent_int(0);
    const Kokkos::MDRangePolicy<Kokkos::Rank<3, order, order>> cells({0, 0, 0}, {side, side, side});
    return [*this, cells] { Kokkos::parallel_for("by_cells", cells, *this); };
  }

  /// On a CPU this uses the widest vectors available, as a build for that machine would.
  [[nodiscard]] Work by_rows() const {
    namespace detail = fusestep::detail;
    const int rows = first.extent_int(0) * first.extent_int(1);
    if constexpr (detail::backend::has_device) {
      return [*this, rows] { Kokkos::parallel_for("by_rows", rows, *this); };
    } else {
      const auto walk = detail::walk_with<HandWritten>(detail::best_instruction_set());
      return [*this, rows, walk, threads = Space().concurrency()] {
        Kokkos::parallel_for("by_rows", threads, [&](int thread) {
          walk(this, detail::Range{.end = rows}.part(thread, threads), thread);
        });
      };
    }
  }
};

template <class Layout>
void time_field(Results& results, const Effort& effort, const std::string& layout) {
  const int side = static_cast<int>(192 / std::cbrt(effort.shrink));
  const auto field = [&](int border, double value) {
    const int outer = side + 2 * border;
    Kokkos::View<double***, Layout> view("field", outer, outer, outer);
    Kokkos::deep_copy(view, value);
    return view;
  };
  const auto ours = [&](int border) {
    const auto interior = [&](double value) {
      const std::pair cells(border, border + side);
      return Kokkos::subview(field(border, value), cells, cells, cells);
    };
    return stepper(fusestep::Group("field", adamw).add("w", interior(1), interior(0.01)));
  };
  const HandWritten<Layout> loop{field(ghosts, 1), field(ghosts, 0.01), field(0, 0), field(0, 0)};
  const auto times = race({ours(ghosts), ours(0), loop.by_cells(), loop.by_rows()}, effort.rounds);
  const std::string work =
      "fp64 AdamW, " + std::to_string(side) + "^3 inside ghost cells, " + layout;
  results.add(work, times[0], "a dense array", times[1]);
  results.add(work, times[0], "the faster of two hand-written loops",
              sum_of_fastest(std::span(times).subspan(2), 2));
}

}  // namespace

void time_fields(Results& results, const Effort& effort) {
  time_field<Kokkos::LayoutRight>(results, effort, "LayoutRight");
  time_field<Kokkos::LayoutLeft>(results, effort, "LayoutLeft");
}

}  // namespace bench
