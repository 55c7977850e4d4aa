// SPDX-License-Identifier: Apache-2.0
#pragma once

// The one header that knows which backend is compiling. All other code asks here.

#include <Kokkos_Macros.hpp>

#include <cstdint>

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__) || defined(__SYCL_DEVICE_ONLY__)
/// A device compiler reads each file once for the host and once for the device.
#define FUSESTEP_DEVICE_PASS 1
#else
#define FUSESTEP_DEVICE_PASS 0
#endif

#if defined(__x86_64__) && defined(__GNUC__) && !FUSESTEP_DEVICE_PASS
#define FUSESTEP_X86 1
#else
#define FUSESTEP_X86 0
#endif

// Whether the compiler can build formats/bundles.hpp. nvcc cannot pass Clang's shuffle builtin
// through to the host compiler.
#if FUSESTEP_DEVICE_PASS || defined(__NVCOMPILER) || (defined(__NVCC__) && defined(__clang__)) || \
    __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#define FUSESTEP_HAS_BUNDLES 0
#else
#define FUSESTEP_HAS_BUNDLES 1
#endif

/// Builds a vector whose element i is element `places[i]` of the concatenation of `a` and `b`.
#if defined(__clang__)
#define FUSESTEP_SHUFFLE(Vector, a, b, places) __builtin_shufflevector(a, b, places)
#else
#define FUSESTEP_SHUFFLE(Vector, a, b, places) __builtin_shuffle(a, b, Vector{places})
#endif

// For `__attribute__((target(...)))`. device/tuning.cpp asks the processor for the same features.
#define FUSESTEP_AVX2_FEATURES "avx2,f16c"
#define FUSESTEP_AVX512_FEATURES "avx512f,avx512bw,avx512dq,avx512vl,f16c"

// FUSESTEP_UNROLL keeps a GPU thread's arrays in registers, and FUSESTEP_NO_UNROLL keeps a long
// body from taking twice the registers. FUSESTEP_VECTORISE marks a CPU's loop
// as having independent iterations. FUSESTEP_VECTORISE_SHORT does so for a short loop of fixed
// length, which Clang would unroll first, and then no longer know to be independent.
#if FUSESTEP_DEVICE_PASS
#define FUSESTEP_UNROLL _Pragma("unroll")
#define FUSESTEP_NO_UNROLL _Pragma("unroll 1")
#define FUSESTEP_VECTORISE
#define FUSESTEP_VECTORISE_SHORT
#elif defined(__clang__) && !defined(__NVCC__)
#define FUSESTEP_UNROLL
#define FUSESTEP_NO_UNROLL
#define FUSESTEP_VECTORISE _Pragma("clang loop vectorize(assume_safety)")
#define FUSESTEP_VECTORISE_SHORT _Pragma("clang loop vectorize(assume_safety) unroll(disable)")
#else
#define FUSESTEP_UNROLL
#define FUSESTEP_NO_UNROLL
#define FUSESTEP_VECTORISE _Pragma("omp simd")
#define FUSESTEP_VECTORISE_SHORT FUSESTEP_VECTORISE
#endif

// FUSESTEP_UNROLL_STATE is for a loop over a rule's state arrays. Below -O3 GCC would leave it
// rolled, and then not vectorise the loop around it. FUSESTEP_UNROLL_BY is for host code.
#if FUSESTEP_DEVICE_PASS || defined(__clang__) || defined(__NVCC__)
#define FUSESTEP_UNROLL_STATE FUSESTEP_UNROLL
#define FUSESTEP_UNROLL_BY(count)
#else
#define FUSESTEP_PRAGMA(text) _Pragma(#text)
#define FUSESTEP_UNROLL_BY(count) FUSESTEP_PRAGMA(GCC unroll count)
#define FUSESTEP_UNROLL_STATE FUSESTEP_UNROLL_BY(16)
#endif

/// A build that is only for checking may define this as nothing, and then compiles much sooner.
#ifndef FUSESTEP_FLATTEN
#define FUSESTEP_FLATTEN flatten
#endif

