# SPDX-License-Identifier: Apache-2.0
# The programs of the Spack package's smoke test.
cmake_minimum_required(VERSION 3.25)
project(Smoke LANGUAGES C CXX)
find_package(FuseStep REQUIRED)

add_executable(minimal_cpp ../../examples/minimal.cpp)
target_link_libraries(minimal_cpp PRIVATE FuseStep::fusestep)

add_executable(minimal_c ../../examples/c/minimal.c)
target_link_libraries(minimal_c PRIVATE FuseStep::c)
