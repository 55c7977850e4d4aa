// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "kernels/search_kernels.hpp"
#include "state/optimizer_state.hpp"

#include <array>
#include <span>
#include <vector>

namespace fusestep::detail {

/// The least power of two above `magnitude`, within a range that leaves room for products.
double top_of(double magnitude);
/// The same over nearly all the range of double, and 1 for 0.
double unit_of(double magnitude);

/// This rank's part of an evaluation's loss.
struct OwnLoss {
  double value = 0;
  double unit = 1;  ///< a power of two near the total, so that its sum scales with it to the bit
};

struct Survey {
  double loss = 0;
  std::array<double, Surveyed::count> largest{};
};

/// What one evaluation has shown, over all ranks. g is its gradient, and o the accepted one.
struct Evaluation {
  struct Products {
    double s_g, y_g, s_y, y_y;  ///< a pair's s and y, with g and the new y
  };

  double loss = 0;
  bool is_finite = false;  ///< the sums count only then
  double largest_gradient = 0;
  double largest_step = 0;
  double largest_change = 0;
  double s_o = 0;
  double g_g = 0;
  double s_s = 0;
  std::vector<Products> products{};  ///< for each pair, and last for the new one
  /// In the order of Measured::of_correction. There are none if no cell has changed.
  std::vector<double> corrections{};
};

/// Runs the sweeps of a search, and adds up their results over the ranks. Collective.
class Sweeps {
 public:
  Sweeps(const Device& device, std::int64_t most_pairs);

  [[nodiscard]] Survey survey(const OptimizerState& state, double gradient_factor, OwnLoss loss);
  /// The call's tops are guesses. If one proves far off, the sweep is repeated with a better one.
  [[nodiscard]] Evaluation measure(const OptimizerState& state, SearchCall call,
                                   std::span<const Pair> pairs, OwnLoss loss);
  void move(const OptimizerState& state, SearchCall call, std::span<const Pair> pairs);
  /// Whether that move would leave all weights as they are.
  [[nodiscard]] bool is_at(const OptimizerState& state, SearchCall call,
                           std::span<const Pair> pairs);
  [[nodiscard]] static double reduce(const OptimizerState& state, OwnLoss loss);

 private:
  struct Results {
    double loss = 0;
    std::vector<double> quanta{};
    std::vector<double> largest{};
  };

  SearchRoom room_for(const Device& device, SearchCall call, std::span<const Pair> pairs,
                      std::int64_t tallies);
  static Results reduce(const OptimizerState& state, std::span<const Tally> rows,
                        std::int64_t tallies, OwnLoss loss);
  Results collect(const OptimizerState& state, const SearchRoom& room, std::int64_t tallies,
                  OwnLoss loss);

  DeviceArray<std::byte> call_;
  DeviceArray<Tally> tallies_;
  bool has_seen_changes_ = false;  // of a cell's status; until then no corrections travel
};

}  // namespace fusestep::detail
