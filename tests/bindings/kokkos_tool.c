/* SPDX-License-Identifier: Apache-2.0 */
/* A Kokkos tool that, like a profiler, says nothing before Kokkos is finalised. */
#include <stdint.h>
#include <stdio.h>

static long kernels = 0;

void kokkosp_begin_parallel_for(const char* label, uint32_t device, uint64_t* id) {
  (void)label;
  (void)device;
  *id = (uint64_t)kernels++;
}

void kokkosp_finalize_library(void) {
  printf("the tool saw %s\n", kernels > 0 ? "kernels" : "nothing");
  fflush(stdout);
}
