# SPDX-License-Identifier: Apache-2.0
# Finds what the options ask for, and says how to get what is missing.

function(fusestep_missing what spack debian option)
  message(FATAL_ERROR
    "FuseStep needs ${what} and did not find it.\n"
    "Get it with `spack install ${spack}` or from the Debian 13 package ${debian}, and add its "
    "prefix to CMAKE_PREFIX_PATH; or pass -D${option}=OFF to build without it. "
    "On Debian, `FUSESTEP_ENV=tree scripts/dev test` sets everything up by itself.")
endfunction()

include(${CMAKE_CURRENT_LIST_DIR}/Kokkos.cmake)

if(FUSESTEP_ENABLE_KOKKOS_KERNELS)
  if(NOT TARGET Kokkos::kokkoskernels AND NOT TARGET KokkosKernels::all_libs)
    find_package(KokkosKernels CONFIG QUIET)
  endif()
  add_library(fusestep_kokkos_kernels INTERFACE)
  if(TARGET Kokkos::kokkoskernels)
    target_link_libraries(fusestep_kokkos_kernels INTERFACE Kokkos::kokkoskernels)
  elseif(TARGET KokkosKernels::all_libs) # as part of Trilinos
    target_link_libraries(fusestep_kokkos_kernels INTERFACE KokkosKernels::all_libs)
  else()
    fusestep_missing("Kokkos Kernels" kokkos-kernels libtrilinos-kokkos-kernels-dev
                     FUSESTEP_ENABLE_KOKKOS_KERNELS)
  endif()
endif()

# For Muon and SOAP. Without a BLAS, a CPU's products are those of Kokkos Kernels. Without LAPACK
# there is no SOAP, and without oneDNN a CPU multiplies no 16-bit numbers.
set(FUSESTEP_HAS_BLAS OFF)
set(FUSESTEP_HAS_LAPACK OFF)
set(FUSESTEP_HAS_ONEDNN OFF)
if(FUSESTEP_ENABLE_KOKKOS_KERNELS AND NOT CMAKE_DISABLE_FIND_PACKAGE_BLAS)
  block(PROPAGATE FUSESTEP_HAS_BLAS BLAS_LIBRARIES FUSESTEP_HAS_LAPACK LAPACK_LIBRARIES
                  FUSESTEP_HAS_ONEDNN)
    set(BLA_SIZEOF_INTEGER 4)
    find_package(BLAS)
    set(FUSESTEP_HAS_BLAS ${BLAS_FOUND})
    if(BLAS_FOUND)
      find_package(LAPACK)
      find_package(dnnl 3 CONFIG QUIET)
      if(LAPACK_FOUND)
        set(FUSESTEP_HAS_LAPACK ON)
      endif()
      # With another runtime it would start threads of its own, and the bits would depend on them.
      # nvcc 13 crashes on its header.
      if(dnnl_FOUND AND DNNL_CPU_RUNTIME MATCHES "^(OMP|SEQ)$" AND NOT CUDA IN_LIST Kokkos_DEVICES)
        set(FUSESTEP_HAS_ONEDNN ON)
      endif()
    endif()
  endblock()
endif()

# mpi.h would otherwise pull in the retired C++ bindings, and their library.
set(FUSESTEP_MPI_DEFINITIONS OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)

if(FUSESTEP_ENABLE_MPI)
  find_package(MPI COMPONENTS C)
  if(NOT MPI_C_FOUND)
    fusestep_missing(MPI openmpi libopenmpi-dev FUSESTEP_ENABLE_MPI)
  endif()
  target_compile_definitions(MPI::MPI_C INTERFACE ${FUSESTEP_MPI_DEFINITIONS})
endif()

if(FUSESTEP_ENABLE_HDF5)
  set(HDF5_PREFER_PARALLEL ${FUSESTEP_ENABLE_MPI}) # as the program that links us may use it
  find_package(HDF5 COMPONENTS C)
  if(NOT HDF5_FOUND)
    fusestep_missing(HDF5 hdf5 libhdf5-dev FUSESTEP_ENABLE_HDF5)
  endif()
  add_library(fusestep_hdf5 INTERFACE)
  target_link_libraries(fusestep_hdf5 INTERFACE HDF5::HDF5)
  if(HDF5_IS_PARALLEL) # hdf5.h then includes mpi.h, even if we use no MPI
    find_package(MPI REQUIRED COMPONENTS C)
    target_link_libraries(fusestep_hdf5 INTERFACE MPI::MPI_C)
    target_compile_definitions(fusestep_hdf5 INTERFACE ${FUSESTEP_MPI_DEFINITIONS})
  endif()
endif()

# The library itself builds without the tool's dependency. The tests run the tool.
find_package(nlohmann_json 3 CONFIG QUIET)
set(wants_tools OFF)
if(nlohmann_json_FOUND OR FUSESTEP_BUILD_TESTS)
  set(wants_tools ON)
elseif(FUSESTEP_ENABLE_HDF5 AND NOT DEFINED FUSESTEP_BUILD_TOOLS)
  message(STATUS "FuseStep: leaving out fusestep-inspect, which needs nlohmann's JSON library")
endif()
option(FUSESTEP_BUILD_TOOLS "Build fusestep-inspect" ${wants_tools})
if(FUSESTEP_BUILD_TOOLS AND FUSESTEP_ENABLE_HDF5 AND NOT nlohmann_json_FOUND)
  fusestep_missing("nlohmann's JSON library" nlohmann-json nlohmann-json3-dev FUSESTEP_BUILD_TOOLS)
endif()

if(FUSESTEP_BUILD_TESTS)
  find_package(Catch2 3 CONFIG QUIET)
  if(NOT Catch2_FOUND)
    fusestep_missing("Catch2 3" catch2 libcatch2-dev FUSESTEP_BUILD_TESTS)
  endif()
endif()

foreach(part EXAMPLES BENCHMARKS)
  if(FUSESTEP_BUILD_${part})
    find_package(CLI11 2 CONFIG QUIET)
    if(NOT CLI11_FOUND)
      fusestep_missing("CLI11 2" cli11 libcli11-dev FUSESTEP_BUILD_${part})
    endif()
  endif()
endforeach()

if(FUSESTEP_BUILD_EXAMPLES AND FUSESTEP_ENABLE_KOKKOS_KERNELS)
  find_package(ZLIB)
  if(NOT ZLIB_FOUND)
    fusestep_missing(zlib zlib zlib1g-dev FUSESTEP_BUILD_EXAMPLES)
  endif()
endif()
