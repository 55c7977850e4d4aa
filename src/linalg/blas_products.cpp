// SPDX-License-Identifier: Apache-2.0
// Kokkos's threads share out fixed tiles of a product, and each calls the BLAS for its own. So the
// bits do not depend on the number of threads, and a symmetric result needs only its upper tiles.

#include "device/launch.hpp"
#include "linalg/products.hpp"

#include <algorithm>
#include <bit>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string_view>

// NOLINTBEGIN(readability-identifier-naming): the BLAS's names
// A BLAS may read 32 or 64 bits of an integer. On a little-endian machine, both give its value.
using Integer = std::conditional_t<std::endian::native == std::endian::little, std::int64_t, int>;
// The last two arguments are the lengths of the two strings, which Fortran passes implicitly.
template <class Real>
using FortranGemm = void(const char*, const char*, const Integer*, const Integer*, const Integer*,
                         const Real*, const Real*, const Integer*, const Real*, const Integer*,
                         const Real*, Real*, const Integer*, std::size_t, std::size_t);
extern "C" {
FortranGemm<float> sgemm_;
FortranGemm<double> dgemm_;
[[gnu::weak]] char* openblas_get_config();
[[gnu::weak]] int openblas_get_parallel();
[[gnu::weak]] int openblas_get_num_threads();
[[gnu::weak]] void openblas_set_num_threads(int);
}
// NOLINTEND(readability-identifier-naming)

namespace fusestep::detail {
namespace {

/// An OpenBLAS that was built without threads, as Debian's serial one is, gives wrong results when
/// two threads call it at once.
std::unique_lock<std::mutex> wait_for_blas() {
  static const bool takes_turns = [] {
    const std::string_view options = openblas_get_config != nullptr ? openblas_get_config() : "";
    return options.find("SINGLE_THREADED") != std::string_view::npos &&
           options.find("USE_LOCKING") == std::string_view::npos;
  }();
  static std::mutex mutex;
  return takes_turns ? std::unique_lock(mutex) : std::unique_lock<std::mutex>();
}

/// While one of these lives, an OpenBLAS with threads of its own uses none. They would compete with
/// ours, and may hang when OpenMP's threads call it. The setting belongs to the whole process.
class WithoutBlasThreads {
 public:
  WithoutBlasThreads() {
    const std::scoped_lock lock(mutex);
    if (!has_own_threads() || users++ > 0) return;
    former = openblas_get_num_threads();
    openblas_set_num_threads(1);
  }
  WithoutBlasThreads(const WithoutBlasThreads&) = delete;
  WithoutBlasThreads& operator=(const WithoutBlasThreads&) = delete;
  ~WithoutBlasThreads() {
    const std::scoped_lock lock(mutex);
    if (has_own_threads() && --users == 0) openblas_set_num_threads(former);
  }

 private:
  static bool has_own_threads() {
    return openblas_get_parallel != nullptr && openblas_get_parallel() == 1;
  }

  static inline std::mutex mutex;
  static inline int users = 0;
  static inline int former = 1;
};

template <class Real>
struct TileKernel {
  static constexpr const char* label = "FuseStep::linalg::product";
  static constexpr std::int64_t height = 768;
  Product<Real> product;

  /// The width divides the height, so that each block on the diagonal lies within one tile.
  [[nodiscard]] std::int64_t width() const { return is_symmetric() ? 192 : 384; }
  [[nodiscard]] bool is_symmetric() const { return product.symmetry == Symmetry::symmetric; }
  [[nodiscard]] std::int64_t tiles_down() const { return divide_up(product.result.rows, height); }
  [[nodiscard]] std::int64_t tiles_across() const {
    return divide_up(product.result.columns, width());
  }

  void operator()(std::int64_t index) const {
    const std::int64_t matrix = index / (tiles_down() * tiles_across());
    const Range columns =
        Range{.end = product.result.columns}.slice(index / tiles_down() % tiles_across(), width());
    const Range all_rows{.end = is_symmetric() ? columns.end : product.result.rows};
    if (index % tiles_down() * height >= all_rows.end) return;
    const Range rows = all_rows.slice(index % tiles_down(), height);
    multiply_tile(matrix, rows, columns);
    for (std::int64_t column = columns.begin; product.combines() && column < columns.end;
         ++column) {
      product.combine(matrix, rows.begin, column, rows.size());
    }
    if (is_symmetric()) mirror(matrix, rows, columns);
  }

  void multiply_tile(std::int64_t matrix, Range rows, Range columns) const {
    const auto& [first, second, result, count, combination, transposed, symmetry] = product;
    const bool turns_first = transposed == Transposed::first;
    const bool turns_second = transposed == Transposed::second;
    const Integer sizes[]{Integer(rows.size()), Integer(columns.size()), Integer(product.terms())};
    const Integer strides[]{Integer(first.rows), Integer(second.rows), Integer(result.rows)};
    const Real one = 1;
    const Real zero = 0;
    FortranGemm<Real>* gemm = nullptr;
    if constexpr (std::is_same_v<Real, float>) {
      gemm = &sgemm_;
    } else {
      gemm = &dgemm_;
    }
    const auto turn = wait_for_blas();
    gemm(turns_first ? "T" : "N", turns_second ? "T" : "N", &sizes[0], &sizes[1], &sizes[2], &one,
         turns_first ? first.at(matrix, 0, rows.begin) : first.at(matrix, rows.begin, 0),
         &strides[0],
         turns_second ? second.at(matrix, columns.begin, 0) : second.at(matrix, 0, columns.begin),
         &strides[1], &zero, result.at(matrix, rows.begin, columns.begin), &strides[2], 1, 1);
  }

  /// Copies the tile's part of the upper triangle to the lower one, in blocks that stay in the
  /// first-level cache.
  void mirror(std::int64_t matrix, Range rows, Range columns) const {
    constexpr std::int64_t block = 16;
    for (std::int64_t left = columns.begin; left < columns.end; left += block) {
      const std::int64_t right = std::min(left + block, columns.end);
      for (std::int64_t row = rows.begin; row < std::min(rows.end, right); ++row) {
        for (std::int64_t column = std::max(left, row + 1); column < right; ++column) {
          *product.result.at(matrix, column, row) = *product.result.at(matrix, row, column);
        }
      }
    }
  }
};

}  // namespace

template <class Real>
bool multiply_with_blas(const Device& device, const Product<Real>& product) {
  if (std::max({product.result.rows, product.result.columns, product.terms()}) > INT_MAX)
    return false;
  const TileKernel<Real> kernel{product};
  const std::int64_t tiles = product.count * kernel.tiles_down() * kernel.tiles_across();
  Launch launch = launch_of(kernel, tiles, &each_item<TileKernel<Real>>);
  launch.deals_items = true;
  const WithoutBlasThreads guard;
  submit(device, launch);
  return true;
}

template bool multiply_with_blas(const Device&, const Product<float>&);
template bool multiply_with_blas(const Device&, const Product<double>&);

}  // namespace fusestep::detail
