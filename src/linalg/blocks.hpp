// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../device/device.hpp"
#include "../formats/strides.hpp"
#include "../plan/range.hpp"

#include <Kokkos_Macros.hpp>

#include <cstddef>
#include <cstdint>
#include <functional>

namespace fusestep::detail {

/// Where the blocks of some like matrices lie in a dense array. The blocks are numbered down each
/// panel, then across each matrix. A row-major matrix is seen as its transpose.
struct BlockGrid {
  std::int64_t matrices = 1, rows = 0, columns = 0;
  std::int64_t height = 1, width = 1;  ///< of a block; the last ones may be smaller
  std::int64_t row_stride = 1;
  Strides of_matrices{}, of_columns{};
  std::int64_t is_transposed = 0;  // kernels have no padding

  auto operator<=>(const BlockGrid&) const = default;

  [[nodiscard]] KOKKOS_INLINE_FUNCTION std::int64_t down() const {
    return (rows + height - 1) / height;
  }
  [[nodiscard]] KOKKOS_INLINE_FUNCTION std::int64_t across() const {
    return (columns + width - 1) / width;
  }
  [[nodiscard]] std::int64_t blocks() const { return matrices * across() * down(); }
  [[nodiscard]] std::int64_t size() const { return matrices * rows * columns; }

  /// The index of the first element in one of a block's columns.
  [[nodiscard]] KOKKOS_INLINE_FUNCTION std::int64_t start_of(std::int64_t block,
                                                             std::int64_t column) const {
    if (height >= rows && width >= columns)
      return of_matrices.offset_of(block) + of_columns.offset_of(column);
    const std::int64_t panel = block / down(), matrix = panel / across();
    return of_matrices.offset_of(matrix) + (block - panel * down()) * height * row_stride +
           of_columns.offset_of((panel - matrix * across()) * width + column);
  }

  /// Whether each panel is one run of elements, and they lie in the order of their numbers.
  [[nodiscard]] bool has_dense_panels() const;
  /// With dense panels: the first element of one, or the end of all.
  [[nodiscard]] std::int64_t start_of_panel(std::int64_t panel) const;
  /// `elements` are none, all, or some dense panels.
  [[nodiscard]] Range blocks_of(Range elements) const;
};

/// Consecutive blocks of one shape, and the workspace for them.
struct BlockRun {
  std::int64_t first, count, rows, columns;
  std::byte* scratch;
};

/// Room for the work on so many blocks at once.
struct BlockScratch {
  std::byte* data = nullptr;
  std::int64_t blocks = 0;
  std::int64_t bytes_per_block = 0;
};

/// Calls `body` on runs that cover `blocks`, none of which passes a multiple of `period`. If a CPU
/// has enough blocks, each thread takes whole ones, which stay in its cache, and `body` gets a
/// Device that stays on that thread.
void for_each_run(const Device& device, const BlockGrid& grid, Range blocks, std::int64_t period,
                  const BlockScratch& scratch,
                  const std::function<void(const Device&, const BlockRun&)>& body);

/// On a CPU: gives each job to the next worker that is free, and passes on what one throws.
void share_out(const Device& device, std::int64_t jobs,
               const std::function<void(std::int64_t job, int worker)>& body);

}  // namespace fusestep::detail
