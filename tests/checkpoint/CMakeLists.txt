# SPDX-License-Identifier: Apache-2.0
if(NOT FUSESTEP_ENABLE_HDF5)
  return()
elseif(NOT FUSESTEP_BUILD_TOOLS)
  message(FATAL_ERROR "The tests run fusestep-inspect, so they need FUSESTEP_BUILD_TOOLS.")
endif()

# Objects, not an archive: faults.cpp must be linked although only other libraries call it.
add_library(checkpoint_fixtures OBJECT ../hdf5/faults.cpp fixtures.cpp)
fusestep_use_test_support(checkpoint_fixtures)
target_link_libraries(checkpoint_fixtures PUBLIC ${CMAKE_DL_LIBS})

add_executable(checkpoint_victim ../hdf5/victim.cpp)
target_include_directories(checkpoint_victim PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(checkpoint_victim PRIVATE FuseStep::fusestep fusestep_warnings)

fusestep_add_test_program(checkpoint_tests
  SOURCES ../hdf5/disk_test.cpp ../hdf5/folder_test.cpp ../hdf5/kill_test.cpp
          ../hdf5/labels_test.cpp ../hdf5/domains_test.cpp format_test.cpp lost_work_test.cpp
          restart_test.cpp version_2_test.cpp version_3_test.cpp
  LIBRARIES checkpoint_fixtures fusestep_hdf5 nlohmann_json::nlohmann_json)
add_dependencies(checkpoint_tests checkpoint_victim fusestep-inspect)
target_compile_definitions(checkpoint_tests PRIVATE
  FUSESTEP_INSPECT="$<TARGET_FILE:fusestep-inspect>"
  FUSESTEP_VICTIM="$<TARGET_FILE:checkpoint_victim>"
  FUSESTEP_MPIEXEC="${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG}"
  FUSESTEP_KEPT_FILES="${CMAKE_CURRENT_SOURCE_DIR}")
fusestep_add_test(checkpoint PROGRAM checkpoint_tests WITHOUT_MPI)

if(FUSESTEP_ENABLE_MPI)
  fusestep_add_test_program(checkpoint_sharded_tests MPI
    SOURCES ../hdf5/failing_calls_test.cpp ../hdf5/traffic_test.cpp entries_test.cpp
            matrices_test.cpp random_runs_test.cpp search_test.cpp sharded_test.cpp
    LIBRARIES checkpoint_fixtures fusestep_test_data_parallel)
  fusestep_add_test(checkpoint.sharded PROGRAM checkpoint_sharded_tests RANKS 4)
endif()

# nvcc 13.0 loops for ever on these files together.
if(fusestep_uses_nvcc AND TARGET checkpoint_sharded_tests)
  set_target_properties(checkpoint_sharded_tests PROPERTIES UNITY_BUILD OFF)
endif()
