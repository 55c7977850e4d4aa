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
