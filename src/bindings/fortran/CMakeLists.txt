# SPDX-License-Identifier: Apache-2.0
set(modules ${CMAKE_CURRENT_BINARY_DIR}/modules)
set(installed_modules ${CMAKE_INSTALL_INCLUDEDIR}/fusestep/fortran)

# A function that describes an array, for each type and for each rank from 0 to 7.
function(write_describers)
  set(template ${CMAKE_CURRENT_SOURCE_DIR}/describe.f90.in)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${template})
  file(READ ${template} text)
  set(types real32 real64 complex32 complex64 int32 int64)
  set(declarations "real(c_float)" "real(c_double)" "complex(c_float_complex)"
      "complex(c_double_complex)" "integer(c_int32_t)" "integer(c_int64_t)")
  set(names "")
  set(functions "")
  foreach(type declaration IN ZIP_LISTS types declarations)
    set(colons "")
    set(indices "")
    set(first 0)
    set(axes "")
    foreach(rank RANGE 7)
      if(rank GREATER 0)
        list(APPEND axes "at(${rank})")
        list(JOIN axes ", " indices)
        set(indices "(${indices})")
        string(REGEX REPLACE "at\\([0-9]\\)" ":" colons "${indices}")
        set(first "lbound(x, kind=c_int64_t)")
      endif()
      set(name ${type}_${rank}d)
      string(CONFIGURE "${text}" function @ONLY)
      string(APPEND functions "${function}")
      string(APPEND names "    module procedure ${name}\n")
    endforeach()
  endforeach()
  file(CONFIGURE OUTPUT describer_names.inc CONTENT "${names}")
  file(CONFIGURE OUTPUT describers.inc CONTENT "${functions}")
endfunction()
write_describers()

add_library(fusestep_fortran
  arrays.f90 settings.f90 c_functions.f90 calls.f90 groups.f90 optimizer.f90
  fusestep.f90)
target_include_directories(fusestep_fortran PRIVATE . ${CMAKE_CURRENT_BINARY_DIR})
add_library(FuseStep::fortran ALIAS fusestep_fortran)
set_target_properties(fusestep_fortran PROPERTIES
  EXPORT_NAME fortran Fortran_MODULE_DIRECTORY ${modules} POSITION_INDEPENDENT_CODE ON)
target_include_directories(fusestep_fortran PUBLIC
  $<BUILD_INTERFACE:${modules}> $<INSTALL_INTERFACE:${installed_modules}>)
target_link_libraries(fusestep_fortran PRIVATE fusestep)
fusestep_check_plain_languages(fusestep_fortran)

install(TARGETS fusestep_fortran EXPORT FuseStepTargets)
install(DIRECTORY ${modules}/ DESTINATION ${installed_modules})
