# SPDX-License-Identifier: Apache-2.0
# fusestep_warnings: for our own sources. Nothing of it reaches an installed package.

add_library(fusestep_warnings INTERFACE)
set(fusestep_flags -Wall -Wextra -Wshadow -Wnon-virtual-dtor -Woverloaded-virtual -Wformat=2
                   -Wimplicit-fallthrough)
if(NOT fusestep_uses_nvcc) # nvcc's generated host code is not pedantic
  list(APPEND fusestep_flags -Wpedantic)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 22)
  list(APPEND fusestep_flags -Wno-c2y-extensions) # Catch2's __COUNTER__
endif()
# Settings are designated initialisers that leave most fields at their defaults.
list(APPEND fusestep_flags -Wno-missing-field-initializers)
if(FUSESTEP_WERROR)
  list(APPEND fusestep_flags -Werror)
endif()
fusestep_add_cxx_options(fusestep_warnings INTERFACE ${fusestep_flags})
if(FUSESTEP_WERROR AND fusestep_uses_nvcc)
  target_compile_options(fusestep_warnings INTERFACE
    "$<BUILD_INTERFACE:$<$<COMPILE_LANGUAGE:${fusestep_language}>:SHELL:-Werror all-warnings>>")
endif()
