# SPDX-License-Identifier: Apache-2.0
# Cray's MPICH takes GPU memory only if the program links its GPU transport layer, GTL. Cray's own
# compiler wrappers add that library, but hipcc and nvcc_wrapper do not.

if(fusestep_backend MATCHES "cuda|hip")
  block()
    include(CheckSymbolExists)
    set(CMAKE_REQUIRED_LIBRARIES MPI::MPI_C)
    set(CMAKE_REQUIRED_QUIET ON)
    check_symbol_exists(CRAY_MPICH_VERSION mpi.h FUSESTEP_MPI_IS_CRAYS)
    if(FUSESTEP_MPI_IS_CRAYS)
      string(REPLACE hip hsa name mpi_gtl_${fusestep_backend})
      find_library(FUSESTEP_GTL_LIBRARY ${name} HINTS ENV CRAY_MPICH_ROOTDIR PATH_SUFFIXES gtl/lib)
      if(FUSESTEP_GTL_LIBRARY)
        target_link_libraries(fusestep PUBLIC ${FUSESTEP_GTL_LIBRARY})
      else()
        message(WARNING "Found no lib${name}, without which Cray's MPICH takes no GPU memory. "
                        "Name the file in FUSESTEP_GTL_LIBRARY.")
      endif()
    endif()
  endblock()
endif()
