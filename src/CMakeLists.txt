# SPDX-License-Identifier: Apache-2.0

set(FUSESTEP_HAS_MPI ${FUSESTEP_ENABLE_MPI})
set(FUSESTEP_HAS_HDF5 ${FUSESTEP_ENABLE_HDF5})
set(FUSESTEP_HAS_KOKKOS_KERNELS ${FUSESTEP_ENABLE_KOKKOS_KERNELS})
configure_file(config.hpp.in ${PROJECT_BINARY_DIR}/include/fusestep/config.hpp)
configure_file(version.h.in ${PROJECT_BINARY_DIR}/include/fusestep/version.h)

string(REGEX REPLACE "cuda|hip" cuda_hip runtime ${fusestep_backend})

add_library(fusestep
  backend/blas_${fusestep_gpu_blas}.cpp backend/instruction_sets.cpp
  backend/runtime_${runtime}.cpp
  plan/batches.cpp plan/buckets.cpp plan/layout.cpp plan/owners.cpp
  plan/rank_grid.cpp plan/itinerary.cpp plan/shard_loads.cpp plan/slots.cpp plan/topology.cpp
  settings/fields.cpp
  formats/integers.cpp formats/panels.cpp formats/planes.cpp formats/segments.cpp
  formats/strided.cpp formats/strides.cpp
  device/device.cpp device/first_launch.cpp device/huge_pages.cpp device/store.cpp device/strided_copy.cpp
  device/submit.cpp device/tuning.cpp
  comm/barrier.cpp comm/callback_channel.cpp comm/channel.cpp
  exchange/collective_job.cpp exchange/exchange.cpp exchange/job_queue.cpp exchange/moving_job.cpp
  exchange/pipeline.cpp exchange/run_kernels.cpp exchange/tree_job.cpp exchange/transport.cpp
  state/address_map.cpp state/array_table.cpp state/block_cover.cpp state/callers_state.cpp
  state/changes.cpp state/device_tables.cpp state/given_settings.cpp state/matrices.cpp
  state/optimizer_state.cpp
  state/overlap.cpp state/pieces.cpp state/replicas.cpp state/settings.cpp state/sharing.cpp
  state/state_access.cpp
  state/state_buffers.cpp state/strides_table.cpp state/summands.cpp state/tensor_entry.cpp
  state/tensor_list.cpp state/view_checks.cpp state/weight_copy.cpp state/window.cpp
  search/broyden.cpp search/checks.cpp search/lbfgs.cpp search/line_search.cpp search/numbers.cpp
  search/search.cpp search/sweeps.cpp search/whole_vectors.cpp
  step/adding_groups.cpp step/averages.cpp step/cached_passes.cpp step/guards.cpp
  step/line_summer.cpp step/matrix_work.cpp step/multi_tensor.cpp step/norm_recorder.cpp step/passes.cpp
  step/optimizer.cpp step/optimizer_arrays.cpp step/report.cpp step/sharded_call.cpp
  step/snapshot.cpp step/stateless_step.cpp step/stepper.cpp step/updater.cpp)
add_library(FuseStep::fusestep ALIAS fusestep)

