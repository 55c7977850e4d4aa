# SPDX-License-Identifier: Apache-2.0
# What the Fortran module and the Python package are built with.

if(FUSESTEP_BUILD_FORTRAN)
  enable_language(Fortran)
endif()

if(FUSESTEP_BUILD_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE fusestep_nanobind OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind CONFIG QUIET HINTS ${fusestep_nanobind})
  if(NOT nanobind_FOUND)
    fusestep_missing(nanobind py-nanobind python3-nanobind FUSESTEP_BUILD_PYTHON)
  endif()
endif()

# For the C and Fortran of the bindings, their examples and their tests.
function(fusestep_check_plain_languages target)
  set(strict -Wall -Wextra -pedantic $<$<BOOL:${FUSESTEP_WERROR}>:-Werror>)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANG_AND_ID:C,GNU,Clang>:${strict}>"
    "$<$<COMPILE_LANG_AND_ID:Fortran,GNU>:${strict};-std=f2008>")
  set_target_properties(${target} PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
endfunction()
