# SPDX-License-Identifier: Apache-2.0
# For CMAKE_PROJECT_FuseStep_INCLUDE: adds the target device-kit, which builds all that `pack` takes.

set(FUSESTEP_BUILD_PYTHON ON CACHE BOOL "Build the Python package")

function(fusestep_add_device_kit)
  if(fusestep_backend STREQUAL host)
    message(FATAL_ERROR "The device kit needs a Kokkos with CUDA, HIP or SYCL, and this one has "
                        "only ${Kokkos_DEVICES}. Name another in Kokkos_ROOT.")
  endif()
  if(NOT TARGET fusestep-test-tool)
    message(FATAL_ERROR "The device kit needs the tests, Python, MPI, HDF5 and Kokkos Kernels.")
  endif()
  # The other machine has its own Python. With the stable ABI, any from 3.12 on loads the extension.
  if(Python_VERSION VERSION_GREATER_EQUAL 3.12)
    target_compile_definitions(nanobind-static PUBLIC Py_LIMITED_API=0x030C0000)
    set_target_properties(fusestep_python PROPERTIES SUFFIX .abi3.so)
  endif()
  add_custom_target(device-kit)
  add_dependencies(device-kit fusestep-tests fusestep-mpi-tests checkpoint_tests
                   checkpoint_sharded_tests fusestep-bench fusestep_python fusestep-test-tool)
endfunction()

cmake_language(DEFER CALL fusestep_add_device_kit)