set_target_properties(fusestep PROPERTIES POSITION_INDEPENDENT_CODE ON
                                          VERSION ${PROJECT_VERSION}
                                          SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_features(fusestep PUBLIC cxx_std_20)
target_include_directories(fusestep
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
         $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
find_package(Threads REQUIRED)
target_link_libraries(fusestep PUBLIC Kokkos::kokkos
                               PRIVATE fusestep_warnings ${CMAKE_THREAD_LIBS_INIT})

# These decide the speed and the bits, whatever flags the caller builds with. Without errno and traps
# the loops vectorise; without contraction every instruction set, and a loop's tail, round alike; and
# fast-math would remove the tests for NaN.
set(FUSESTEP_KERNEL_FLAGS -fno-fast-math -fno-math-errno -fno-trapping-math -ffp-contract=off)
# Functions that pass wide vectors are always inlined, so their calling convention does not matter.
list(APPEND FUSESTEP_KERNEL_FLAGS -Wno-psabi)
if(fusestep_compiler MATCHES "Clang|IntelLLVM")
  list(APPEND FUSESTEP_KERNEL_FLAGS -Wno-pass-failed) # unoptimised and sanitized loops stay scalar
else()
  list(APPEND FUSESTEP_KERNEL_FLAGS -fopenmp-simd) # with Clang, it would break HIP's device code
endif()
set(FUSESTEP_KERNEL_FLAGS ${FUSESTEP_KERNEL_FLAGS} PARENT_SCOPE)
set(nvcc_flags "")
if(fusestep_uses_nvcc)
  set(nvcc_flags --fmad=false)
endif()
fusestep_add_cxx_options(fusestep PRIVATE ${FUSESTEP_KERNEL_FLAGS} ${nvcc_flags})

# For a program's own rule, whose kernels are compiled from the headers of these folders.
add_library(fusestep_rules INTERFACE)
add_library(FuseStep::rules ALIAS fusestep_rules)
set_target_properties(fusestep_rules PROPERTIES EXPORT_NAME rules)
target_link_libraries(fusestep_rules INTERFACE fusestep)
target_compile_definitions(fusestep_rules INTERFACE FUSESTEP_KERNEL_FLAGS)
fusestep_spell_cxx_options(rule_flags ${fusestep_precise_math} ${FUSESTEP_KERNEL_FLAGS} ${nvcc_flags})
target_compile_options(fusestep_rules INTERFACE "${rule_flags}")
install(DIRECTORY backend plan settings formats device linalg rules kernels
        DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/fusestep/detail FILES_MATCHING PATTERN *.hpp)
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/include/fusestep/detail/kernels/rule_kernels.hpp
     CONTENT "#include \"${CMAKE_CURRENT_SOURCE_DIR}/kernels/rule_kernels.hpp\"\n")

if(TARGET fusestep_gpu_blas)
  target_link_libraries(fusestep PRIVATE fusestep_gpu_blas)
endif()

add_subdirectory(linalg)
add_subdirectory(kernels)

if(FUSESTEP_ENABLE_MPI)
  target_sources(fusestep PRIVATE
    comm/farewell.cpp comm/gpu_support.cpp comm/mpi_calls.cpp comm/mpi_channel.cpp
    comm/mpi_link.cpp comm/mpi_transfer.cpp exchange/mpi_connection.cpp)
  target_link_libraries(fusestep PUBLIC MPI::MPI_C)
endif()

if(FUSESTEP_HAS_NCCL)
  target_sources(fusestep PRIVATE comm/nccl_link.cpp)
  target_link_libraries(fusestep PRIVATE fusestep_nccl)
else()
  target_sources(fusestep PRIVATE comm/no_nccl.cpp)
endif()

if(FUSESTEP_ENABLE_HDF5)
  target_sources(fusestep PRIVATE
    hdf5/catalog.cpp hdf5/checksum.cpp
    hdf5/bytes/aggregation.cpp hdf5/bytes/disk.cpp hdf5/bytes/domains.cpp hdf5/bytes/io_tuning.cpp
    hdf5/bytes/replacement.cpp hdf5/bytes/slice.cpp hdf5/bytes/sparse_image.cpp
    hdf5/bytes/striping.cpp
    hdf5/format/file_image.cpp hdf5/format/hdf5.cpp hdf5/format/memory_driver.cpp
    hdf5/format/metadata.cpp hdf5/format/objects.cpp hdf5/format/source_file.cpp
    hdf5/files/background.cpp hdf5/files/folder.cpp hdf5/files/labels.cpp hdf5/files/listing.cpp
    hdf5/files/lost_saves.cpp hdf5/files/reader.cpp hdf5/files/reseal.cpp hdf5/files/writer.cpp
    checkpoint/changed_settings.cpp checkpoint/contents.cpp checkpoint/differing_entries.cpp
    checkpoint/entries.cpp checkpoint/load_plan.cpp checkpoint/loading.cpp
    checkpoint/parts.cpp checkpoint/rank_entries.cpp checkpoint/saving.cpp checkpoint/scalars.cpp
    checkpoint/sound_state.cpp)
  target_link_libraries(fusestep PRIVATE fusestep_hdf5)
  if(FUSESTEP_BUILD_TOOLS)
    add_subdirectory(tools)
  endif()
endif()

# Parsing Kokkos would be most of the time that a file without kernels takes. nvcc has no precompiled
# headers, and a device's compiler gains little from them.
if(fusestep_backend STREQUAL host)
  target_precompile_headers(fusestep PRIVATE <Kokkos_Core.hpp>)
  get_target_property(without_kokkos fusestep SOURCES)
  list(FILTER without_kokkos INCLUDE REGEX "^(comm|hdf5|plan|settings)/")
  set_source_files_properties(${without_kokkos} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
endif()

add_subdirectory(version)
add_subdirectory(bindings)
