// SPDX-License-Identifier: Apache-2.0
#include "linalg/symmetric_tiles.hpp"

#include "device/launch.hpp"
#include "device/span.hpp"

#include <algorithm>

namespace fusestep::detail {
namespace {

constexpr int longest_side = 256;
constexpr int row_lanes = 8;  // the partial sums of a row

struct Tiles {
  TileLayout layout;
  Range panels;
  Span<double> elements;
  Span<const double> vectors;
  Span<double> partials;

  [[nodiscard]] KOKKOS_INLINE_FUNCTION std::int64_t index_of(std::int64_t panel,
                                                             std::int64_t column) const {
    return TileLayout::tiles_before(panel) - TileLayout::tiles_before(panels.begin) + column;
  }
  [[nodiscard]] KOKKOS_INLINE_FUNCTION std::int64_t panel_of(std::int64_t tile) const {
    std::int64_t panel = panels.begin;
    while (index_of(panel + 1, 0) <= tile) ++panel;
    return panel;
  }
  [[nodiscard]] KOKKOS_INLINE_FUNCTION double* row(std::int64_t tile, std::int64_t i) const {
    return elements.part((tile * layout.side + i) * layout.side, layout.side);
  }
  /// The part of a vector that belongs to a panel's rows.
  [[nodiscard]] KOKKOS_INLINE_FUNCTION const double* vector(int k, std::int64_t panel) const {
    return vectors.part(k * layout.rows() + panel * layout.side, layout.side);
  }
  /// A tile's share of the k-th product, by its columns or by its rows.
  [[nodiscard]] KOKKOS_INLINE_FUNCTION double* sums(std::int64_t tile, int k, bool of_rows) const {
    return partials.part((4 * tile + (of_rows ? 2 : 0) + k) * layout.side, layout.side);
  }

  /// Multiplies one row of a tile by the two vectors. `element(j)` gives the row's elements, and
  /// `before(j)` comes before each line of them.
  template <class Element, class Before>
  KOKKOS_FORCEINLINE_FUNCTION void sum_row(std::int64_t tile, std::int64_t i, std::int64_t column,
                                           const Element& element, const Before& before) const {
    const double* first = vector(3, column);
    const double* second = vector(4, column);
    double lanes[2][row_lanes] = {};
    for (int start = 0, side = static_cast<int>(layout.side); start < side; start += row_lanes) {
      before(start);
      FUSESTEP_VECTORISE_SHORT
      for (int k = 0; k < row_lanes; ++k) {
        const double value = element(start + k);
        lanes[0][k] += value * first[start + k];
        lanes[1][k] += value * second[start + k];
      }
    }
    for (int k = 0; k < 2; ++k) {
      const double* x = lanes[k];
      sums(tile, k, true)[i] = ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
    }
  }
};

/// Takes a tile per item. Each thread keeps some columns, and goes down the rows.
struct UpdateTileKernel {
  static constexpr const char* label = "FuseStep::SymmetricTiles::update";
  Tiles tiles;
  SymmetricTiles::Update update;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t tile) const {
    const std::int64_t panel = tiles.panel_of(tile);
    const std::int64_t column = tile - tiles.index_of(panel, 0);
    const int side = static_cast<int>(tiles.layout.side);
    const double diagonal = column == panel ? update.diagonal : 0;
    const double factor = update.factor;
    walk.strips(side, [&](int offset, int n) {
      const auto across = [&](int k) { return Walk::read(tiles.vector(k, column) + offset, n); };
      const auto e0 = across(0), e1 = across(1), e2 = across(2);
      alignas(64) double first[Walk::strip];
      alignas(64) double second[Walk::strip];
      Walk::each(n, [&](int j) { first[j] = second[j] = 0; });
      for (int i = 0; i < side; ++i) {
        const auto down = [&](int k) { return tiles.vector(k, panel)[i]; };
        const double d0 = update.signs[0] * down(0), d1 = update.signs[1] * down(1);
        const double d2 = update.signs[2] * down(2), u = down(3), v = down(4);
        double* row = tiles.row(tile, i) + offset;
        alignas(64) double room[Walk::is_one_thread ? 1 : Walk::strip];
        double* values = Walk::borrow(Walk::read(row, n), room);
        if (factor == 0) Walk::each(n, [&](int j) { values[j] = offset + j == i ? diagonal : 0; });
        const double kept = factor == 0 ? 1 : factor;
        const auto updated = [&](int j) {
          const double value = kept * values[j] + (d0 * e0[j] + d1 * e1[j] + d2 * e2[j]);
          first[j] += value * u;
          second[j] += value * v;
          return values[j] = value;
        };
        // A CPU's strip is the whole row, so it can sum that too while it waits for memory.
        if constexpr (Walk::is_one_thread) {
          static_assert(Walk::strip >= longest_side);
          tiles.sum_row(tile, i, column, updated, [row](int j) {
            Walk::prefetch_ahead(Feeds<1>{{{row, sizeof(double)}}}, j);
          });
        } else {
          Walk::each(n, updated);
          Walk::put(row, n, values);
        }
      }
      Walk::put(tiles.sums(tile, 0, false) + offset, n, first);
      Walk::put(tiles.sums(tile, 1, false) + offset, n, second);
    });
  }
};

/// For a GPU, whose threads each had only a few elements of a row.
struct SumRowsKernel {
  static constexpr const char* label = "FuseStep::SymmetricTiles::sum_rows";
  Tiles tiles;

