# SPDX-License-Identifier: Apache-2.0

# add_rule(<struct>): compiles the kernels of <struct>Rule, from the header of that name in
# rules/, in a source file of their own.
function(add_rule settings)
  string(REGEX REPLACE "(.)([A-Z])" "\\1_\\2" name ${settings})
  string(TOLOWER ${name} name)
  configure_file(built_in_rule.cpp.in ${name}_rule.cpp @ONLY)
  target_sources(fusestep PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}_rule.cpp)
  if(fusestep_backend STREQUAL host AND CMAKE_BUILD_TYPE STREQUAL Release)
    # Optimising a rule takes long. In a unity build, one core would be left with them all.
    set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/${name}_rule.cpp TARGET_DIRECTORY fusestep
                                PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  endif()
  set(declarations "${declarations}const RuleKind* ${name}_kind();\n" PARENT_SCOPE)
  set(functions "${functions}${name}_kind, " PARENT_SCOPE)
endfunction()

set(declarations "")
set(functions "")
add_rule(Adam)
add_rule(Broyden)
add_rule(Lamb)
add_rule(Lbfgs)
add_rule(Lion)
add_rule(ScheduleFree)
add_rule(Sgd)
if(FUSESTEP_ENABLE_KOKKOS_KERNELS)
  add_rule(Muon)
endif()
if(FUSESTEP_HAS_LAPACK)
  add_rule(Soap)
endif()

configure_file(built_in_rules.hpp.in built_in_rules.hpp @ONLY)
target_include_directories(fusestep PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_sources(fusestep PRIVATE
  array_kernels.cpp check_kernels.cpp control_kernels.cpp count_kernels.cpp line_sums.cpp
  norm_kernels.cpp registry.cpp search_kernels.cpp shared_stages.cpp sum_tree.cpp)
