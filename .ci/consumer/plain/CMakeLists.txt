# SPDX-License-Identifier: Apache-2.0
# A project that starts without C++, and then uses the C header from C++17.
cmake_minimum_required(VERSION 3.25)
project(Plain LANGUAGES C)
find_package(FuseStep 0.1 REQUIRED) # as a project that was written for an earlier release asks

add_executable(from_c ../examples/c/minimal.c)
target_link_libraries(from_c PRIVATE FuseStep::c)

enable_language(CXX)
add_executable(from_cpp17 from_cpp17.cpp)
set_target_properties(from_cpp17 PROPERTIES CXX_STANDARD 17)
target_link_libraries(from_cpp17 PRIVATE FuseStep::c)
