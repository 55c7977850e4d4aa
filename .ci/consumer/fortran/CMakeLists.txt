# SPDX-License-Identifier: Apache-2.0
# A project of Fortran alone, in which only a subdirectory knows of FuseStep.
cmake_minimum_required(VERSION 3.25)
project(OnlyFortran LANGUAGES Fortran)
add_subdirectory(solver)

add_executable(from_fortran ../examples/fortran/minimal.f90)
target_link_libraries(from_fortran PRIVATE solver)
