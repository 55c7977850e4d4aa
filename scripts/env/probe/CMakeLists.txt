# SPDX-License-Identifier: Apache-2.0
# Configures only where a Kokkos that FuseStep supports is installed.
cmake_minimum_required(VERSION 3.25)
project(Probe LANGUAGES CXX)
include(../../../cmake/Kokkos.cmake)

# For scripts/tasks: which Kokkos it is, and the compiler that its device code needs.
set(compiler "")
if(Kokkos_DEVICES MATCHES "CUDA|HIP|SYCL" AND NOT Kokkos_COMPILE_LANGUAGE MATCHES "CUDA|HIP")
  # Kokkos may name the nvcc_wrapper in its sources, which are often gone; it installs a copy.
  cmake_path(GET Kokkos_CXX_COMPILER FILENAME name)
  cmake_path(GET Kokkos_CXX_COMPILER PARENT_PATH folder)
  find_program(found ${name} HINTS ${Kokkos_DIR}/../../../bin ${folder} NO_CACHE)
  if(found)
    cmake_path(NORMAL_PATH found OUTPUT_VARIABLE compiler)
  endif()
endif()
file(WRITE ${PROJECT_BINARY_DIR}/kokkos "${Kokkos_DIR}\n${compiler}\n")
