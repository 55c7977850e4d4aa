// SPDX-License-Identifier: Apache-2.0
#include "state/matrices.hpp"

#include <algorithm>
#include <array>
#include <cstddef>

namespace fusestep::detail {

std::string_view name_of(Matrices matrices) {
  constexpr std::array names{"automatic", "stack", "filter", "stack_last"};
  return names.at(static_cast<std::size_t>(matrices));
}

BlockGrid block_grid_of(const Layout& layout, Matrices matrices, std::int64_t max_block_size) {
  if (layout.size() == 0) return {.matrices = 0};
  const std::int64_t axes = std::ssize(layout.extents);
  const auto strides = layout.strides();
  const auto joined = [&](Range range) {
    Strides all;
    for (std::int64_t axis = range.end - 1; axis >= range.begin; --axis)
      all.append(layout.extents[axis], strides.at(axis));
    return all;
  };
  const std::int64_t row_axis = matrices == Matrices::stack ? axes - 2 : 0;
  const std::int64_t matrix_end = matrices == Matrices::stack_last ? 2 : axes;
  Strides of_rows = joined({row_axis, row_axis + 1});
  Strides of_columns = joined({row_axis + 1, matrix_end});
  const bool transposes = of_columns.count == 1 && of_columns.axes[0].stride < strides.at(row_axis);
  if (transposes) std::swap(of_rows, of_columns);
  const Strides of_matrices = joined(row_axis > 0 ? Range{0, row_axis} : Range{matrix_end, axes});
  const auto even_side = [&](std::int64_t side) {
    return divide_up(side, divide_up(side, max_block_size));
  };
  return {.matrices = of_matrices.size(),
          .rows = of_rows.size(),
          .columns = of_columns.size(),
          .height = even_side(of_rows.size()),
          .width = even_side(of_columns.size()),
          .row_stride = of_rows.axes[0].stride,
          .of_matrices = of_matrices,
          .of_columns = of_columns,
          .is_transposed = transposes ? 1 : 0};
}

Layout layout_of_blocks(const BlockGrid& grid, Extent extent) {
  const bool is_transposed = grid.is_transposed != 0;
  Layout layout = is_transposed
                      ? Layout{{grid.matrices, grid.across(), grid.down()}, {0, 1, 2, 3, 4}}
                      : Layout{{grid.matrices, grid.down(), grid.across()}, {0, 2, 1, 3, 4}};
  const std::int64_t side =
      (extent == Extent::impl_row_squares) == is_transposed ? grid.width : grid.height;
  if (extent != Extent::impl_blocks) layout.extents.resize(5, side);
  return layout;
}

MatrixJob job_of(const BlockGrid& grid, double cost_of_block, std::int64_t chunk_size) {
  MatrixJob job{.cost = static_cast<double>(grid.blocks()) * cost_of_block, .cuts = {0}};
  for (std::int64_t panel = 1; panel < grid.matrices * grid.across() && grid.has_dense_panels();
       ++panel) {
    if (grid.start_of_panel(panel) % chunk_size == 0)
      job.cuts.push_back(grid.start_of_panel(panel));
  }
  job.cuts.push_back(grid.size());
  return job;
}

}  // namespace fusestep::detail
