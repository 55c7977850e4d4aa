# SPDX-License-Identifier: Apache-2.0
# A project of its own, which .ci/check-package copies out of the checkout with the examples.
cmake_minimum_required(VERSION 3.25)
project(Consumer LANGUAGES CXX)

if(REPOSITORY)
  include(FetchContent)
  FetchContent_Declare(FuseStep GIT_REPOSITORY ${REPOSITORY} GIT_TAG main)
  FetchContent_MakeAvailable(FuseStep)
  target_precompile_headers(fusestep PRIVATE <Kokkos_Core.hpp>) # only to keep CI short
else()
  find_package(FuseStep 0.3 REQUIRED)
endif()

add_executable(minimal examples/minimal.cpp)
target_link_libraries(minimal PRIVATE FuseStep::fusestep)
target_compile_options(minimal PRIVATE -fno-rtti) # the headers must not need it

if(EVERY_LANGUAGE)
  foreach(rule adafactor ademamix)
    add_executable(${rule} examples/${rule}/main.cpp examples/common/ranks.cpp)
    target_include_directories(${rule} PRIVATE examples)
  endforeach()
  target_link_libraries(adafactor PRIVATE FuseStep::rules)
  target_link_libraries(ademamix PRIVATE FuseStep::rules)

  enable_language(C Fortran)
  find_package(MPI REQUIRED COMPONENTS C Fortran)
  add_executable(fourier examples/c/fourier.c)
  target_link_libraries(fourier PRIVATE FuseStep::c MPI::MPI_C m)
  add_executable(linear_map examples/fortran/linear_map.f90)
  target_link_libraries(linear_map PRIVATE FuseStep::fortran MPI::MPI_Fortran)
endif()
