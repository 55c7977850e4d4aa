# SPDX-License-Identifier: Apache-2.0
target_sources(fusestep PRIVATE blocks.cpp symmetric_tiles.cpp)
if(FUSESTEP_ENABLE_KOKKOS_KERNELS)
  target_sources(fusestep PRIVATE newton_schulz.cpp products.cpp)
  target_link_libraries(fusestep PRIVATE fusestep_kokkos_kernels)
endif()

# These link files, not targets such as BLAS::BLAS, which in the program that links us may be
# another library, with 64-bit integers.
if(FUSESTEP_HAS_LAPACK)
  target_sources(fusestep PRIVATE bases.cpp)
  target_link_libraries(fusestep PRIVATE ${LAPACK_LIBRARIES})
endif()
if(FUSESTEP_HAS_BLAS)
  target_sources(fusestep PRIVATE cpu_libraries.cpp cpu_products.cpp)
  target_link_libraries(fusestep PRIVATE ${BLAS_LIBRARIES})
  # Kokkos and Kokkos Kernels may declare the same functions differently.
  set_source_files_properties(cpu_libraries.cpp TARGET_DIRECTORY fusestep
    PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)
endif()
if(FUSESTEP_HAS_ONEDNN)
  get_target_property(onednn_library DNNL::dnnl LOCATION)
  get_target_property(onednn_headers DNNL::dnnl INTERFACE_INCLUDE_DIRECTORIES)
  target_sources(fusestep PRIVATE onednn.cpp)
  target_include_directories(fusestep SYSTEM PRIVATE ${onednn_headers})
  target_link_libraries(fusestep PRIVATE ${onednn_library})
  set_source_files_properties(onednn.cpp TARGET_DIRECTORY fusestep
    PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)
endif()
