# SPDX-License-Identifier: Apache-2.0
# The library, its headers and the package that find_package(FuseStep) reads.

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/FuseStep)

# A static library needs its private dependencies at the consumer's link.
foreach(target fusestep fusestep_c fusestep_rules fusestep_warnings fusestep_hdf5
               fusestep_kokkos_kernels fusestep_nccl fusestep_gpu_blas)
  if(TARGET ${target})
    install(TARGETS ${target} EXPORT FuseStepTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  endif()
endforeach()
install(EXPORT FuseStepTargets NAMESPACE FuseStep:: DESTINATION ${package_dir})

# A program's run path does not reach what its shared libraries need, so they carry their own.
foreach(target fusestep fusestep_fortran)
  if(BUILD_SHARED_LIBS AND TARGET ${target})
    set_property(TARGET ${target} APPEND PROPERTY
                 INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
    set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  endif()
endforeach()

install(DIRECTORY include/fusestep DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} PATTERN *.in EXCLUDE)
install(FILES ${PROJECT_BINARY_DIR}/include/fusestep/config.hpp
              ${PROJECT_BINARY_DIR}/include/fusestep/version.h
        DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/fusestep)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR})

configure_package_config_file(cmake/FuseStepConfig.cmake.in FuseStepConfig.cmake
                              INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(FuseStepConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/FuseStepConfig.cmake
              ${PROJECT_BINARY_DIR}/FuseStepConfigVersion.cmake
        DESTINATION ${package_dir})

include(${CMAKE_CURRENT_LIST_DIR}/PkgConfig.cmake)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_NAME fusestep)
  set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
  set(CPACK_SOURCE_GENERATOR TGZ)
  set(CPACK_SOURCE_IGNORE_FILES "^${PROJECT_SOURCE_DIR}/(build/|\\.git(/|$)|\\.[a-z_]*cache/)"
                                /__pycache__/)
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
