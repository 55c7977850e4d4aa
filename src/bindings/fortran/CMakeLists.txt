# SPDX-License-Identifier: Apache-2.0
set(modules ${CMAKE_CURRENT_BINARY_DIR}/modules)
set(installed_modules ${CMAKE_INSTALL_INCLUDEDIR}/fusestep/fortran)

add_library(fusestep_fortran arrays.f90 settings.f90 c_functions.f90 fusestep.f90)
add_library(FuseStep::fortran ALIAS fusestep_fortran)
set_target_properties(fusestep_fortran PROPERTIES
  EXPORT_NAME fortran Fortran_MODULE_DIRECTORY ${modules} POSITION_INDEPENDENT_CODE ON)
target_include_directories(fusestep_fortran PUBLIC
  $<BUILD_INTERFACE:${modules}> $<INSTALL_INTERFACE:${installed_modules}>)
target_link_libraries(fusestep_fortran PRIVATE fusestep)
fusestep_check_plain_languages(fusestep_fortran)

install(TARGETS fusestep_fortran EXPORT FuseStepTargets)
install(DIRECTORY ${modules}/ DESTINATION ${installed_modules})