  KOKKOS_FUNCTION void operator()(std::int64_t item) const {
    const std::int64_t tile = item / tiles.layout.side;
    const std::int64_t column = tile - tiles.index_of(tiles.panel_of(tile), 0);
    const std::int64_t i = item % tiles.layout.side;
    tiles.sum_row(
        tile, i, column, [row = tiles.row(tile, i)](int j) { return row[j]; }, [](int) {});
  }
};

struct AddTilesKernel {
  static constexpr const char* label = "FuseStep::SymmetricTiles::add_tiles";
  Tiles tiles;
  Span<SumPair> products;

  KOKKOS_FUNCTION void operator()(std::int64_t row) const {
    const std::int64_t own = row / tiles.layout.side;
    const std::int64_t i = row % tiles.layout.side;
    SumPair total;
    const auto add = [&](std::int64_t tile, bool of_rows) {
      total.first += BinnedSum(tiles.sums(tile, 0, of_rows)[i]);
      total.second += BinnedSum(tiles.sums(tile, 1, of_rows)[i]);
    };
    for (std::int64_t panel = Kokkos::max(own, tiles.panels.begin); panel < tiles.panels.end;
         ++panel)
      add(tiles.index_of(panel, own), false);
    if (own >= tiles.panels.begin && own < tiles.panels.end) {
      for (std::int64_t column = 0; column < own; ++column) add(tiles.index_of(own, column), true);
    }
    products[row] = total;
  }
};

}  // namespace

TileLayout TileLayout::of(std::int64_t rows) {
  const std::int64_t panels = std::max<std::int64_t>(divide_up(rows, longest_side), 1);
  return {round_up(std::max<std::int64_t>(divide_up(rows, panels), 1), row_lanes), panels};
}

Range TileLayout::share_of(int rank, int ranks) const {
  const Range tiles = Range{.end = tiles_before(panels)}.part(rank, ranks);
  const auto nearest_panel = [&](std::int64_t tile) {
    std::int64_t panel = 0;
    while (panel < panels && tiles_before(panel) + panel / 2 < tile) ++panel;
    return panel;
  };
  return {nearest_panel(tiles.begin), nearest_panel(tiles.end)};
}

SymmetricTiles::SymmetricTiles(const Device& device, TileLayout layout, Range panels)
    : layout_(layout),
      panels_(panels),
      elements_(device, "FuseStep::SymmetricTiles::elements",
                static_cast<std::size_t>(layout.elements_of(panels).size())),
      vectors_(device, "FuseStep::SymmetricTiles::vectors",
               static_cast<std::size_t>(vectors * layout.rows())),
      partials_(device, "FuseStep::SymmetricTiles::partials",
                4 * elements_.size() / static_cast<std::size_t>(layout.side)),
      products_(device, "FuseStep::SymmetricTiles::products",
                static_cast<std::size_t>(layout.rows())) {}

std::vector<SumPair> SymmetricTiles::update_and_multiply(const Device& device, const Update& update,
                                                         std::span<const double> all) const {
  vectors_.write(device, 0, all);
  const Tiles tiles{layout_, panels_, span_of<double>(elements_), span_of<const double>(vectors_),
                    span_of<double>(partials_)};
  const std::int64_t count = tiles.index_of(panels_.end, 0);
  launch_walk<TeamShape<1>>(device, count, UpdateTileKernel{tiles, update});
  if (!device.walks_as_cpu()) launch_each(device, count * layout_.side, SumRowsKernel{tiles});
  launch_each(device, layout_.rows(), AddTilesKernel{tiles, span_of<SumPair>(products_)});
  return products_.read(device);
}

}  // namespace fusestep::detail
