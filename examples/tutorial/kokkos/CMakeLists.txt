# SPDX-License-Identifier: Apache-2.0
# The programs of docs/tutorial-kokkos.md. `.ci/run docs` runs them as that page does.

add_library(fusestep_tutorial_problem STATIC problem.cpp)
target_link_libraries(fusestep_tutorial_problem PUBLIC Kokkos::kokkos fusestep_warnings)

add_custom_target(fusestep-tutorial)
foreach(part by_hand fused sharded restart)
  string(REPLACE _ - program fit-${part})
  add_executable(fusestep-${program} ${part}.cpp)
  set_target_properties(fusestep-${program} PROPERTIES OUTPUT_NAME ${program})
  target_link_libraries(fusestep-${program} PRIVATE fusestep_tutorial_problem FuseStep::fusestep)
  add_dependencies(fusestep-tutorial fusestep-${program})
endforeach()
if(TARGET fusestep-inspect)
  add_dependencies(fusestep-tutorial fusestep-inspect)
endif()
