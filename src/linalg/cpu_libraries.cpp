// SPDX-License-Identifier: Apache-2.0
#include "linalg/cpu_libraries.hpp"

#include <fusestep/config.hpp>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <mutex>
#include <string_view>
#include <type_traits>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming): the libraries' names
// A BLAS may read 32 or 64 bits of an integer. On a little-endian machine, both give its value.
using Integer = std::conditional_t<std::endian::native == std::endian::little, std::int64_t, int>;
using In = const Integer*;
// The last arguments are the lengths of the strings, which Fortran passes implicitly.
template <class Real>
using FortranGemm = void(const char*, const char*, In, In, In, const Real*, const Real*, In,
                         const Real*, In, const Real*, Real*, In, std::size_t, std::size_t);
template <class Real>
using FortranGeqrf = void(In, In, Real*, In, Real*, Real*, In, Integer*);
template <class Real>
using FortranOrgqr = void(In, In, In, Real*, In, const Real*, Real*, In, Integer*);
template <class Real>
using FortranSyevd = void(const char*, const char*, In, Real*, In, Real*, Real*, In, Integer*, In,
                          Integer*, std::size_t, std::size_t);
extern "C" {
FortranGemm<float> sgemm_;
FortranGemm<double> dgemm_;
FortranGeqrf<float> sgeqrf_;
FortranGeqrf<double> dgeqrf_;
FortranOrgqr<float> sorgqr_;
FortranOrgqr<double> dorgqr_;
FortranSyevd<float> ssyevd_;
FortranSyevd<double> dsyevd_;
[[gnu::weak]] char* openblas_get_config();
[[gnu::weak]] int openblas_get_parallel();
[[gnu::weak]] int openblas_get_num_threads();
[[gnu::weak]] void openblas_set_num_threads(int);
[[gnu::weak]] int omp_get_max_threads();
[[gnu::weak]] void omp_set_num_threads(int);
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

/// While one of these lives, the BLAS uses no threads. They would compete with ours, and may hang
/// when OpenMP's threads call it.
class BlasCall {
 public:
  BlasCall() {
    if (!has_own_threads()) return;
    // This setting belongs to the whole process.
    const std::scoped_lock lock(mutex);
    if (users++ > 0) return;
    former = openblas_get_num_threads();
    openblas_set_num_threads(1);
  }
  BlasCall(const BlasCall&) = delete;
  BlasCall& operator=(const BlasCall&) = delete;
  ~BlasCall() {
    if (!has_own_threads()) return;
    const std::scoped_lock lock(mutex);
    if (--users == 0) openblas_set_num_threads(former);
  }

 private:
  static bool has_own_threads() {
    return openblas_get_parallel != nullptr && openblas_get_parallel() == 1;
  }

  static inline std::mutex mutex;
  static inline int users = 0;
  static inline int former = 1;
  std::unique_lock<std::mutex> turn_ = wait_for_blas();
  WithoutOpenMp without_openmp_;
};

template <class Real, class Single, class Double>
constexpr auto* routine_for(Single* single, Double* twice) {
  if constexpr (std::is_same_v<Real, float>) {
    return single;
  } else {
    return twice;
  }
}

template <class Real>
void call_gemm(const backend::Gemm& gemm) {
  const auto& [first, second, result, rows, columns, terms, count] = gemm;
  const Integer sizes[]{Integer(rows), Integer(columns), Integer(terms)};
  const Integer strides[]{Integer(first.stride), Integer(second.stride), Integer(result.stride)};
  const Real one = 1;
  const Real zero = 0;
  const BlasCall call;
  routine_for<Real>(&sgemm_, &dgemm_)(
      first.is_transposed ? "T" : "N", second.is_transposed ? "T" : "N", &sizes[0], &sizes[1],
      &sizes[2], &one, static_cast<const Real*>(first.data), &strides[0],
      static_cast<const Real*>(second.data), &strides[1], &zero, static_cast<Real*>(result.data),
      &strides[2], 1, 1);
}

/// Room for LAPACK that starts on a cache line, since a BLAS may round differently elsewhere.
template <class Real>
class AlignedRoom {
 public:
  explicit AlignedRoom(std::int64_t size) : lines_(size * sizeof(Real) / sizeof(Line) + 1) {}
  [[nodiscard]] Real* data() { return reinterpret_cast<Real*>(lines_.data()); }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::vector<Line> lines_;
};

}  // namespace

WithoutOpenMp::WithoutOpenMp() {
  if (omp_get_max_threads != nullptr) former_ = omp_get_max_threads();
  if (former_ > 1) omp_set_num_threads(1);
}

WithoutOpenMp::~WithoutOpenMp() {
  if (former_ > 1) omp_set_num_threads(former_);
}

std::string describe_blas() {
  return openblas_get_config != nullptr ? openblas_get_config() : "yes";
}

void multiply_with_blas(const backend::Gemm& gemm) {
  if (gemm.first.type == DataType::float64) return call_gemm<double>(gemm);
  call_gemm<float>(gemm);
}

#if FUSESTEP_HAS_LAPACK

template <class Real>
void replace_by_q(Real* square, std::int64_t side) {
  const auto n = Integer(side);
  const Integer size = 64 * n;
  AlignedRoom<Real> scales(n), work(size);
  Integer status = 0;
  const BlasCall call;
  routine_for<Real>(&sgeqrf_, &dgeqrf_)(&n, &n, square, &n, scales.data(), work.data(), &size,
                                        &status);
  routine_for<Real>(&sorgqr_, &dorgqr_)(&n, &n, &n, square, &n, scales.data(), work.data(), &size,
                                        &status);
}

template <class Real>
bool replace_by_eigenvectors(Real* square, std::int64_t side) {
  const auto n = Integer(side);
  const Integer size = 1 + 70 * n + 2 * n * n;
  const Integer integer_size = 3 + 5 * n;
  AlignedRoom<Real> values(n), work(size);
  std::vector<Integer> integers(integer_size);
  Integer status = 0;
  const BlasCall call;
  routine_for<Real>(&ssyevd_, &dsyevd_)("V", "L", &n, square, &n, values.data(), work.data(), &size,
                                        integers.data(), &integer_size, &status, 1, 1);
  return status == 0;
}

template void replace_by_q(float*, std::int64_t);
template void replace_by_q(double*, std::int64_t);
template bool replace_by_eigenvectors(float*, std::int64_t);
template bool replace_by_eigenvectors(double*, std::int64_t);

#endif

}  // namespace fusestep::detail
