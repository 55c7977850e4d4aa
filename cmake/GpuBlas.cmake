# SPDX-License-Identifier: Apache-2.0
# Looks for cuBLAS or rocBLAS, whichever suits the backend. Sets fusestep_gpu_blas to cuda, hip or
# none, and unless that is none, makes the target fusestep_gpu_blas.

set(fusestep_gpu_blas none)
block(PROPAGATE fusestep_gpu_blas)
  if(fusestep_backend STREQUAL cuda)
    set(name cublas)
    set(header cublas_v2.h)
    set(toolkits ${CUDAToolkit_TARGET_DIR} ${CUDAToolkit_LIBRARY_ROOT} ENV CUDA_HOME)
  else()
    set(name rocblas)
    set(header rocblas/rocblas.h)
    set(toolkits ENV ROCM_PATH /opt/rocm)
  endif()
  if(FUSESTEP_ENABLE_KOKKOS_KERNELS AND fusestep_backend MATCHES "cuda|hip")
    find_path(FUSESTEP_GPU_BLAS_INCLUDE_DIR ${header} HINTS ${toolkits} PATH_SUFFIXES include)
    find_library(FUSESTEP_GPU_BLAS_LIBRARY ${name} HINTS ${toolkits} PATH_SUFFIXES lib lib64)
    if(FUSESTEP_GPU_BLAS_INCLUDE_DIR AND FUSESTEP_GPU_BLAS_LIBRARY)
      set(fusestep_gpu_blas ${fusestep_backend})
      add_library(fusestep_gpu_blas INTERFACE)
      target_include_directories(fusestep_gpu_blas SYSTEM INTERFACE
                                 $<BUILD_INTERFACE:${FUSESTEP_GPU_BLAS_INCLUDE_DIR}>)
      target_link_libraries(fusestep_gpu_blas INTERFACE ${FUSESTEP_GPU_BLAS_LIBRARY})
    else()
      message(WARNING "FuseStep found no ${name}, so Muon and SOAP will be slow on GPUs. "
                      "Add its prefix to CMAKE_PREFIX_PATH.")
    endif()
  endif()
endblock()
