# SPDX-License-Identifier: Apache-2.0
# The programs of docs/tutorial-fortran.md. `.ci/run docs` runs them as that page does.

add_library(fusestep_tutorial_survey STATIC survey.f90)
target_link_libraries(fusestep_tutorial_survey PUBLIC MPI::MPI_Fortran)
target_include_directories(fusestep_tutorial_survey PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
fusestep_check_plain_languages(fusestep_tutorial_survey)

add_custom_target(fusestep-fortran-tutorial)
foreach(part by_hand search restart)
  string(REPLACE _ - program invert-${part})
  add_executable(fusestep-${program} ${part}.f90)
  set_target_properties(fusestep-${program} PROPERTIES OUTPUT_NAME ${program})
  target_link_libraries(fusestep-${program} PRIVATE fusestep_tutorial_survey FuseStep::fortran)
  fusestep_check_plain_languages(fusestep-${program})
  add_dependencies(fusestep-fortran-tutorial fusestep-${program})
endforeach()
