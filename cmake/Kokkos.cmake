# SPDX-License-Identifier: Apache-2.0
# Kokkos::kokkos, in a supported version.

# The version is checked here, as Kokkos's own check accepts one major version only.
if(NOT TARGET Kokkos::kokkos)
  find_package(Kokkos CONFIG QUIET)
  if(Kokkos_FOUND AND Kokkos_VERSION VERSION_GREATER_EQUAL 4.5 AND Kokkos_VERSION VERSION_LESS 6)
    list(JOIN Kokkos_DEVICES ", " fusestep_backends)
    message(STATUS "Kokkos ${Kokkos_VERSION} (${fusestep_backends}): ${Kokkos_DIR}")
  else()
    set(fusestep_found "none")
    if(Kokkos_FOUND)
      set(fusestep_found "${Kokkos_VERSION} in ${Kokkos_DIR}")
      unset(Kokkos_DIR CACHE)
    endif()
    message(FATAL_ERROR
      "FuseStep needs Kokkos 4.5 to 5.x and found ${fusestep_found}.\n"
      "Load your site's module or run `spack install kokkos +openmp`, then pass "
      "-DKokkos_ROOT=<prefix>. On Debian, `scripts/dev test` sets everything up by itself.")
  endif()
endif()

if(Kokkos_ENABLE_CUDA AND Kokkos_VERSION AND Kokkos_VERSION VERSION_LESS 4.7.1)
  find_package(CUDAToolkit QUIET)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 13)
    message(FATAL_ERROR
      "CUDA ${CUDAToolkit_VERSION} needs Kokkos 4.7.01 or later, and this is ${Kokkos_VERSION}. "
      "Use a newer Kokkos, or put the CUDA 12 that built this one on PATH and in CUDAToolkit_ROOT.")
  endif()
endif()

if(Kokkos_ENABLE_HIP AND Kokkos_ENABLE_IMPL_HIP_MALLOC_ASYNC)
  message(WARNING
    "This Kokkos allocates with hipMallocAsync, which can run out of memory where hipMalloc does "
    "not, and which Kokkos advises against on ROCm 7. It is the default from Kokkos 4.6.00 to "
    "4.7.02, and in 5.0.0. Build Kokkos with -DKokkos_ENABLE_IMPL_HIP_MALLOC_ASYNC=OFF.")
endif()
