# SPDX-License-Identifier: Apache-2.0
# Looks for NCCL or RCCL, whichever suits the backend. Sets FUSESTEP_HAS_NCCL, and if that is ON,
# makes the target fusestep_nccl.

# Where pip puts nvidia-nccl. The Python's own folders are asked for, not the module, because pip
# hides the installed packages while it builds.
function(fusestep_find_nccl_of_pip variable)
  execute_process(COMMAND ${Python_EXECUTABLE} -c
    "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep=';', end='')"
    OUTPUT_VARIABLE folders ERROR_QUIET)
  list(TRANSFORM folders APPEND /nvidia/nccl)
  set(${variable} ${folders} PARENT_SCOPE)
endfunction()

set(FUSESTEP_HAS_NCCL OFF)
block(PROPAGATE FUSESTEP_HAS_NCCL)
  string(TOUPPER "${FUSESTEP_ENABLE_NCCL}" wish)
  set(of_pip "")
  if(fusestep_backend STREQUAL cuda)
    set(name nccl)
    set(header nccl.h)
    # PyTorch loads that one, and a process can hold only one NCCL. So it comes before the toolkit's.
    if(FUSESTEP_BUILD_PYTHON)
      fusestep_find_nccl_of_pip(of_pip)
    endif()
    set(toolkits ENV CUDA_HOME ${CUDAToolkit_TARGET_DIR})
  else()
    set(name rccl)
    set(header rccl/rccl.h)
    set(toolkits ENV ROCM_PATH /opt/rocm)
  endif()

  if(NOT fusestep_backend MATCHES "cuda|hip")
    if(wish AND NOT wish STREQUAL AUTO)
      message(FATAL_ERROR "FUSESTEP_ENABLE_NCCL=ON needs a Kokkos with CUDA or HIP.")
    endif()
  elseif(wish)
    find_path(FUSESTEP_NCCL_INCLUDE_DIR ${header}
              HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${of_pip} ${toolkits} PATH_SUFFIXES include)
    if(FUSESTEP_NCCL_INCLUDE_DIR)
      # The library beside the header comes first. pip's has no name without the version.
      cmake_path(GET FUSESTEP_NCCL_INCLUDE_DIR PARENT_PATH prefix)
      set(search NAMES ${name} lib${name}.so.2 NAMES_PER_DIR HINTS ${prefix} PATH_SUFFIXES lib lib64)
      find_library(FUSESTEP_NCCL_LIBRARY ${search} NO_DEFAULT_PATH)
      find_library(FUSESTEP_NCCL_LIBRARY ${search})
    endif()
    if(FUSESTEP_NCCL_INCLUDE_DIR AND FUSESTEP_NCCL_LIBRARY)
      set(FUSESTEP_HAS_NCCL ON)
      message(STATUS "FuseStep: sharding on GPUs uses ${FUSESTEP_NCCL_LIBRARY}")
    elseif(wish STREQUAL AUTO)
      message(STATUS "FuseStep: found no ${name}, so sharding on GPUs will not use it. "
                     "NCCL_ROOT can name its prefix.")
    else()
      message(FATAL_ERROR "FuseStep needs ${name} and did not find it. Name its prefix in "
                          "NCCL_ROOT, or pass -DFUSESTEP_ENABLE_NCCL=OFF.")
    endif()
  endif()
endblock()

if(FUSESTEP_HAS_NCCL)
  add_library(fusestep_nccl INTERFACE)
  target_include_directories(fusestep_nccl SYSTEM INTERFACE
                             $<BUILD_INTERFACE:${FUSESTEP_NCCL_INCLUDE_DIR}>)
  target_link_libraries(fusestep_nccl INTERFACE ${FUSESTEP_NCCL_LIBRARY})
endif()
