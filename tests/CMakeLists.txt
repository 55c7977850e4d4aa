# SPDX-License-Identifier: Apache-2.0

# Optimising test code takes longer than running it. nvcc objects to a second -O.
string(TOUPPER "${CMAKE_BUILD_TYPE}" build_type)
string(REGEX REPLACE "-O[^ ]*" "-O0" CMAKE_${fusestep_language}_FLAGS_${build_type}
       "${CMAKE_${fusestep_language}_FLAGS_${build_type}}")
# Each file of tests would otherwise instantiate the same fixtures again.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 12)
endif()

add_subdirectory(support)

fusestep_add_test_program(fusestep-tests SOURCES
  rules/custom_rule_test.cpp rules/extremes_test.cpp rules/formulas_test.cpp rules/muon_test.cpp
  rules/passes_test.cpp rules/schedule_free_test.cpp rules/soap_test.cpp rules/stacks_test.cpp
  rules/trajectories_test.cpp
  formats/bf16_moments_test.cpp formats/coded_moments_test.cpp formats/conversions_test.cpp
  formats/binned_sum_test.cpp formats/bundles_test.cpp formats/masters_test.cpp
  formats/strides_test.cpp
  device/device_test.cpp
  kernels/control_test.cpp kernels/endurance_test.cpp kernels/repeatability_test.cpp
  state/accumulation_test.cpp state/averages_test.cpp state/block_cover_test.cpp
  state/callers_state_test.cpp state/cell_limits_test.cpp state/containers_test.cpp
  state/edited_weights_test.cpp state/management_test.cpp state/refusals_test.cpp
  state/snapshot_test.cpp state/strided_test.cpp state/views_test.cpp
  search/directions_test.cpp search/search_test.cpp
  step/graph_test.cpp step/guards_test.cpp step/multi_tensor_test.cpp step/reporting_test.cpp
  step/zero_grad_test.cpp
  bindings/device_arrays_test.cpp)
set_source_files_properties(rules/trajectories_test.cpp PROPERTIES COMPILE_DEFINITIONS
  FUSESTEP_TRAJECTORIES="${CMAKE_CURRENT_SOURCE_DIR}/rules/trajectories.txt")
foreach(topic rules formats device kernels state search step device_arrays)
  fusestep_add_test(${topic} PROGRAM fusestep-tests ARGUMENTS "[${topic}]" WITHOUT_MPI)
endforeach()

fusestep_add_test(planted_access PROGRAM fusestep-tests ARGUMENTS "[planted]")
set_tests_properties(planted_access PROPERTIES
  PASS_REGULAR_EXPRESSION "AddressSanitizer: use-after-poison" SKIP_REGULAR_EXPRESSION "SKIPPED")

if(FUSESTEP_ENABLE_MPI)
  add_library(fusestep_test_data_parallel OBJECT exchange/data_parallel.cpp)
  fusestep_use_test_support(fusestep_test_data_parallel)
  fusestep_add_test_program(fusestep-mpi-tests MPI LIBRARIES fusestep_test_data_parallel SOURCES
    comm/agreement_test.cpp
    comm/gpu_support_test.cpp
    comm/nccl_test.cpp
    exchange/costs_test.cpp
    exchange/data_parallel_test.cpp
    exchange/failure_test.cpp
    exchange/grids_test.cpp
    exchange/overlap_test.cpp
    exchange/pieces_test.cpp
    exchange/replicas_test.cpp
    exchange/snapshots_test.cpp
    exchange/traffic.cpp
    exchange/tree_test.cpp
    kernels/pinned_bits_test.cpp
    search/ranks_test.cpp)
  target_compile_definitions(fusestep-mpi-tests PRIVATE
    FUSESTEP_PINNED_BITS="${CMAKE_CURRENT_SOURCE_DIR}/kernels/pinned_bits.txt")
  if(fusestep_backend STREQUAL host) # a device sums in another order
    fusestep_add_test(pinned_bits PROGRAM fusestep-mpi-tests ARGUMENTS "[pinned]" RANKS 2)
  endif()
  fusestep_add_test(exchange PROGRAM fusestep-mpi-tests ARGUMENTS "[exchange]" RANKS 1 2 3 4 7)
  fusestep_add_test(traffic PROGRAM fusestep-mpi-tests ARGUMENTS "[traffic]" RANKS 11 16)
  fusestep_add_test(overlap PROGRAM fusestep-mpi-tests ARGUMENTS "[overlap]" RANKS 2 4)
  fusestep_add_test(failure PROGRAM fusestep-mpi-tests ARGUMENTS "[failure]" RANKS 3)

  # The library's own NCCL code takes the place of its weak refusal, and talks to a stand-in. That
  # works on the host's memory, which a SYCL device may share.
  if(fusestep_backend MATCHES "host|sycl")
    set(stand_in comm/nccl_stand_in/stand_in.cpp ${PROJECT_SOURCE_DIR}/src/comm/nccl_link.cpp)
    target_sources(fusestep_test_data_parallel PRIVATE ${stand_in})
    set_target_properties(fusestep_test_data_parallel PROPERTIES UNITY_BUILD OFF)
    target_include_directories(fusestep_test_data_parallel PUBLIC comm/nccl_stand_in)
    target_sources(fusestep-mpi-tests PRIVATE comm/nccl_calls_test.cpp)
    fusestep_add_test(nccl PROGRAM fusestep-mpi-tests ARGUMENTS "[nccl]" RANKS 3 4)
  endif()
endif()

add_subdirectory(backend)
add_subdirectory(plan)
add_subdirectory(checkpoint)
add_subdirectory(bindings)
