# SPDX-License-Identifier: Apache-2.0
target_sources(fusestep PRIVATE symmetric_tiles.cpp)
if(FUSESTEP_ENABLE_KOKKOS_KERNELS)
  target_sources(fusestep PRIVATE newton_schulz.cpp products.cpp)
  target_link_libraries(fusestep PRIVATE fusestep_kokkos_kernels)
endif()
if(FUSESTEP_HAS_BLAS)
  target_sources(fusestep PRIVATE blas_products.cpp)
  # Kokkos Kernels may declare the BLAS's functions differently.
  set_source_files_properties(blas_products.cpp TARGET_DIRECTORY fusestep
                              PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  # Not BLAS::BLAS, which in the program that links us may be another, with 64-bit integers.
  target_link_libraries(fusestep PRIVATE ${BLAS_LIBRARIES})
endif()