/// For a function that calls a lambda. Clang's `flatten` goes one level deep, and a lambda that is
/// left out of line is compiled for the baseline instruction set.
#if defined(__clang__)
#define FUSESTEP_FLAT_FUNCTION __attribute__((FUSESTEP_FLATTEN)) KOKKOS_FORCEINLINE_FUNCTION
#else
#define FUSESTEP_FLAT_FUNCTION KOKKOS_FORCEINLINE_FUNCTION
#endif

/// Names the conversion of fp16 that a compiler turns into a CPU's own instruction, if there is
/// one.
#if defined(__aarch64__)
#define FUSESTEP_CPU_FLOAT16(function) backend::function
#else
#define FUSESTEP_CPU_FLOAT16(function) function
#endif

#if defined(KOKKOS_ENABLE_OPENMP)
#define FUSESTEP_OPENMP 1
#else
#define FUSESTEP_OPENMP 0
#endif

#if defined(KOKKOS_ENABLE_HIP)
#define FUSESTEP_HIP 1
#else
#define FUSESTEP_HIP 0
#endif

#if defined(KOKKOS_ENABLE_THREADS) || defined(KOKKOS_ENABLE_HPX)
/// The host's threads are not OpenMP's, and last as long as Kokkos.
#define FUSESTEP_THREAD_POOL true
#else
#define FUSESTEP_THREAD_POOL false
#endif

// CUDA and HIP differ by the prefix of each name in their runtimes.
#if defined(KOKKOS_ENABLE_CUDA)
#define FUSESTEP_BACKEND cuda
#define FUSESTEP_GPU(name) cuda##name
#define FUSESTEP_GPU_MEMBER(name) cuda_##name
#define FUSESTEP_GPU_POINTER_ATTRIBUTES cudaPointerAttributes
#elif defined(KOKKOS_ENABLE_HIP)
#define FUSESTEP_BACKEND hip
#define FUSESTEP_GPU(name) hip##name
#define FUSESTEP_GPU_MEMBER(name) hip_##name
#define FUSESTEP_GPU_POINTER_ATTRIBUTES hipPointerAttribute_t
#elif defined(KOKKOS_ENABLE_SYCL)
#define FUSESTEP_BACKEND sycl
#else
#define FUSESTEP_BACKEND host
#endif

namespace fusestep::detail::backend {

enum class Kind : std::uint8_t { host, cuda, hip, sycl };

/// The backend of Kokkos's default execution space.
inline constexpr Kind kind = Kind::FUSESTEP_BACKEND;
inline constexpr bool has_device = kind != Kind::host;
/// Whether Kokkos can run on another GPU than the one that it was started on.
inline constexpr bool supports_several_gpus = kind != Kind::hip || KOKKOS_VERSION >= 40600;

/// Keeps the compiler from moving work on loaded values ahead of the last load. All threads of a
/// warp must call it.
KOKKOS_FORCEINLINE_FUNCTION void end_loads() {
#if defined(__CUDA_ARCH__)
  __syncwarp();
#endif
}

#if defined(__CUDA_ARCH__)
__device__ inline float widen_float16(std::uint16_t bits) {
  float value = 0;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
__device__ inline std::uint16_t round_to_float16(float value) {
  std::uint16_t bits = 0;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#elif defined(__aarch64__) && !FUSESTEP_DEVICE_PASS
inline float widen_float16(std::uint16_t bits) { return __builtin_bit_cast(__fp16, bits); }
inline std::uint16_t round_to_float16(float value) {
  return __builtin_bit_cast(std::uint16_t, static_cast<__fp16>(value));
}
#elif FUSESTEP_DEVICE_PASS
KOKKOS_FORCEINLINE_FUNCTION float widen_float16(std::uint16_t bits) {
  return static_cast<float>(__builtin_bit_cast(_Float16, bits));
}
KOKKOS_FORCEINLINE_FUNCTION std::uint16_t round_to_float16(float value) {
  return __builtin_bit_cast(std::uint16_t, static_cast<_Float16>(value));
}
#endif

}  // namespace fusestep::detail::backend
