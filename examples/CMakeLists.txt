# SPDX-License-Identifier: Apache-2.0

add_executable(fusestep-minimal minimal.cpp)
target_link_libraries(fusestep-minimal PRIVATE FuseStep::fusestep fusestep_warnings)

add_library(fusestep_example_common STATIC common/ranks.cpp)
target_include_directories(fusestep_example_common PUBLIC .)
target_link_libraries(fusestep_example_common PUBLIC FuseStep::fusestep fusestep_warnings)

if(FUSESTEP_BUILD_TESTS)
  fusestep_add_test(example.minimal PROGRAM fusestep-minimal)
  set_tests_properties(example.minimal PROPERTIES PASS_REGULAR_EXPRESSION "w = 3\\.000")
endif()

add_executable(fusestep-burgers burgers/main.cpp burgers/network.cpp burgers/problem.cpp)
target_link_libraries(fusestep-burgers PRIVATE fusestep_example_common CLI11::CLI11)
fusestep_set_architecture(fusestep-burgers)
fusestep_skip_optimising(burgers/main.cpp)
if(CMAKE_BUILD_TYPE STREQUAL "Debug")
  set_target_properties(fusestep-burgers PROPERTIES EXCLUDE_FROM_ALL ON)
elseif(FUSESTEP_BUILD_TESTS)
  add_test(NAME example.burgers COMMAND fusestep-burgers --rules broyden --gradients 1500 --points 2048)
  set_tests_properties(example.burgers PROPERTIES PASS_REGULAR_EXPRESSION "error [0-9.]+e-0[3-9]"
    TIMEOUT ${fusestep_test_timeout} ENVIRONMENT "${fusestep_test_environment}")
endif()

if(FUSESTEP_ENABLE_KOKKOS_KERNELS)
  add_library(fusestep_example_dataset STATIC fashion_mnist/dataset.cpp)
  target_include_directories(fusestep_example_dataset PUBLIC .)
  target_link_libraries(fusestep_example_dataset PUBLIC fusestep_warnings PRIVATE ZLIB::ZLIB)
  fusestep_set_architecture(fusestep_example_dataset)

  add_executable(fusestep-fashion-mnist fashion_mnist/checkpoints.cpp
                 fashion_mnist/main.cpp fashion_mnist/network.cpp fashion_mnist/training.cpp)
  target_link_libraries(fusestep-fashion-mnist PRIVATE
    fusestep_example_common fusestep_example_dataset fusestep_kokkos_kernels CLI11::CLI11)
  # Optimising CLI11 takes longer than any other file here, to parse one command line.
  fusestep_skip_optimising(fashion_mnist/main.cpp)

  # No test runs it there. Ask for the target by name.
  if(CMAKE_BUILD_TYPE STREQUAL "Debug")
    set_target_properties(fusestep-fashion-mnist PROPERTIES EXCLUDE_FROM_ALL ON)
  endif()

  if(FUSESTEP_BUILD_TESTS)
    add_executable(fusestep-dataset-test fashion_mnist/dataset_test.cpp)
    target_link_libraries(fusestep-dataset-test PRIVATE
                          fusestep_example_dataset ZLIB::ZLIB Catch2::Catch2WithMain)
    fusestep_add_test(example.dataset PROGRAM fusestep-dataset-test)
  endif()

  # Its epochs take too long in a build that is not optimised.
  set(data /usr/share/datasets/fashion-mnist)
  if(FUSESTEP_BUILD_TESTS AND FUSESTEP_ENABLE_HDF5 AND CMAKE_BUILD_TYPE STREQUAL "Release"
     AND EXISTS ${data})
    set(launcher "")
    if(FUSESTEP_ENABLE_MPI)
      set(launcher ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 2 ${MPIEXEC_PREFLAGS})
    endif()
    add_test(NAME example.resume COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/fashion_mnist/resume_test.sh
                                         ${data} $<TARGET_FILE:fusestep-fashion-mnist> ${launcher})
    set_tests_properties(example.resume PROPERTIES PROCESSORS 2 TIMEOUT ${fusestep_test_timeout}
                         ENVIRONMENT "${fusestep_test_environment}")
  endif()
endif()

if(FUSESTEP_ENABLE_MPI AND FUSESTEP_ENABLE_HDF5)
  include(bindings.cmake)
  # The package test builds and runs these, against an installed FuseStep.
  foreach(rule adafactor ademamix)
    add_executable(fusestep-${rule} ${rule}/main.cpp)
    target_link_libraries(fusestep-${rule} PRIVATE fusestep_example_common FuseStep::rules)
  endforeach()
  set_target_properties(fusestep-adafactor PROPERTIES EXCLUDE_FROM_ALL ON)

  add_executable(fusestep-inverse-problem
    inverse_problem/grid.cpp inverse_problem/heat.cpp inverse_problem/main.cpp)
  target_link_libraries(fusestep-inverse-problem PRIVATE fusestep_example_common CLI11::CLI11)
  fusestep_skip_optimising(inverse_problem/main.cpp)

  if(CMAKE_BUILD_TYPE STREQUAL "Debug")
    set_target_properties(fusestep-ademamix fusestep-inverse-problem PROPERTIES EXCLUDE_FROM_ALL ON)
  else()
    add_subdirectory(tutorial/kokkos)
  endif()

  if(FUSESTEP_BUILD_TESTS AND NOT CMAKE_BUILD_TYPE STREQUAL "Debug")
    add_test(NAME example.inverse_problem
      COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/inverse_problem/resume_test.sh
              $<TARGET_FILE:fusestep-inverse-problem>
              ${MPIEXEC_EXECUTABLE} ${MPIEXEC_PREFLAGS} ${MPIEXEC_NUMPROC_FLAG})
    set_tests_properties(example.inverse_problem PROPERTIES PROCESSORS 2
      TIMEOUT ${fusestep_test_timeout} ENVIRONMENT "${fusestep_test_environment}")
  endif()
endif()
