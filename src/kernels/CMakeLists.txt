# SPDX-License-Identifier: Apache-2.0

set(element_wise_kernels update_kernels)
set(trust_ratio_kernels trust_ratio_kernels)
set(matrix_kernels matrix_kernels)

# add_rule(<type> <file in rules/> <family>): compiles a rule's kernels in a source file of their own.
function(add_rule type file family)
  set(kernels ${${family}_kernels})
  string(REGEX REPLACE "(.)([A-Z])" "\\1_\\2" function ${type})
  string(TOLOWER ${function} function)
  configure_file(built_in_rule.cpp.in ${function}.cpp @ONLY)
  target_sources(fusestep PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${function}.cpp)
  if(fusestep_backend STREQUAL host AND CMAKE_BUILD_TYPE STREQUAL Release)
    # Optimising a rule takes long. In a unity build, one core would be left with them all.
    set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/${function}.cpp TARGET_DIRECTORY fusestep
                                PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  endif()
  set(declarations "${declarations}const RuleKind* ${function}();\n" PARENT_SCOPE)
  set(functions "${functions}${function}, " PARENT_SCOPE)
endfunction()

set(declarations "")
set(functions "")
add_rule(AdamRule adam element_wise)
add_rule(AmsgradRule adam element_wise)
add_rule(LionRule lion element_wise)
add_rule(SgdRule sgd element_wise)
add_rule(LambRule lamb trust_ratio)
if(FUSESTEP_ENABLE_KOKKOS_KERNELS)
  add_rule(MuonRule muon matrix)
  target_sources(fusestep PRIVATE newton_schulz.cpp products.cpp)
endif()
if(FUSESTEP_HAS_BLAS)
  target_sources(fusestep PRIVATE blas_products.cpp)
  # Kokkos Kernels may declare the BLAS's functions differently.
  set_source_files_properties(blas_products.cpp TARGET_DIRECTORY fusestep
                              PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  # Not BLAS::BLAS, which in the program that links us may be another, with 64-bit integers.
  target_link_libraries(fusestep PRIVATE ${BLAS_LIBRARIES})
endif()

configure_file(built_in_rules.hpp.in built_in_rules.hpp @ONLY)
target_include_directories(fusestep PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_sources(fusestep PRIVATE
  array_kernels.cpp check_kernels.cpp control_kernels.cpp count_kernels.cpp norm_kernels.cpp
  registry.cpp shared_stages.cpp sum_tree.cpp)
