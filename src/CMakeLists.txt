# SPDX-License-Identifier: Apache-2.0

set(FUSESTEP_HAS_MPI ${FUSESTEP_ENABLE_MPI})
set(FUSESTEP_HAS_HDF5 ${FUSESTEP_ENABLE_HDF5})
set(FUSESTEP_HAS_KOKKOS_KERNELS ${FUSESTEP_ENABLE_KOKKOS_KERNELS})
configure_file(config.hpp.in ${PROJECT_BINARY_DIR}/include/fusestep/config.hpp)

# A new rule's file is picked up without being listed.
file(GLOB rule_sources CONFIGURE_DEPENDS rules/*.cpp)

string(REGEX REPLACE "cuda|hip" cuda_hip runtime ${fusestep_backend})

add_library(fusestep
  ${rule_sources}
  backend/runtime_${runtime}.cpp
  device/device.cpp
  device/first_launch.cpp
  device/store.cpp
  device/tuning.cpp
  plan/owners.cpp
  plan/partition.cpp
  storage/avx2.cpp
  storage/avx512.cpp
  storage/strided.cpp
  step/array_kernels.cpp
  step/catalog.cpp
  step/control_kernels.cpp
  step/engine.cpp
  step/flat_buffers.cpp
  step/multi_tensor.cpp
  step/optimizer.cpp
  step/optimizer_state.cpp
  step/restoring.cpp
  step/settings.cpp
  step/shape.cpp
  step/sharded_step.cpp
  step/state_access.cpp
  step/stateless_step.cpp
  step/stepping.cpp
  step/store.cpp
  step/sum_tree.cpp
  step/table_set.cpp
  step/view_checks.cpp)
add_library(FuseStep::fusestep ALIAS fusestep)

set_target_properties(fusestep PROPERTIES POSITION_INDEPENDENT_CODE ON
                                          VERSION ${PROJECT_VERSION}
                                          SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_features(fusestep PUBLIC cxx_std_20)
target_include_directories(fusestep
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
         $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(fusestep PUBLIC Kokkos::kokkos PRIVATE fusestep_warnings)

# These decide the speed and the bits, whatever flags the caller builds with. Without errno and traps
# the loops vectorise; without contraction every instruction set, and a loop's tail, round alike; and
# fast-math would remove the tests for NaN.
set(FUSESTEP_KERNEL_FLAGS -fno-fast-math -fno-math-errno -fno-trapping-math -ffp-contract=off)
if(fusestep_compiler MATCHES "Clang|IntelLLVM")
  list(APPEND FUSESTEP_KERNEL_FLAGS -Wno-pass-failed) # unoptimised and sanitized loops stay scalar
else()
  list(APPEND FUSESTEP_KERNEL_FLAGS -fopenmp-simd) # with Clang, it would break HIP's device code
endif()
set(FUSESTEP_KERNEL_FLAGS ${FUSESTEP_KERNEL_FLAGS} PARENT_SCOPE)
fusestep_add_cxx_options(fusestep PRIVATE ${FUSESTEP_KERNEL_FLAGS})
if(fusestep_uses_nvcc)
  target_compile_options(fusestep PRIVATE $<$<COMPILE_LANGUAGE:${fusestep_language}>:--fmad=false>)
endif()

if(FUSESTEP_ENABLE_KOKKOS_KERNELS)
  target_sources(fusestep PRIVATE step/newton_schulz.cpp)
  target_link_libraries(fusestep PRIVATE fusestep_kokkos_kernels)
endif()

if(FUSESTEP_ENABLE_MPI)
  target_sources(fusestep PRIVATE exchange/communicator.cpp exchange/courier.cpp
                                  exchange/gpu_support.cpp
                                  exchange/mpi_exchange.cpp exchange/parcel_kernels.cpp)
  target_link_libraries(fusestep PUBLIC MPI::MPI_C)
endif()

if(FUSESTEP_ENABLE_HDF5)
  add_subdirectory(checkpoint)
endif()

add_subdirectory(bindings)
