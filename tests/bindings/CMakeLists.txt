# SPDX-License-Identifier: Apache-2.0
foreach(name c c_fields)
  string(REPLACE _ - program fusestep-${name}-test)
  add_executable(${program} ${name}_test.c)
  target_link_libraries(${program} PRIVATE FuseStep::c m)
  target_compile_definitions(${program} PRIVATE
    HAS_MPI=$<BOOL:${FUSESTEP_ENABLE_MPI}> HAS_HDF5=$<BOOL:${FUSESTEP_ENABLE_HDF5}>
    HAS_MUON=$<BOOL:${FUSESTEP_ENABLE_KOKKOS_KERNELS}> HAS_SOAP=$<BOOL:${FUSESTEP_HAS_LAPACK}>)
  fusestep_check_plain_languages(${program})
  fusestep_add_test(bindings.${name} PROGRAM ${program})
endforeach()

if(FUSESTEP_ENABLE_MPI)
  add_executable(fusestep-c-overlap-test c_overlap_test.c)
  target_link_libraries(fusestep-c-overlap-test PRIVATE FuseStep::fusestep)
  fusestep_check_plain_languages(fusestep-c-overlap-test)
  fusestep_add_test(bindings.c PROGRAM fusestep-c-overlap-test RANKS 2)
endif()

if(FUSESTEP_BUILD_FORTRAN AND FUSESTEP_ENABLE_MPI AND FUSESTEP_HAS_LAPACK
   AND FUSESTEP_ENABLE_HDF5)
  foreach(name fortran fortran_misuse)
    string(REPLACE _ - program fusestep-${name}-test)
    add_executable(${program} ${name}_test.f90)
    target_link_libraries(${program} PRIVATE FuseStep::fortran)
    fusestep_check_plain_languages(${program})
    fusestep_add_test(bindings.${name} PROGRAM ${program})
  endforeach()

  add_executable(fusestep-unseen-save-test unseen_save_test.f90)
  target_link_libraries(fusestep-unseen-save-test PRIVATE FuseStep::fortran)
  # gfortran's handler for backtraces would catch the signal that the test ignores.
  target_compile_options(fusestep-unseen-save-test PRIVATE $<$<Fortran_COMPILER_ID:GNU>:-fno-backtrace>)
  fusestep_add_test(bindings.unseen_save PROGRAM ${CMAKE_CURRENT_SOURCE_DIR}/unseen_save_test.sh
                    ARGUMENTS $<TARGET_FILE:fusestep-unseen-save-test> $<TARGET_FILE:fusestep-inspect>)

  find_package(MPI REQUIRED COMPONENTS Fortran)
  foreach(topic overlap fields)
    set(program fusestep-fortran-${topic}-test)
    add_executable(${program} fortran_${topic}_test.f90)
    target_link_libraries(${program} PRIVATE FuseStep::fortran MPI::MPI_Fortran)
    fusestep_check_plain_languages(${program})
    fusestep_add_test(bindings.fortran_${topic} PROGRAM ${program} RANKS 2)
  endforeach()
endif()

if(FUSESTEP_BUILD_PYTHON AND FUSESTEP_ENABLE_MPI AND FUSESTEP_ENABLE_KOKKOS_KERNELS
   AND FUSESTEP_ENABLE_HDF5)
  add_library(fusestep-test-tool MODULE kokkos_tool.c)
  fusestep_check_plain_languages(fusestep-test-tool)
  set(pytest -m pytest -q --tb=short -p no:cacheprovider)
  fusestep_add_test(bindings.python PROGRAM ${Python_EXECUTABLE}
                    ARGUMENTS ${pytest} ${CMAKE_CURRENT_SOURCE_DIR}/python)
  # With -x, a failure on one rank ends the run rather than leave the other waiting.
  add_executable(fusestep_interpreter IMPORTED)
  set_target_properties(fusestep_interpreter PROPERTIES IMPORTED_LOCATION ${Python_EXECUTABLE})
  fusestep_add_test(bindings.python PROGRAM fusestep_interpreter RANKS 2
                    ARGUMENTS -m mpi4py ${pytest} -x ${CMAKE_CURRENT_SOURCE_DIR}/python_ranks)
  set_property(TEST bindings.python bindings.python.2_ranks APPEND PROPERTY ENVIRONMENT
               PYTHONPATH=${PROJECT_BINARY_DIR}/python PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
               FUSESTEP_TEST_TOOL=$<TARGET_FILE:fusestep-test-tool>
               "FUSESTEP_MPIEXEC=${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG}"
               FUSESTEP_INSPECT=${PROJECT_BINARY_DIR}/fusestep-inspect)
endif()

# The suite above needs every part. A package without some must still load and train.
if(FUSESTEP_BUILD_PYTHON AND NOT TARGET fusestep-test-tool)
  fusestep_add_test(bindings.python.example PROGRAM ${Python_EXECUTABLE}
                    ARGUMENTS ${PROJECT_SOURCE_DIR}/examples/python/least_squares.py)
  set_tests_properties(bindings.python.example PROPERTIES PASS_REGULAR_EXPRESSION "w = 3\\.000")
  set_property(TEST bindings.python.example APPEND PROPERTY ENVIRONMENT
               PYTHONPATH=${PROJECT_BINARY_DIR}/python)
endif()
