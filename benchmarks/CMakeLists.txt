# SPDX-License-Identifier: Apache-2.0

add_library(fusestep_bench_support STATIC model.cpp results.cpp)
target_include_directories(fusestep_bench_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fusestep_bench_support PUBLIC FuseStep::fusestep fusestep_warnings)
# The limit, and the Kokkos Kernels calls, get the flags that the library's kernels have.
fusestep_add_cxx_options(fusestep_bench_support PUBLIC ${FUSESTEP_KERNEL_FLAGS})

add_executable(fusestep-bench
  copy.cpp custom_rule.cpp fields.cpp formats.cpp limit.cpp main.cpp one_process.cpp race.cpp
  set_up.cpp uses/interfaces.cpp uses/problem.cpp uses/timing.cpp uses/use.cpp)
if(FUSESTEP_BUILD_FORTRAN)
  add_library(fusestep_bench_fortran STATIC uses/interface.f90)
  target_link_libraries(fusestep_bench_fortran PRIVATE FuseStep::fortran)
  fusestep_check_plain_languages(fusestep_bench_fortran)
  target_link_libraries(fusestep-bench PRIVATE fusestep_bench_fortran)
  target_compile_definitions(fusestep-bench PRIVATE FUSESTEP_BENCH_FORTRAN)
endif()
target_link_libraries(fusestep-bench PRIVATE fusestep_bench_support FuseStep::rules CLI11::CLI11)
# These time nothing, and build slowly.
fusestep_skip_optimising(main.cpp)
fusestep_skip_optimising(uses/timing.cpp)
if(FUSESTEP_ENABLE_MPI)
  target_sources(fusestep-bench PRIVATE sharded.cpp)
endif()
if(FUSESTEP_ENABLE_KOKKOS_KERNELS)
  target_sources(fusestep-bench PRIVATE composed.cpp muon.cpp)
  target_link_libraries(fusestep-bench PRIVATE fusestep_kokkos_kernels)
endif()
if(FUSESTEP_ENABLE_MPI AND FUSESTEP_HAS_NCCL)
  target_sources(fusestep-bench PRIVATE nccl.cpp)
  target_compile_definitions(fusestep-bench PRIVATE FUSESTEP_BENCH_NCCL)
  target_link_libraries(fusestep-bench PRIVATE fusestep_nccl)
endif()

# These tests check only that every section runs to its end, never a time.
if(FUSESTEP_BUILD_TESTS AND fusestep_backend STREQUAL host)
  set(briefly --rounds 1 --shrink 100)
  fusestep_add_test(benchmark PROGRAM fusestep-bench ARGUMENTS ${briefly})
  fusestep_add_test(benchmark.wide PROGRAM fusestep-bench ARGUMENTS ${briefly} --only uses --wide)
  if(FUSESTEP_ENABLE_KOKKOS_KERNELS)
    fusestep_add_test(benchmark.muon PROGRAM fusestep-bench ARGUMENTS ${briefly} --only muon)
  endif()
  if(FUSESTEP_ENABLE_MPI)
    fusestep_add_test(benchmark PROGRAM fusestep-bench ARGUMENTS ${briefly} RANKS 2)
  endif()
endif()

if(fusestep_backend STREQUAL host)
  add_executable(fusestep-bench-loops EXCLUDE_FROM_ALL copy.cpp loops.cpp race.cpp)
  target_link_libraries(fusestep-bench-loops PRIVATE fusestep_bench_support FuseStep::rules)
endif()

if(FUSESTEP_ENABLE_HDF5)
  add_executable(fusestep-bench-checkpoint checkpoint.cpp)
  target_link_libraries(fusestep-bench-checkpoint PRIVATE fusestep_bench_support)
endif()

if(FUSESTEP_ENABLE_HDF5 AND FUSESTEP_ENABLE_MPI AND HDF5_IS_PARALLEL)
  add_executable(fusestep-bench-hdf5 EXCLUDE_FROM_ALL collective_hdf5.cpp)
  target_link_libraries(fusestep-bench-hdf5 PRIVATE fusestep_bench_support fusestep_hdf5)
endif()

find_library(FUSESTEP_SIMGRID_LIBRARY simgrid)
find_path(FUSESTEP_SIMGRID_INCLUDE_DIR simgrid/s4u.hpp)
if(FUSESTEP_SIMGRID_LIBRARY AND FUSESTEP_SIMGRID_INCLUDE_DIR AND fusestep_backend STREQUAL host)
  add_executable(fusestep-bench-scaling EXCLUDE_FROM_ALL scaling/main.cpp scaling/simulation.cpp)
  target_include_directories(fusestep-bench-scaling SYSTEM PRIVATE ${FUSESTEP_SIMGRID_INCLUDE_DIR})
  target_link_libraries(fusestep-bench-scaling PRIVATE
    fusestep_bench_support ${FUSESTEP_SIMGRID_LIBRARY})
endif()
