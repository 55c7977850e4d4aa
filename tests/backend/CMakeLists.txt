# SPDX-License-Identifier: Apache-2.0
# The stand-in replaces the functions of CUDA 12's runtime, as a shared library of that version has
# them.
if(NOT fusestep_backend STREQUAL cuda OR NOT Kokkos_CXX_COMPILER_VERSION MATCHES "^12\\.")
  return()
endif()

add_executable(fusestep-eight-gpus-test cuda_stand_in.cpp eight_gpus_test.cpp)
target_include_directories(fusestep-eight-gpus-test PRIVATE
  ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fusestep-eight-gpus-test PRIVATE
  FuseStep::fusestep fusestep_warnings Catch2::Catch2WithMain)
target_link_options(fusestep-eight-gpus-test PRIVATE LINKER:--as-needed) # so it needs no driver
set_target_properties(fusestep-eight-gpus-test PROPERTIES UNITY_BUILD OFF)
fusestep_add_test(eight_gpus PROGRAM fusestep-eight-gpus-test)
