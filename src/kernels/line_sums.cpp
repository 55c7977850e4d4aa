// SPDX-License-Identifier: Apache-2.0
// Adds up the terms that a sweep has left in the workspace, over rows and over columns. Seen in
// memory, one kind of line is a run of neighbours, and the other a comb with one term in each run.
// A line's terms within one band are summed in double, and those sums are added exactly.

#include "device/launch.hpp"
#include "kernels/kernels.hpp"

#include <Kokkos_Core.hpp>

namespace fusestep::detail {
namespace {

template <class Real>
struct Terms {
  Span<const Real> values;
  Range elements;  ///< of the tensor; they start on a band's edge
  std::int64_t band;
  std::int64_t run;

  [[nodiscard]] KOKKOS_INLINE_FUNCTION const Real* at(std::int64_t element,
                                                      std::int64_t count) const {
    return values.part(element - elements.begin, count);
  }
  [[nodiscard]] KOKKOS_INLINE_FUNCTION std::int64_t combs_of_band() const {
    return Kokkos::min(run, band);
  }
};

template <class Real>
struct SumRunsKernel {
  static constexpr const char* label = "FuseStep::Optimizer::sum_runs";
  Terms<Real> terms;
  LineSums sums;
  Placement place;

  KOKKOS_FUNCTION void operator()(std::int64_t item) const {
    const std::int64_t start = (terms.elements.begin / terms.run + item) * terms.run;
    const std::int64_t end = Kokkos::min(start + terms.run, terms.elements.end);
    BinnedSum& total = sums[place.of(start)];
    for (std::int64_t first = Kokkos::max(start, terms.elements.begin); first < end;) {
      const std::int64_t count = Kokkos::min(end - first, terms.band - first % terms.band);
      total += BinnedSum(sum_of(terms.at(first, count), count));
      first += count;
    }
  }

  KOKKOS_FUNCTION static double sum_of(const Real* values, std::int64_t count) {
    constexpr int lanes = 8;
    double of_lanes[lanes] = {};
    std::int64_t i = 0;
    for (; i + lanes <= count; i += lanes) {
      FUSESTEP_UNROLL_STATE
      for (int lane = 0; lane < lanes; ++lane) of_lanes[lane] += values[i + lane];
    }
    double sum = 0;
    for (; i < count; ++i) sum += values[i];
    FUSESTEP_UNROLL_STATE
    for (const double of_lane : of_lanes) sum += of_lane;
    return sum;
  }
};

/// An item is a tile of neighbouring combs in one band. They are counted from the band's start.
template <class Real>
struct SumCombsKernel {
  static constexpr const char* label = "FuseStep::Optimizer::sum_combs";
  static constexpr std::int64_t tile = 1024;
  Terms<Real> terms;
  Span<double> partials;
  std::int64_t tiles;

  template <class ChunkWalk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const ChunkWalk& walk, std::int64_t item) const {
    using Walk = decltype(walk.template of<Real>());
    const std::int64_t band = item / tiles;
    const std::int64_t first_comb = item % tiles * tile;
    const std::int64_t start = terms.elements.begin + band * terms.band;
    const std::int64_t end = Kokkos::min(start + terms.band, terms.elements.end);
    const auto width =
        static_cast<int>(Kokkos::min(std::int64_t{tile}, terms.combs_of_band() - first_comb));
    walk.template of<Real>().strips(width, [&](int offset, int n) {
      alignas(64) double sums[Walk::strip];
      Walk::each(n, [&](int i) { sums[i] = 0; });
      for (std::int64_t at = start + first_comb + offset; at < end; at += terms.run) {
        const auto count = static_cast<int>(Kokkos::min(std::int64_t{n}, end - at));
        const auto values = Walk::read(terms.at(at, count), count);
        Walk::each(count, [&](int i) { sums[i] += values[i]; });
      }
      double* target = partials.part(band * terms.combs_of_band() + first_comb + offset, n);
      Walk::each(n, [&](int i) {
        if (i < n) target[i] = sums[i];
      });
    });
  }
};

template <class Real>
struct AddCombsKernel {
  static constexpr const char* label = "FuseStep::Optimizer::add_combs";
  Terms<Real> terms;
  Span<double> partials;
  LineSums sums;
  Placement place;

  KOKKOS_FUNCTION void operator()(std::int64_t item) const {
    BinnedSum& total = sums[place.of((terms.elements.begin + item) % terms.run)];
    const std::int64_t shift = terms.band % terms.run;
    std::int64_t comb = item;  // counted from the present band's start
    for (std::int64_t band = 0; terms.elements.begin + band * terms.band < terms.elements.end;
         ++band) {
      if (comb < terms.band) total += BinnedSum(partials[band * terms.combs_of_band() + comb]);
      comb += comb < shift ? terms.run - shift : -shift;
    }
  }
};

}  // namespace

void launch_sum_lines(const Device& device, const LineTerms& given, LineSums sums) {
  with_arithmetic(given.arithmetic, [&](auto real) {
    using Real = decltype(real);
    const Range elements = given.elements;
    const Terms<Real> terms{
        {static_cast<const Real*>(given.values), elements.size()}, elements, given.band, given.run};
    launch_each(device, divide_up(elements.end, terms.run) - elements.begin / terms.run,
                SumRunsKernel<Real>{terms, sums, given.runs});
    const std::int64_t tiles = divide_up(terms.combs_of_band(), SumCombsKernel<Real>::tile);
    launch_walk(device, divide_up(elements.size(), terms.band) * tiles,
                SumCombsKernel<Real>{terms, given.partials, tiles});
    launch_each(device, std::min(terms.run, elements.size()),
                AddCombsKernel<Real>{terms, given.partials, sums, given.combs});
  });
}

}  // namespace fusestep::detail
