# SPDX-License-Identifier: Apache-2.0
target_sources(fusestep PRIVATE c/arrays.cpp c/checkpoints.cpp c/defaults.cpp c/interface.cpp
                                c/optimizer.cpp c/temporaries.cpp runtime.cpp)

# The C header alone: a program links the library, but gets neither C++20 nor Kokkos's flags.
add_library(fusestep_c INTERFACE)
add_library(FuseStep::c ALIAS fusestep_c)
set_target_properties(fusestep_c PROPERTIES EXPORT_NAME c)
target_include_directories(fusestep_c INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>)
target_link_libraries(fusestep_c INTERFACE $<LINK_ONLY:fusestep>)

if(FUSESTEP_BUILD_FORTRAN)
  add_subdirectory(fortran)
endif()
if(FUSESTEP_BUILD_PYTHON)
  add_subdirectory(python)
endif()
