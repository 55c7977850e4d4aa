# SPDX-License-Identifier: Apache-2.0
# The fixtures, the reference, and the functions that declare test programs and ctest entries.

add_library(fusestep_test_rules STATIC custom_rules.cpp)
target_include_directories(fusestep_test_rules PRIVATE
  ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(fusestep_test_rules PRIVATE FuseStep::rules fusestep_warnings)

add_library(fusestep_test_support STATIC
  array.cpp graphs.cpp grid.cpp numbers.cpp objectives.cpp problem.cpp reference.cpp
  reference_rules.cpp rig.cpp tools.cpp tuned.cpp twin.cpp verdict.cpp)
target_include_directories(fusestep_test_support PUBLIC
  ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/benchmarks)
target_link_libraries(fusestep_test_support PUBLIC
  FuseStep::fusestep fusestep_test_rules fusestep_warnings Catch2::Catch2)
if(fusestep_backend STREQUAL host)
  target_precompile_headers(fusestep_test_support PRIVATE
    <Kokkos_Core.hpp> <catch2/catch_test_macros.hpp> <catch2/generators/catch_generators.hpp>
    <map> <random> <variant>)
endif()

function(fusestep_use_test_support target)
  target_link_libraries(${target} PUBLIC fusestep_test_support)
  get_target_property(headers fusestep_test_support PRECOMPILE_HEADERS)
  if(headers)
    target_precompile_headers(${target} REUSE_FROM fusestep_test_support)
  endif()
endfunction()

add_library(fusestep_test_main STATIC main.cpp)
fusestep_use_test_support(fusestep_test_main)

if(FUSESTEP_ENABLE_MPI)
  target_link_libraries(fusestep_test_support PUBLIC MPI::MPI_C)
  add_library(fusestep_test_mpi_main STATIC mpi_main.cpp ranks.cpp)
  fusestep_use_test_support(fusestep_test_mpi_main)
endif()

# fusestep_add_test_program(<target> [MPI] SOURCES <file>... [LIBRARIES <target>...])
# A Catch2 program whose main starts Kokkos, and MPI before it if asked.
function(fusestep_add_test_program target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "MPI" "" "SOURCES;LIBRARIES")
  add_executable(${target} ${arg_SOURCES})
  target_link_libraries(${target} PRIVATE
    $<IF:$<BOOL:${arg_MPI}>,fusestep_test_mpi_main,fusestep_test_main> ${arg_LIBRARIES})
  fusestep_use_test_support(${target})
endfunction()

# fusestep_add_test(<name> PROGRAM <target> [ARGUMENTS <argument>...] [RANKS <count>...]
#                   [WITHOUT_MPI])
# One ctest entry; with RANKS, one entry <name>.<count>_ranks for each count, run through mpiexec.
#
# Under AddressSanitizer, telling Open MPI's leaks from ours takes a slow walk of the stack at each
# allocation. Programs WITHOUT_MPI are spared it, and so are runs on more than two ranks, which
# leave leaks to those on fewer.
function(fusestep_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "WITHOUT_MPI" "PROGRAM" "ARGUMENTS;RANKS")
  set(fast_walk ASAN_OPTIONS=path_list_append:fast_unwind_on_malloc=1)
  if(NOT arg_RANKS)
    add_test(NAME ${name} COMMAND ${arg_PROGRAM} ${arg_ARGUMENTS})
    set(entries ${name})
    if(arg_WITHOUT_MPI)
      set_tests_properties(${name} PROPERTIES ENVIRONMENT_MODIFICATION ${fast_walk})
    endif()
  endif()
  foreach(ranks IN LISTS arg_RANKS)
    add_test(NAME ${name}.${ranks}_ranks
      COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} ${MPIEXEC_PREFLAGS}
              $<TARGET_FILE:${arg_PROGRAM}> ${MPIEXEC_POSTFLAGS} ${arg_ARGUMENTS})
    set_tests_properties(${name}.${ranks}_ranks PROPERTIES PROCESSORS ${ranks} LABELS mpi)
    if(ranks GREATER 2)
      set_tests_properties(${name}.${ranks}_ranks PROPERTIES
                           ENVIRONMENT_MODIFICATION ${fast_walk}:detect_leaks=0)
    endif()
    list(APPEND entries ${name}.${ranks}_ranks)
  endforeach()
  set_tests_properties(${entries} PROPERTIES TIMEOUT ${fusestep_test_timeout}
                       ENVIRONMENT "${fusestep_test_environment}")
endfunction()
