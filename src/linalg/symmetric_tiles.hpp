// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../device/device.hpp"
#include "../formats/binned_sum.hpp"
#include "../plan/range.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>
#include <span>
#include <vector>

namespace fusestep::detail {

/// The lower triangle of a symmetric matrix of doubles, in square tiles. A *panel* is a row of
/// tiles, of which the last is on the diagonal. Tiles follow each other by panel, and are
/// row-major.
struct TileLayout {
  std::int64_t side = 0;  ///< of a tile
  std::int64_t panels = 0;

  /// For a matrix of so many rows. It pads them with zeros.
  static TileLayout of(std::int64_t rows);

  [[nodiscard]] KOKKOS_INLINE_FUNCTION static std::int64_t tiles_before(std::int64_t panel) {
    return panel * (panel + 1) / 2;
  }
  [[nodiscard]] KOKKOS_INLINE_FUNCTION std::int64_t rows() const { return side * panels; }
  [[nodiscard]] Range elements_of(Range some) const {
    return {tiles_before(some.begin) * side * side, tiles_before(some.end) * side * side};
  }
  /// Panels with about an equal share of the tiles.
  [[nodiscard]] Range share_of(int rank, int ranks) const;
};

/// Some panels of such a matrix. Products have the same bits however the panels are divided.
class SymmetricTiles {
 public:
  /// The matrix H becomes `factor` H, or with a factor of 0 `diagonal` I, plus the sum of sign e e'
  /// over three vectors e.
  struct Update {
    static constexpr int terms = 3;
    double factor = 1;
    double diagonal = 0;
    double signs[terms] = {};
  };
  /// Those of the update, and then the two to multiply.
  static constexpr int vectors = Update::terms + 2;

  SymmetricTiles(const Device& device, TileLayout layout, Range panels);

  [[nodiscard]] const DeviceArray<double>& elements() const { return elements_; }

  /// Updates the matrix and multiplies it by two vectors, in one sweep. `all` has the vectors one
  /// after another. Returns each row of these panels' share of the two products.
  [[nodiscard]] std::vector<SumPair> update_and_multiply(const Device& device, const Update& update,
                                                         std::span<const double> all) const;

 private:
  TileLayout layout_;
  Range panels_;
  DeviceArray<double> elements_;
  DeviceArray<double> vectors_;
  DeviceArray<double> partials_;
  DeviceArray<SumPair> products_;
};

}  // namespace fusestep::detail
