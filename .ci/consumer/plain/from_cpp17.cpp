// SPDX-License-Identifier: Apache-2.0
#include <fusestep/fusestep.h>

#include <cstdio>

static_assert(__cplusplus == 201703L, "FuseStep::c has changed the language standard");
#if defined(_OPENMP) || defined(KOKKOS_DEPENDENCE)
#error "FuseStep::c has passed on Kokkos's flags"
#endif
#if FUSESTEP_VERSION_MAJOR == 0 && FUSESTEP_VERSION_MINOR < 2
#error "the version's macros are missing"
#endif

int main() { std::puts(fusestep_build_info()); }
