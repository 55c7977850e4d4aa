// SPDX-License-Identifier: Apache-2.0
// Kokkos's threads share out fixed tiles of a product, and each calls a library for its own. So the
// bits do not depend on the number of threads, and a symmetric result needs only its upper tiles.

#include "formats/data_type.hpp"
#include "linalg/blocks.hpp"
#include "linalg/cpu_libraries.hpp"
#include "linalg/products.hpp"

#include <fusestep/config.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace fusestep::detail {
namespace {

using backend::Gemm;

Gemm::Operand starting_at(Gemm::Operand operand, std::int64_t matrix, std::int64_t row,
                          std::int64_t column) {
  if (operand.is_transposed) std::swap(row, column);
  const std::int64_t index = matrix * operand.room + column * operand.stride + row;
  operand.data = static_cast<std::byte*>(operand.data) + index * size_of(operand.type);
  return operand;
}

template <class To, class From>
void convert_tile(const Gemm::Operand& to, const Gemm::Operand& from, std::int64_t rows,
                  std::int64_t columns) {
  if (from.is_transposed) std::swap(rows, columns);
  for (std::int64_t column = 0; column < columns; ++column) {
    std::transform(static_cast<const From*>(from.data) + column * from.stride,
                   static_cast<const From*>(from.data) + column * from.stride + rows,
                   static_cast<To*>(to.data) + column * to.stride, [](From x) { return To(x); });
  }
}

/// Products of bf16 numbers are exact in fp32, so this is what the instructions would compute.
void multiply_widened(const Gemm& tile) {
  std::vector<float> room((tile.rows + tile.columns) * tile.terms + tile.rows * tile.columns);
  float* next = room.data();
  const auto widened = [&](const Gemm::Operand& narrow, std::int64_t rows, std::int64_t columns) {
    return Gemm::Operand{std::exchange(next, next + rows * columns), DataType::float32,
                         narrow.is_transposed, narrow.is_transposed ? columns : rows, 0};
  };
  Gemm wide = tile;
  wide.first = widened(tile.first, tile.rows, tile.terms);
  wide.second = widened(tile.second, tile.terms, tile.columns);
  convert_tile<float, BFloat16>(wide.first, tile.first, tile.rows, tile.terms);
  convert_tile<float, BFloat16>(wide.second, tile.second, tile.terms, tile.columns);
  if (tile.result.type == DataType::float32) return multiply_with_blas(wide);
  wide.result = widened(tile.result, tile.rows, tile.columns);
  multiply_with_blas(wide);
  convert_tile<BFloat16, float>(tile.result, wide.result, tile.rows, tile.columns);
}

void multiply_tile(const Gemm& tile) {
  if (tile.first.type != DataType::bfloat16) return multiply_with_blas(tile);
#if FUSESTEP_HAS_ONEDNN
  if (onednn_multiplies_bfloat16()) return multiply_with_onednn(tile);
#endif
  multiply_widened(tile);
}

/// Copies a tile above the diagonal to its place below, in blocks that stay in the cache.
template <class Word>
void mirror(const Gemm::Operand& result, Range rows, Range columns) {
  constexpr std::int64_t block = 16;
  Word* all = static_cast<Word*>(result.data);
  for (std::int64_t left = columns.begin; left < columns.end; left += block) {
    const std::int64_t width = std::min(block, columns.end - left);
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      const Word* source = all + left * result.stride + row;
      Word* target = all + row * result.stride + left;
      for (std::int64_t k = 0; k < width; ++k) target[k] = source[k * result.stride];
    }
  }
}

}  // namespace

void multiply_in_tiles(const Device& device, const Gemm& gemm, Symmetry of_result) {
  const bool is_symmetric = of_result == Symmetry::symmetric;
  // The width divides the height, so that each block on the diagonal lies within one tile.
  constexpr std::int64_t height = 768;
  const std::int64_t width = is_symmetric ? 96 : 384;
  const std::int64_t down = divide_up(gemm.rows, height), across = divide_up(gemm.columns, width);
  share_out(device, gemm.count * down * across, [&](std::int64_t index, int /*worker*/) {
    const std::int64_t matrix = index / (down * across);
    const Range columns = Range{.end = gemm.columns}.slice(index / down % across, width);
    const Range all_rows{.end = is_symmetric ? columns.end : gemm.rows};
    if (index % down * height >= all_rows.end) return;
    const Range rows = all_rows.slice(index % down, height);
    multiply_tile({starting_at(gemm.first, matrix, rows.begin, 0),
                   starting_at(gemm.second, matrix, 0, columns.begin),
                   starting_at(gemm.result, matrix, rows.begin, columns.begin), rows.size(),
                   columns.size(), gemm.terms, 1});
    if (!is_symmetric) return;
    const Gemm::Operand whole = starting_at(gemm.result, matrix, 0, 0);
    const Range above = rows.within({.end = columns.begin});
    if (whole.type == DataType::bfloat16) return mirror<BFloat16>(whole, above, columns);
    with_arithmetic(whole.type, [&](auto real) { mirror<decltype(real)>(whole, above, columns); });
  });
}

}  // namespace fusestep::detail
