# SPDX-License-Identifier: Apache-2.0
cmake_minimum_required(VERSION 3.25)
project(FuseStep VERSION 0.3.0 LANGUAGES C CXX
        DESCRIPTION "Fused optimizers as Kokkos kernels, for HPC training codes")

option(FUSESTEP_ENABLE_MPI "Shard optimizers over MPI ranks" ON)
option(FUSESTEP_ENABLE_HDF5 "Save and load HDF5 checkpoints" ON)
option(FUSESTEP_ENABLE_KOKKOS_KERNELS "Use Kokkos Kernels for dense linear algebra" ON)
set(FUSESTEP_ENABLE_NCCL AUTO CACHE STRING "Use NCCL, or RCCL with HIP: ON, OFF, or AUTO if found")
set_property(CACHE FUSESTEP_ENABLE_NCCL PROPERTY STRINGS AUTO ON OFF)
option(FUSESTEP_BUILD_FORTRAN "Build the Fortran module" OFF)
option(FUSESTEP_BUILD_PYTHON "Build the Python package" OFF)
option(FUSESTEP_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(FUSESTEP_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(FUSESTEP_BUILD_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(FUSESTEP_WERROR "Treat compiler warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
if(NOT CMAKE_CXX_STANDARD OR CMAKE_CXX_STANDARD LESS 20)
  set(CMAKE_CXX_STANDARD 20)
endif()
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# For a project that has FuseStep as a subproject, as find_package would set them.
foreach(part MPI HDF5 KOKKOS_KERNELS)
  set(FuseStep_ENABLE_${part} ${FUSESTEP_ENABLE_${part}} CACHE INTERNAL "")
endforeach()

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/Language.cmake)
include(cmake/Bindings.cmake)
include(cmake/Nccl.cmake)
include(cmake/GpuBlas.cmake)
include(cmake/Warnings.cmake)

add_subdirectory(src)
if(FUSESTEP_ENABLE_MPI)
  target_compile_definitions(fusestep INTERFACE ${FUSESTEP_MPI_DEFINITIONS})
  include(cmake/CrayMpich.cmake)
endif()
include(cmake/Install.cmake)

if(FUSESTEP_BUILD_TESTS)
  enable_testing()
  set(fusestep_test_timeout 300)
  if(fusestep_backend STREQUAL "sycl") # each rank may first compile the kernels
    set(fusestep_test_timeout 1200)
  endif()
  # Tests use more threads and ranks than a small machine has cores.
  set(fusestep_test_environment OMP_NUM_THREADS=1 OMP_PROC_BIND=false OMP_WAIT_POLICY=passive
      KOKKOS_DISABLE_WARNINGS=1 OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_rmaps_base_oversubscribe=1
      PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe)
  add_subdirectory(tests)
endif()
if(FUSESTEP_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(FUSESTEP_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()

fusestep_set_language(${PROJECT_SOURCE_DIR})
