# SPDX-License-Identifier: Apache-2.0
# The C and Fortran examples, which shard and checkpoint.

function(fusestep_add_restarting_example language source)
  set(target fusestep-${language}-example)
  add_executable(${target} ${language}/${source})
  target_link_libraries(${target} PRIVATE ${ARGN})
  fusestep_check_plain_languages(${target})
  if(FUSESTEP_BUILD_TESTS)
    set(launch ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 2 ${MPIEXEC_PREFLAGS}
               $<TARGET_FILE:${target}> ${MPIEXEC_POSTFLAGS})
    list(JOIN launch $<SEMICOLON> launch)
    fusestep_add_test(example.${language}.restart PROGRAM ${CMAKE_COMMAND} ARGUMENTS
      -DLAUNCH=${launch} -DFOLDER=${CMAKE_CURRENT_BINARY_DIR}/${language}-checkpoints
      -P ${CMAKE_CURRENT_SOURCE_DIR}/restart_test.cmake)
    set_tests_properties(example.${language}.restart PROPERTIES PROCESSORS 2 LABELS mpi)
  endif()
endfunction()

fusestep_add_restarting_example(c fourier.c FuseStep::c MPI::MPI_C m)
if(FUSESTEP_BUILD_FORTRAN)
  find_package(MPI REQUIRED COMPONENTS Fortran)
  fusestep_add_restarting_example(fortran linear_map.f90 FuseStep::fortran MPI::MPI_Fortran)
  add_subdirectory(tutorial/fortran)
endif()
