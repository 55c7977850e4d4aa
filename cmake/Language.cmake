# SPDX-License-Identifier: Apache-2.0
# Which backend, language and compiler our C++ goes through. A Kokkos that was built with CUDA or HIP
# as a CMake language gives its flags only to sources of that language.

set(fusestep_backend host)
foreach(backend CUDA HIP SYCL)
  if(Kokkos_ENABLE_${backend})
    string(TOLOWER ${backend} fusestep_backend)
  endif()
endforeach()

set(fusestep_language CXX)
if(Kokkos_COMPILE_LANGUAGE MATCHES "^(CUDA|HIP)$")
  set(fusestep_language ${Kokkos_COMPILE_LANGUAGE})
  if(NOT DEFINED CMAKE_${fusestep_language}_ARCHITECTURES AND Kokkos_${fusestep_language}_ARCHITECTURES)
    set(CMAKE_${fusestep_language}_ARCHITECTURES ${Kokkos_${fusestep_language}_ARCHITECTURES})
  endif()
  enable_language(${fusestep_language})
  set(CMAKE_${fusestep_language}_STANDARD ${CMAKE_CXX_STANDARD})
  set(CMAKE_${fusestep_language}_STANDARD_REQUIRED ON)
  set(CMAKE_${fusestep_language}_EXTENSIONS OFF)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared) # the one that Kokkos links
endif()

# Behind nvcc, the host's compiler is the one that reads our flags.
set(fusestep_compiler ${CMAKE_${fusestep_language}_COMPILER_ID})
set(fusestep_uses_nvcc OFF)
if(fusestep_compiler STREQUAL NVIDIA)
  set(fusestep_uses_nvcc ON)
  set(fusestep_compiler ${CMAKE_CXX_COMPILER_ID})
elseif(fusestep_backend STREQUAL cuda
       AND (Kokkos_CXX_COMPILER_ID STREQUAL NVIDIA OR CMAKE_CXX_COMPILER MATCHES nvcc_wrapper))
  set(fusestep_uses_nvcc ON)
endif()

# Intel's default, fast-math, removes the tests for NaN. This model turns contraction back on, so it
# is an option of the folder, which comes before the kernels' own.
set(fusestep_precise_math "")
if(fusestep_compiler STREQUAL IntelLLVM)
  set(fusestep_precise_math -fp-model=precise -Wno-overriding-option)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${fusestep_precise_math}>")
endif()

# A kernel that is compiled at its first launch would otherwise bring all others of its source file.
if(fusestep_backend STREQUAL sycl AND fusestep_compiler STREQUAL IntelLLVM)
  add_link_options("$<$<LINK_LANGUAGE:CXX>:-fsycl-device-code-split=per_kernel>")
endif()

# fusestep_spell_cxx_options(<variable> <flag>...)
# Turns flags in GCC's spelling into options for the sources of our language.
function(fusestep_spell_cxx_options variable)
  set(flags "")
  if(fusestep_compiler MATCHES "GNU|Clang|IntelLLVM")
    set(flags ${ARGN})
  endif()
  if(fusestep_uses_nvcc AND fusestep_language STREQUAL CUDA)
    list(TRANSFORM flags PREPEND -Xcompiler= REGEX "^-[Wf]")
  endif()
  set(${variable} "$<$<COMPILE_LANGUAGE:${fusestep_language}>:${flags}>" PARENT_SCOPE)
endfunction()

# fusestep_add_cxx_options(<target> <PRIVATE|PUBLIC|INTERFACE> <flag>...)
# Such flags for our own build only.
function(fusestep_add_cxx_options target scope)
  fusestep_spell_cxx_options(options ${ARGN})
  target_compile_options(${target} ${scope} "$<BUILD_INTERFACE:${options}>")
endfunction()

# For a library that does not use Kokkos. nvcc_wrapper would warn of its default architecture.
function(fusestep_set_architecture target)
  if(CMAKE_CXX_COMPILER MATCHES nvcc_wrapper)
    target_link_libraries(${target} PUBLIC Kokkos::kokkos)
  endif()
endfunction()

function(fusestep_skip_optimising source)
  if(fusestep_compiler MATCHES "GNU|Clang|IntelLLVM" AND NOT fusestep_uses_nvcc) # which takes one -O
    set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS -O0)
  endif()
endfunction()

# Gives that language to the .cpp files of every target in `folder` and below it.
function(fusestep_set_language folder)
  if(fusestep_language STREQUAL CXX)
    return()
  endif()
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  list(FILTER targets EXCLUDE REGEX "^nanobind")
  foreach(target IN LISTS targets)
    get_target_property(sources ${target} SOURCES)
    list(FILTER sources INCLUDE REGEX "\\.cpp$")
    foreach(source IN LISTS sources)
      cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder} NORMALIZE)
      set_source_files_properties(${source} TARGET_DIRECTORY ${target}
                                  PROPERTIES LANGUAGE ${fusestep_language})
    endforeach()
  endforeach()
  get_directory_property(children DIRECTORY ${folder} SUBDIRECTORIES)
  foreach(child IN LISTS children)
    fusestep_set_language(${child})
  endforeach()
endfunction()
