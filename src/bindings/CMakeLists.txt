# SPDX-License-Identifier: Apache-2.0
include(${PROJECT_SOURCE_DIR}/cmake/RuleBindings.cmake)
target_sources(fusestep PRIVATE c/arrays.cpp c/checkpoints.cpp c/interface.cpp c/optimizer.cpp
                                runtime.cpp)

if(FUSESTEP_BUILD_FORTRAN)
  add_subdirectory(fortran)
endif()
if(FUSESTEP_BUILD_PYTHON)
  add_subdirectory(python)
endif()
