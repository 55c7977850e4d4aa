# SPDX-License-Identifier: Apache-2.0
# Finds NCCL or RCCL, whichever suits the backend.

if(FUSESTEP_ENABLE_NCCL)
  if(fusestep_backend STREQUAL cuda)
    set(nccl nccl)
    set(nccl_header nccl.h)
  elseif(fusestep_backend STREQUAL hip)
    set(nccl rccl)
    set(nccl_header rccl/rccl.h)
  else()
    message(FATAL_ERROR "FUSESTEP_ENABLE_NCCL needs a Kokkos with CUDA or HIP.")
  endif()
  set(nccl_hints ENV NCCL_ROOT ENV CUDA_HOME ENV ROCM_PATH)
  find_path(FUSESTEP_NCCL_INCLUDE_DIR ${nccl_header} HINTS ${nccl_hints} PATH_SUFFIXES include)
  find_library(FUSESTEP_NCCL_LIBRARY ${nccl} HINTS ${nccl_hints} PATH_SUFFIXES lib lib64)
  if(NOT FUSESTEP_NCCL_INCLUDE_DIR OR NOT FUSESTEP_NCCL_LIBRARY)
    message(FATAL_ERROR "FuseStep needs ${nccl} and did not find it. Add its prefix to "
                        "CMAKE_PREFIX_PATH, or pass -DFUSESTEP_ENABLE_NCCL=OFF.")
  endif()
  add_library(fusestep_nccl INTERFACE)
  target_include_directories(fusestep_nccl SYSTEM INTERFACE
                             $<BUILD_INTERFACE:${FUSESTEP_NCCL_INCLUDE_DIR}>)
  target_link_libraries(fusestep_nccl INTERFACE ${FUSESTEP_NCCL_LIBRARY})
endif()
