# SPDX-License-Identifier: Apache-2.0
find_package(FuseStep REQUIRED)
add_library(solver INTERFACE)
target_link_libraries(solver INTERFACE FuseStep::fortran)
